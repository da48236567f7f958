"""Ops that move pixels. Sizes and offsets are rounded as torchvision rounds them."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from visgraft.augment.ops.base import Draws, Op, Range, is_sequence, number, number_range, within
from visgraft.augment.params import COLUMNS, ROWS, Integers, Params
from visgraft.core.checks import one_of, whole_number
from visgraft.core.errors import PipelineError

MAX_SIDE = 16_384
_CROP_ATTEMPTS = 10


class RandomResizedCrop(Op):
    """Crop a random part and resample it to `size`.

    The part covers a share of the area within `scale`, and its width over its height is log-uniform within `ratio`.
    If ten attempts do not fit into the image, the largest central part with an allowed ratio is taken.
    """

    draw_count = 2 * _CROP_ATTEMPTS + 2

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Range = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
    ) -> None:
        self.size = _height_and_width("RandomResizedCrop", size)
        self.scale = number_range("RandomResizedCrop's scale", scale, 1e-6, 1.0)
        self.ratio = number_range("RandomResizedCrop's ratio", ratio, 1e-3, 1e3)
        self.interpolation = _interpolation("RandomResizedCrop", interpolation)

    def write(self, params: Params, draws: Draws) -> None:
        sizes = self._crop_sizes(params.sizes, draws[:, 2:])
        fits = ((sizes > 0) & (sizes <= params.sizes[:, None])).all(axis=2)
        sizes = sizes[np.arange(len(sizes)), fits.argmax(axis=1)]
        origins = (draws[:, :2] * (params.sizes - sizes + 1)).astype(np.int64)
        failed = ~fits.any(axis=1)
        if failed.any():
            whole = params.sizes[failed]
            largest = np.rint(whole[:, ::-1] * (1 / self.ratio[0], self.ratio[1]))
            sizes[failed] = np.clip(largest, 1, whole)
            origins[failed] = (whole - sizes[failed]) // 2
        params.crop(origins, sizes)
        params.resize(self.size, self.interpolation)

    def source_side(self) -> float:
        return max(self.size) / math.sqrt(self.scale[0] * min(self.ratio[0], 1 / self.ratio[1], 1))

    def _crop_sizes(self, whole: Integers, draws: Draws) -> Integers:
        """(count, attempts, 2): the height and width that each attempt asks for."""
        areas = whole.prod(axis=1, keepdims=True) * within(self.scale, draws[:, :_CROP_ATTEMPTS])
        ratios = np.exp(within((math.log(self.ratio[0]), math.log(self.ratio[1])), draws[:, _CROP_ATTEMPTS:]))
        return np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)


class Resize(Op):
    """Resample to (height, width), or, given one number, bring the shorter side to it and keep the shape."""

    def __init__(self, size: int | Sequence[int], interpolation: str = "bilinear") -> None:
        both = _height_and_width("Resize", size)
        self.size: int | tuple[int, int] = both if np.size(size) == 2 else both[0]
        self.interpolation = _interpolation("Resize", interpolation)

    def write(self, params: Params, draws: Draws) -> None:
        if isinstance(self.size, int):
            params.resize(params.sizes * self.size // params.sizes.min(axis=1, keepdims=True), self.interpolation)
        else:
            params.resize(self.size, self.interpolation)

    def source_side(self) -> float:
        # Twice the result, so that our filter does the last halving and not the decoder's cruder one.
        return 2 * int(np.max(self.size))


class CenterCrop(Op):
    """Keep the middle `size` pixels. A smaller image is padded with black."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _height_and_width("CenterCrop", size)

    def write(self, params: Params, draws: Draws) -> None:
        margins = (params.sizes - self.size) / 2
        params.crop(np.where(margins < 0, np.ceil(margins), np.rint(margins)).astype(np.int64), self.size)


class _Flip(Op):
    draw_count = 1
    axis: ClassVar[int]

    def __init__(self, p: float = 0.5) -> None:
        self.p = number(f"{type(self).__name__}'s p", p, 0.0, 1.0)

    def write(self, params: Params, draws: Draws) -> None:
        params.flip(self.axis, draws[:, 0] < self.p)

    def source_side(self) -> None:
        return None


class HorizontalFlip(_Flip):
    """Swap left and right with probability `p`."""

    axis = COLUMNS


class VerticalFlip(_Flip):
    """Swap top and bottom with probability `p`."""

    axis = ROWS


def _height_and_width(op: str, size: Any) -> tuple[int, int]:
    sides = [whole_number(f"{op}'s size", side, 1, PipelineError) for side in (size if is_sequence(size) else [size])]
    if len(sides) not in (1, 2) or max(sides) > MAX_SIDE:
        raise PipelineError(f"{op}'s size must be one number or (height, width), up to {MAX_SIDE}, not {size!r}.")
    return sides[0], sides[-1]


def _interpolation(op: str, name: Any) -> str:
    # torchvision's InterpolationMode carries the same names as its values.
    return one_of(f"{op}'s interpolation", getattr(name, "value", name), ("bilinear", "bicubic"), PipelineError)
