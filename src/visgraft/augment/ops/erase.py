"""Hiding part of an image."""

from collections.abc import Sequence

import numpy as np

from visgraft.augment.ops.base import Draws, Op, Range
from visgraft.augment.ops.options import choice, count, number_range, per_channel, probability
from visgraft.augment.ops.resize import random_boxes
from visgraft.augment.params import Params
from visgraft.augment.steps import ARGUMENTS, BOX, FILL, MAX_CHANNELS, NOISE, NOISE_SEED, Step
from visgraft.core.errors import PipelineError


class RandomErasing(Op):
    """With probability `p`, fill a random box. `scale` is its share of the area and `ratio` its height over its width.

    `value` is on the scale that the pixels have at this point, so after Normalize 0 is the mean colour. There it may
    also be "random", for normal noise.
    """

    erases = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Range = (0.02, 0.33),
        ratio: Range = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
    ) -> None:
        self.p = probability(self, p)
        self.scale = number_range("RandomErasing's scale", scale, 0.0, 1.0)
        self.ratio = number_range("RandomErasing's ratio", ratio, 1e-3, 1e3)
        name = "RandomErasing's value"
        self.value = choice(name, value, ["random"]) if isinstance(value, str) else per_channel(name, value)

    def write(self, params: Params, draws: Draws) -> None:
        widths_over_heights = (1 / self.ratio[1], 1 / self.ratio[0])
        origins, sizes, fitted = random_boxes(params.sizes, self.scale, widths_over_heights, draws, margin=1)
        numbers, scaling = draws.child("whether").uniform(2), params.scaling
        arguments = np.zeros((len(sizes), ARGUMENTS))
        arguments[:, BOX : BOX + 4] = np.concatenate([origins, origins + sizes], axis=1)
        if isinstance(self.value, str):
            if not params.normalized:
                raise PipelineError('RandomErasing(value="random") is normal noise, so put it after Normalize.')
            value = np.zeros(MAX_CHANNELS)
            arguments[:, NOISE : NOISE + MAX_CHANNELS] = 1 / scaling.scale
            arguments[:, NOISE_SEED] = np.floor(numbers[:, 1] * 2**31)
        else:
            value = params.per_channel("value", self.value)
        arguments[:, FILL : FILL + MAX_CHANNELS] = (value - scaling.shift) / scaling.scale
        steps = np.where(fitted & (numbers[:, 0] < self.p), Step.ERASE, Step.NONE)
        params.add_steps(steps[:, None], arguments[:, None], placed=True, colour=False)


class CutOut(Op):
    """Set `num_patches` squares of `length` pixels to 0, on the scale that the pixels have at this point.

    As in MindSpore, a square may lie anywhere from just outside one edge to just outside the other.
    """

    erases = True

    def __init__(self, length: int, num_patches: int = 1) -> None:
        self.length = count("CutOut's length", length, 1)
        self.num_patches = count("CutOut's num_patches", num_patches, 1, 100)

    def write(self, params: Params, draws: Draws) -> None:
        sizes, scaling = params.sizes[:, None], params.scaling
        numbers = draws.uniform(2 * self.num_patches).reshape(-1, self.num_patches, 2)
        ends = (numbers * (sizes + self.length + 1)).astype(np.int64)
        arguments = np.zeros((*numbers.shape[:2], ARGUMENTS))
        arguments[:, :, BOX : BOX + 4] = np.concatenate([(ends - self.length).clip(0), np.minimum(ends, sizes)], axis=2)
        arguments[:, :, FILL : FILL + MAX_CHANNELS] = -scaling.shift / scaling.scale
        params.add_steps(Step.ERASE, arguments, placed=True, colour=False)
