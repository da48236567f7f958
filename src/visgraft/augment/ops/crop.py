"""Ops that cut or mirror, and so leave each pixel's value as it is."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from visgraft.augment.ops.base import Draws, Op
from visgraft.augment.ops.options import choice, count, height_and_width, listed, probability
from visgraft.augment.ops.resize import random_origins
from visgraft.augment.params import COLUMNS, ROWS, Params
from visgraft.core.errors import PipelineError


class CenterCrop(Op):
    """Keep the middle `size` pixels. A smaller image is padded with black.

    Where the margin is odd, `rounding` says where the crop starts: "even" as in torchvision, or "floor" as in
    MindSpore.
    """

    crops = True

    def __init__(self, size: int | Sequence[int], *, rounding: str = "even") -> None:
        self.size = height_and_width("CenterCrop's size", size)
        self.rounding = choice("CenterCrop's rounding", rounding, ("even", "floor"))

    def write(self, params: Params, draws: Draws) -> None:
        margins = (params.sizes - self.size) / 2
        even = np.where(margins < 0, np.ceil(margins), np.rint(margins))
        params.crop((even if self.rounding == "even" else np.floor(margins)).astype(np.int64), self.size)


class RandomCrop(Op):
    """Keep `size` pixels from a random place, after padding with black. An image that is still smaller is padded more.

    `padding` is one number, (left and right, top and bottom), or (left, top, right, bottom), as in torchvision.
    """

    crops = True

    def __init__(self, size: int | Sequence[int], padding: int | Sequence[int] = 0) -> None:
        self.size = height_and_width("RandomCrop's size", size)
        edges = [count("RandomCrop's padding", edge, 0) for edge in listed(padding)]
        if len(edges) not in (1, 2, 4):
            raise PipelineError(f"RandomCrop's padding must be 1, 2 or 4 numbers, not {padding!r}.")
        self.padding = tuple(edges * (4 // len(edges)))

    def write(self, params: Params, draws: Draws) -> None:
        left, top, right, bottom = self.padding
        padded = params.sizes + np.array([top + bottom, left + right])
        params.crop(random_origins(padded, self.size, draws.uniform(2)) - (top, left), self.size)


class RandomSizeCrop(Op):
    """DETR's crop: each side is drawn from `min_size` to `max_size`, and is at most the image's."""

    def __init__(self, min_size: int, max_size: int) -> None:
        self.min_size = count("RandomSizeCrop's min_size", min_size, 1)
        self.max_size = count("RandomSizeCrop's max_size", max_size, self.min_size)

    def write(self, params: Params, draws: Draws) -> None:
        numbers = draws.uniform(4)
        smallest, largest = np.minimum(params.sizes, self.min_size), np.minimum(params.sizes, self.max_size)
        sizes = smallest + (numbers[:, :2] * (largest - smallest + 1)).astype(np.int64)
        params.crop(random_origins(params.sizes, sizes, numbers[:, 2:]), sizes)


class _Flip(Op):
    axis: ClassVar[int]

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(self, p)

    def write(self, params: Params, draws: Draws) -> None:
        params.flip(self.axis, draws.uniform()[:, 0] < self.p)

    def source_side(self) -> None:
        return None


class HorizontalFlip(_Flip):
    """Swap left and right with probability `p`, in a caption too."""

    axis = COLUMNS


class VerticalFlip(_Flip):
    """Swap top and bottom with probability `p`."""

    axis = ROWS
