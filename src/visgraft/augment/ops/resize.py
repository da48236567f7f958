"""Ops that resample. Sizes are rounded as torchvision rounds them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from visgraft.augment.ops.base import Draws, Op, Range, within
from visgraft.augment.ops.options import choice, count, height_and_width, listed, number_range
from visgraft.augment.params import Floats, Integers, Params
from visgraft.augment.steps import Filter
from visgraft.core.errors import PipelineError

ATTEMPTS = 10

_FILTERS = {
    "bilinear": (Filter.PLAIN_BILINEAR, Filter.BILINEAR),
    "bicubic": (Filter.PLAIN_BICUBIC, Filter.BICUBIC),
    "nearest": (Filter.NEAREST, Filter.NEAREST),
    "nearest-exact": (Filter.NEAREST_EXACT, Filter.NEAREST_EXACT),
    "area": (Filter.AREA, Filter.AREA),
}


class _Resampling(Op):
    resizes = True

    def _set_filter(self, interpolation: str, antialias: bool) -> None:
        self.interpolation = choice(f"{type(self).__name__}'s interpolation", interpolation, list(_FILTERS))
        if antialias not in (True, False):
            raise PipelineError(f"{type(self).__name__}'s antialias must be true or false, not {antialias!r}.")
        self.antialias = bool(antialias)

    def _resize(self, params: Params, sizes: ArrayLike) -> None:
        params.resize(sizes, _FILTERS[self.interpolation][self.antialias])

    def _side_for(self, needed: float) -> float:
        """A decoder's reduction is a kind of antialiasing, so it may only stand in for ours."""
        return needed if self.antialias and not self.interpolation.startswith("nearest") else math.inf


class Resize(_Resampling):
    """Resample to (height, width), or, given one number, bring the shorter side to it and keep the shape.

    With one number, `max_size` caps the longer side. `interpolation` is bilinear, bicubic, nearest, nearest-exact
    or area.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        interpolation: str = "bilinear",
        *,
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        both = height_and_width("Resize's size", size)
        self.size: int | tuple[int, int] = both if len(listed(size)) == 2 else both[0]
        self._set_filter(interpolation, antialias)
        self.max_size = None if max_size is None else count("Resize's max_size", max_size, 1)
        if max_size is not None and not isinstance(self.size, int):
            raise PipelineError("Resize's max_size caps the longer side, so give size as one number.")

    def write(self, params: Params, draws: Draws) -> None:
        is_fixed = not isinstance(self.size, int)
        self._resize(params, self.size if is_fixed else _by_shorter_side(params.sizes, self.size, self.max_size))

    def source_side(self) -> float:
        # Twice the result, so that our filter does the last halving and not the decoder's cruder one.
        return self._side_for(2 * max(listed(self.size)))


class RandomResize(_Resampling):
    """Bring the shorter side to one of `sizes`, with the longer capped at `max_size`: DETR's multi-scale resize."""

    def __init__(
        self,
        sizes: Sequence[int],
        interpolation: str = "bilinear",
        *,
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        self.sizes = tuple(count("each of RandomResize's sizes", size, 1) for size in listed(sizes))
        if not self.sizes:
            raise PipelineError("RandomResize needs at least one size.")
        self._set_filter(interpolation, antialias)
        self.max_size = None if max_size is None else count("RandomResize's max_size", max_size, 1)

    def write(self, params: Params, draws: Draws) -> None:
        shorter = np.array(self.sizes)[(draws.uniform() * len(self.sizes)).astype(int)]
        self._resize(params, _by_shorter_side(params.sizes, shorter, self.max_size))

    def source_side(self) -> float:
        return self._side_for(2 * max(self.sizes))


class RandomResizedCrop(_Resampling):
    """Crop a random part and resample it to `size`.

    The part covers a share of the area within `scale`, and its width over its height is log-uniform within `ratio`.
    If ten attempts do not fit into the image, the largest central part with an allowed ratio is taken.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Range = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        *,
        antialias: bool = True,
    ) -> None:
        self.size = height_and_width("RandomResizedCrop's size", size)
        self.scale = number_range("RandomResizedCrop's scale", scale, 1e-6, 1.0)
        self.ratio = number_range("RandomResizedCrop's ratio", ratio, 1e-3, 1e3)
        self._set_filter(interpolation, antialias)

    def write(self, params: Params, draws: Draws) -> None:
        origins, sizes, fitted = random_boxes(params.sizes, self.scale, self.ratio, draws, margin=0)
        if not fitted.all():
            whole = params.sizes[~fitted]
            sizes[~fitted] = np.clip(np.rint(whole[:, ::-1] * (1 / self.ratio[0], self.ratio[1])), 1, whole)
            origins[~fitted] = (whole - sizes[~fitted]) // 2
        params.crop(origins, sizes)
        self._resize(params, self.size)

    def source_side(self) -> float:
        return self._side_for(max(self.size) / math.sqrt(self.scale[0] * min(self.ratio[0], 1 / self.ratio[1], 1)))


def random_boxes(
    whole: Integers, scale: Range, ratio: Range, draws: Draws, margin: int
) -> tuple[Integers, Integers, np.ndarray]:
    """The origin and size of the first of ten boxes that leaves `margin` pixels free, and whether one did."""
    numbers = draws.uniform(2 + 2 * ATTEMPTS)
    areas = whole.prod(axis=1, keepdims=True) * within(scale, numbers[:, 2 : 2 + ATTEMPTS])
    ratios = np.exp(within((math.log(ratio[0]), math.log(ratio[1])), numbers[:, 2 + ATTEMPTS :]))
    attempts = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)
    fits = ((attempts > 0) & (attempts <= whole[:, None] - margin)).all(axis=2)
    sizes = attempts[np.arange(len(whole)), fits.argmax(axis=1)]
    return random_origins(whole, sizes, numbers[:, :2]), sizes, fits.any(axis=1)


def random_origins(whole: Integers, sizes: ArrayLike, numbers: Floats) -> Integers:
    """Any place where the box lies inside the image, or, along an axis where it is larger, the image inside it."""
    slack = whole - np.asarray(sizes)
    return np.sign(slack) * (numbers * (np.abs(slack) + 1)).astype(np.int64)


def _by_shorter_side(sizes: Integers, shorter: ArrayLike, longest: int | None) -> Integers:
    short, long = sizes.min(axis=1, keepdims=True), sizes.max(axis=1, keepdims=True)
    scaled = sizes * np.asarray(shorter) // short
    if longest is None:
        return scaled
    return np.where(scaled.max(axis=1, keepdims=True) > longest, np.rint(sizes * longest / long).clip(1), scaled)
