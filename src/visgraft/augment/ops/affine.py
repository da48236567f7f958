"""Ops that turn, shift, scale or shear an image within its frame. Angles are in degrees, as in torchvision."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from visgraft.augment.ops.base import Draws, Op, Range, within
from visgraft.augment.ops.options import around_zero, choice, listed, number, number_range, per_channel
from visgraft.augment.params import Floats, Params
from visgraft.augment.steps import ARGUMENTS, BILINEAR, FILL, MATRIX, MAX_CHANNELS, WARP_BITS, Step
from visgraft.core.errors import PipelineError

Fill = float | Sequence[float]


class Warping(Op):
    """An op that may warp. What comes in from outside the frame is `fill`, on the 0..255 scale."""

    def _set_sampling(self, interpolation: str, fill: Fill) -> None:
        name = type(self).__name__
        self.interpolation = choice(f"{name}'s interpolation", interpolation, ("nearest", "bilinear"))
        self.fill = per_channel(f"{name}'s fill", fill, 0, 255)

    def _warp_arguments(
        self,
        params: Params,
        *,
        angles: ArrayLike = 0.0,
        shifts: ArrayLike = (0.0, 0.0),
        scales: ArrayLike = 1.0,
        shears: ArrayLike = (0.0, 0.0),
        centres: ArrayLike | None = None,
    ) -> Floats:
        """(count, ARGUMENTS) for a shear, then a clockwise turn and a scaling, then a shift. Pairs are (x, y)."""
        count = len(params.sizes)
        centre = params.sizes[:, ::-1] / 2 if centres is None else np.asarray(centres)
        turn = np.radians(np.broadcast_to(angles, count))
        across, down = np.tan(np.radians(np.broadcast_to(shears, (count, 2)))).T
        unturn = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]).transpose(2, 0, 1)
        unshear = np.array([[1 + across * down, across], [down, np.ones(count)]]).transpose(2, 0, 1)
        back = unshear @ unturn / np.broadcast_to(scales, count)[:, None, None]
        # Pixel (x, y) has its centre at (x + 0.5, y + 0.5).
        origin = centre + (back @ (0.5 - centre - np.asarray(shifts))[:, :, None])[:, :, 0]
        matrices = np.concatenate([back, origin[:, :, None]], axis=2).reshape(count, 6)
        arguments = np.zeros((count, ARGUMENTS))
        arguments[:, MATRIX : MATRIX + 6] = np.rint(matrices * 2**WARP_BITS) / 2**WARP_BITS
        arguments[:, BILINEAR] = self.interpolation == "bilinear"
        arguments[:, FILL : FILL + MAX_CHANNELS] = params.per_channel("fill", self.fill)
        return arguments


class RandomAffine(Warping):
    """Shear, turn clockwise, scale and shift by random amounts, about the centre.

    Args:
        degrees: A range, or one number x for -x..x.
        translate: The largest shift, as (share of the width, share of the height).
        scale: A range of factors.
        shear: Along x as `degrees` is, or four numbers: a range along x and one along y.
    """

    def __init__(
        self,
        degrees: float | Range = 0.0,
        translate: Range | None = None,
        scale: Range | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: str = "nearest",
        fill: Fill = 0,
    ) -> None:
        self.degrees = around_zero("RandomAffine's degrees", degrees, 360)
        shares = listed(0 if translate is None else translate)
        if len(shares) not in (1, 2):
            raise PipelineError(f"RandomAffine's translate must be (horizontal, vertical), not {translate!r}.")
        self.translate = tuple(number("RandomAffine's translate", share, 0, 1) for share in (shares[0], shares[-1]))
        self.scale = number_range("RandomAffine's scale", (1, 1) if scale is None else scale, 1e-2, 1e2)
        ends = listed(shear)
        along_x, along_y = (ends[:2], ends[2:]) if len(ends) == 4 else (0 if shear is None else shear, 0)
        self.shear = (
            *around_zero("RandomAffine's shear", along_x, 85),
            *around_zero("RandomAffine's shear", along_y, 85),
        )
        self._set_sampling(interpolation, fill)

    def write(self, params: Params, draws: Draws) -> None:
        numbers = draws.uniform(6)
        shears = [within((self.shear[2 * axis], self.shear[2 * axis + 1]), numbers[:, 4 + axis]) for axis in range(2)]
        arguments = self._warp_arguments(
            params,
            angles=within(self.degrees, numbers[:, 0]),
            shifts=np.rint((2 * numbers[:, 1:3] - 1) * self.translate * params.sizes[:, ::-1]),
            scales=within(self.scale, numbers[:, 3]),
            shears=np.stack(shears, axis=1),
        )
        params.add_steps(Step.WARP, arguments[:, None], placed=True)


class RandomRotation(Warping):
    """Turn anticlockwise about the centre. `degrees` is a range, or one number x for -x..x."""

    def __init__(self, degrees: float | Range, interpolation: str = "nearest", fill: Fill = 0) -> None:
        self.degrees = around_zero("RandomRotation's degrees", degrees, 360)
        self._set_sampling(interpolation, fill)

    def write(self, params: Params, draws: Draws) -> None:
        arguments = self._warp_arguments(params, angles=-within(self.degrees, draws.uniform()[:, 0]))
        params.add_steps(Step.WARP, arguments[:, None], placed=True)
