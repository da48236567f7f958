"""The input at which a dataset's objects can be seen, and the tiles that make a large one affordable."""

import math
from contextlib import suppress

import numpy as np

from visgraft.config.request import Request
from visgraft.core.console import log
from visgraft.core.errors import DataError
from visgraft.core.rng import permutation
from visgraft.data.dataset import Dataset
from visgraft.models.spec import Preprocessing
from visgraft.tasks.dense_recipe import SMALLEST_SIDE, shaped, typical_side

_SAMPLE = 256
# The objects that count as small, and in pixels: the side that suits them, that in tiles, and that of a speck.
_SMALL = 0.25
_SUITS, _IN_TILES, _SPECK = 21, 16, 8
_LARGEST_SIDE, _ON_AN_ACCELERATOR = 448, 672
_TILE, _MOST_TILES_A_SIDE = 336, 9


def input_sizes(request: Request, train: Dataset, on_cpu: bool) -> dict[str, object]:
    """`image_size`, and a `tile_size` if the small objects would be specks without one."""
    small, largest = _small_share(train), _LARGEST_SIDE if on_cpu else _ON_AN_ACCELERATOR
    own, settings = typical_side(train), request.settings
    in_tiles = min(_IN_TILES / small, own, _TILE * _MOST_TILES_A_SIDE)
    is_open = request.given.isdisjoint(("image_size", "tile_size")) and not train.runs_code
    if settings.tile_size or (is_open and small * largest < _SPECK and in_tiles > 1.3 * largest):
        return {"image_size": shaped(in_tiles, train), "tile_size": _TILE}
    # Enlarging gives a small object more cells, though no more detail.
    return {"image_size": shaped(max(min(_SUITS / small, 2 * own, largest), SMALLEST_SIDE), train)}


def warn_of_specks(train: Dataset, preprocessing: Preprocessing) -> None:
    if preprocessing.crop_mode == "none":
        return
    side = preprocessing.size[0] if preprocessing.keeps_shape else math.sqrt(math.prod(preprocessing.size))
    if (pixels := _small_share(train) * side) < _SPECK / 2 and typical_side(train) > 1.3 * side:
        log.warning(
            "a quarter of the boxes are under %d pixels wide at the size that the model sees, which is too small to "
            "find. Give a larger --image-size, or leave that and --model out to train in tiles.", math.ceil(pixels),
        )  # fmt: skip


def _small_share(train: Dataset) -> float:
    """The side of a small object, as a share of its image's. Every class counts alike in AP, however rare it is."""
    shares, labels = [np.zeros(0)], [np.zeros(0)]
    for index in permutation(0, 0, len(train), "object sizes")[:_SAMPLE].tolist():
        # A preview has not checked its images, and may never come to this one.
        with suppress(DataError):
            truth = train.annotation(index)
            pixels = 1 if truth.in_shares else math.prod(truth.size or train.image_size(index))
            sides = truth.boxes[:, 2:] - truth.boxes[:, :2]
            counts = ~truth.crowd & (sides > 0).all(axis=1)
            shares.append(np.sqrt(sides[counts].prod(axis=1) / pixels))
            labels.append(truth.box_labels[counts])
    every, classes = np.concatenate(shares), np.concatenate(labels)
    if not len(every):
        return _SUITS / _LARGEST_SIDE
    medians = [np.median(every[classes == each]) for each in np.unique(classes)]
    return float(min(np.quantile(each, _SMALL, method="lower") for each in (every, medians)))
