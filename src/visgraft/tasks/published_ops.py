"""Ops that frame an image exactly as timm's transforms and transformers' processors do."""

import math
from collections.abc import Sequence

import numpy as np

from visgraft.augment import CenterCrop, Resize
from visgraft.augment.ops.base import Draws
from visgraft.augment.params import Params
from visgraft.augment.steps import ARGUMENTS, BOX, FILL, MAX_CHANNELS, Step
from visgraft.models.detector_processors import framed_size
from visgraft.models.spec import Preprocessing


class ResizeToCover(Resize):
    """Keeps the image's shape, at the least size that covers (height, width), as timm does."""

    def write(self, params: Params, draws: Draws) -> None:
        self._resize(params, np.rint(params.sizes / (params.sizes / self.size).min(axis=1, keepdims=True)))


class ResizeToFit(Resize):
    """Keeps the image's shape, at the largest size that fits into (height, width), as timm does."""

    def write(self, params: Params, draws: Draws) -> None:
        self._resize(params, np.rint(params.sizes / (params.sizes / self.size).max(axis=1, keepdims=True)).clip(1))


class CropRoundingDown(CenterCrop):
    """Of an odd margin, or an odd border, the smaller half is at the top or the left, as in transformers."""

    def write(self, params: Params, draws: Draws) -> None:
        params.crop(np.trunc((params.sizes - self.size) / 2).astype(np.int64), self.size)


class CropOrFill(CenterCrop):
    """What a smaller image leaves open gets `fill`, on the 0..255 scale."""

    def __init__(self, size: Sequence[int], fill: Sequence[int]) -> None:
        super().__init__(size)
        self.fill = fill

    def write(self, params: Params, draws: Draws) -> None:
        near = (self.size - params.sizes).clip(0) // 2
        far = np.minimum(near + params.sizes, self.size)
        super().write(params, draws)
        # Four boxes of the whole frame, each with one edge drawn back to the image: above, left, below, right.
        boxes = np.tile([0, 0, *self.size], (len(near), 4, 1))
        boxes[:, range(4), [2, 3, 0, 1]] = np.concatenate([near, far], axis=1)
        arguments = np.zeros((len(near), 4, ARGUMENTS))
        arguments[:, :, BOX : BOX + 4] = boxes
        arguments[:, :, FILL : FILL + MAX_CHANNELS] = params.per_channel("fill", self.fill)
        params.add_steps(Step.ERASE, arguments, placed=True, colour=False)


class ResizeAsProcessor(Resize):
    """Keeps the image's shape, at the very size that a detector's processor gives it."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        is_bounded = preprocessing.crop_mode == "bounded"
        super().__init__(preprocessing.size[0] if is_bounded else preprocessing.size, preprocessing.interpolation)
        self._preprocessing = preprocessing

    def write(self, params: Params, draws: Draws) -> None:
        self._resize(params, [framed_size(self._preprocessing, *size) for size in params.sizes.tolist()])

    def source_side(self) -> float:
        return math.inf if self._preprocessing.crop_mode == "none" else super().source_side()
