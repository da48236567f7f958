"""RandAugment and TrivialAugment, with torchvision's fourteen operations and its ranges."""

from typing import ClassVar

import numpy as np

from visgraft.augment.ops.affine import Fill, Warping
from visgraft.augment.ops.base import Draws
from visgraft.augment.ops.options import count
from visgraft.augment.params import Floats, Params
from visgraft.augment.steps import AMOUNT, Step

_BLENDS = (Step.BRIGHTNESS, Step.SATURATION, Step.CONTRAST, Step.SHARPNESS)
_TONES = (Step.POSTERIZE, Step.SOLARIZE, Step.AUTOCONTRAST, Step.EQUALIZE)
_STEPS = np.array([Step.NONE, *[Step.WARP] * 5, *_BLENDS, *_TONES])
# Which of those entries are the shears and shifts along x and y, and the turn.
_SHEARS, _SHIFTS, _TURN = np.array([1, 2]), np.array([3, 4]), 5


class _Policy(Warping):
    # What the strongest magnitude does.
    most_shear: ClassVar[float]
    most_degrees: ClassVar[float]
    most_blend: ClassVar[float]
    most_bits_lost: ClassVar[int]

    def _most_shift(self, params: Params) -> Floats:
        raise NotImplementedError

    def _add_one(self, params: Params, numbers: Floats, strength: float | Floats) -> None:
        """One random operation for each sample, from two numbers each. `strength` is in 0..1."""
        choices = (numbers[:, 0] * len(_STEPS)).astype(int)
        signed = np.where(numbers[:, 1] < 0.5, -strength, strength)
        shears = (choices[:, None] == _SHEARS) * signed[:, None]
        arguments = self._warp_arguments(
            params,
            angles=(choices == _TURN) * -signed * self.most_degrees,
            shifts=np.trunc((choices[:, None] == _SHIFTS) * signed[:, None] * self._most_shift(params)),
            shears=np.degrees(np.arctan(shears * self.most_shear)),
            # As in the papers, shears hold the corner still, and turns the centre.
            centres=(choices == _TURN)[:, None] * params.sizes[:, ::-1] / 2,
        )
        steps = _STEPS[choices]
        arguments[:, AMOUNT] = np.select(
            [steps == Step.WARP, steps == Step.POSTERIZE, steps == Step.SOLARIZE],
            [arguments[:, AMOUNT], 2 ** np.rint(strength * self.most_bits_lost), np.ceil(255 * (1 - strength) - 1e-9)],
            default=1 + signed * self.most_blend,
        )
        params.add_steps(steps[:, None], arguments[:, None], placed=True)


class RandAugment(_Policy):
    """`num_ops` random operations for each sample, at `magnitude` out of `num_magnitude_bins - 1`."""

    most_shear, most_degrees, most_blend, most_bits_lost = 0.3, 30.0, 0.9, 4

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: str = "nearest",
        fill: Fill = 0,
    ) -> None:
        self.num_ops = count("RandAugment's num_ops", num_ops, 0, 100)
        self.num_magnitude_bins = count("RandAugment's num_magnitude_bins", num_magnitude_bins, 2)
        self.magnitude = count("RandAugment's magnitude", magnitude, 0, self.num_magnitude_bins - 1)
        self._set_sampling(interpolation, fill)

    def write(self, params: Params, draws: Draws) -> None:
        numbers = draws.uniform(2 * self.num_ops)
        for turn in range(self.num_ops):
            self._add_one(params, numbers[:, 2 * turn : 2 * turn + 2], self.magnitude / (self.num_magnitude_bins - 1))

    def _most_shift(self, params: Params) -> Floats:
        return params.sizes[:, ::-1].astype(np.float64) * (150 / 331)


class TrivialAugment(_Policy):
    """One random operation for each sample, at a random magnitude from the wide ranges."""

    most_shear, most_degrees, most_blend, most_bits_lost = 0.99, 135.0, 0.99, 6

    def __init__(self, num_magnitude_bins: int = 31, interpolation: str = "nearest", fill: Fill = 0) -> None:
        self.num_magnitude_bins = count("TrivialAugment's num_magnitude_bins", num_magnitude_bins, 2)
        self._set_sampling(interpolation, fill)

    def write(self, params: Params, draws: Draws) -> None:
        numbers, bins = draws.uniform(3), self.num_magnitude_bins
        self._add_one(params, numbers, np.floor(numbers[:, 2] * bins) / (bins - 1))

    def _most_shift(self, params: Params) -> Floats:
        return np.full(2, 32.0)
