"""Ops that set the scale of the output. Wherever they stand, they are applied last, while writing."""

from collections.abc import Sequence

from visgraft.augment.ops.base import Draws, Op
from visgraft.augment.ops.options import number, per_channel
from visgraft.augment.params import Params
from visgraft.core.errors import PipelineError


class Rescale(Op):
    """Map each value to `value * scale + shift`. By default 0..255 becomes 0..1."""

    scales = True

    def __init__(self, scale: float = 1 / 255, shift: float = 0.0) -> None:
        self.scale = number("Rescale's scale", scale)
        self.shift = number("Rescale's shift", shift)
        if not self.scale:
            raise PipelineError("Rescale's scale is 0, which would erase the image. Give a factor such as 1/255.")

    def write(self, params: Params, draws: Draws) -> None:
        params.rescale(self.scale, self.shift)


class Normalize(Op):
    """Subtract `mean` and divide by `std`, each one number or one for each channel.

    They are on the 0..1 scale, as in torchvision. After a Rescale they are on the scale that it made.
    """

    scales = True

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean = per_channel("Normalize's mean", mean)
        self.std = per_channel("Normalize's std", std)
        if min(self.std) <= 0:
            raise PipelineError(f"Normalize divides by std, so it must be above 0, not {std!r}.")

    def write(self, params: Params, draws: Draws) -> None:
        if not params.rescaled:
            if max(self.mean) > 1:
                raise PipelineError(
                    f"Normalize's mean {self.mean} is not on the 0..1 scale. Divide mean and std by 255, "
                    "or put Rescale(1.0) before Normalize to stay on 0..255."
                )
            params.rescale(1 / 255, 0.0)
        mean, std = params.per_channel("mean", self.mean), params.per_channel("std", self.std)
        params.rescale(1 / std, -mean / std)
        params.normalized = True
