"""Moves a class map as its image's pixels were moved, by nearest neighbour."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.augment.params import COLUMNS, ROWS, Floats, Integers, Pass
from visgraft.augment.steps import BOX, MATRIX, Filter, Step
from visgraft.core.sample import UNLABELLED

ClassMap = NDArray[np.signedinteger]


def moved_map(class_map: ClassMap, size: Sequence[int], passes: Sequence[Pass]) -> ClassMap:
    """A new map, changed as `passes` change their one image, which has `size`.

    The map may be finer than that image, as when a photo was decoded smaller. Crops, resizes and flips in a row
    resample it once. Whatever is padded, filled or erased becomes unlabelled.
    """
    waiting: list[Pass] = []
    for one_pass in passes:
        waiting.append(one_pass)
        for step, arguments in zip(one_pass.steps[0].tolist(), one_pass.arguments[0], strict=True):
            if step not in (Step.WARP, Step.ERASE):
                continue
            if waiting:
                class_map = _reframed(class_map, size, waiting)
                size, waiting = class_map.shape, []
            if step == Step.WARP:
                class_map = _warped(class_map, arguments[MATRIX : MATRIX + 6].reshape(2, 3))
            else:
                top, left, bottom, right = arguments[BOX : BOX + 4].clip(0).astype(np.int64)
                class_map[top:bottom, left:right] = UNLABELLED
    return _reframed(class_map, size, waiting) if waiting else class_map


def _reframed(class_map: ClassMap, size: Sequence[int], passes: Sequence[Pass]) -> ClassMap:
    rows, columns = (_sources(passes, axis, class_map.shape[axis], size[axis]) for axis in (ROWS, COLUMNS))
    return _taken(class_map, rows, columns)


def _sources(passes: Sequence[Pass], axis: int, cells: int, extent: int) -> Integers:
    """Along one axis, which of the map's `cells` lies under each output pixel's centre. Outside is out of range."""
    points = np.arange(passes[-1].sizes[0, axis]) + 0.5
    inside = np.ones(len(points), bool)
    for one_pass in reversed(passes):
        start, length, scaled, offset, size = one_pass.windows[0, axis].tolist()
        inside &= (points >= 0) & (points < size)
        points = (size - points if one_pass.flips[0, axis] else points) + offset
        inside &= (points >= 0) & (points < scaled)
        if one_pass.filter in (Filter.NEAREST, Filter.NEAREST_EXACT):
            # Each pixel is then a copy of one other, and the map follows that very one.
            within = 0.5 * (one_pass.filter == Filter.NEAREST_EXACT)
            points = np.floor((np.floor(points) + within) * length / scaled) + 0.5 + start
        else:
            points = points * length / scaled + start
    return np.where(inside, np.floor(points * cells / extent), -1).astype(np.int64)


def _warped(class_map: ClassMap, back: Floats) -> ClassMap:
    """The matrix holds few enough bits for float64 to find exactly the pixel that the backends do."""
    height, width = class_map.shape
    rows, columns = np.arange(height), np.arange(width)
    if back[0, 1] == back[1, 0] == 0:
        x, y = np.floor(back[0, 0] * columns + back[0, 2]), np.floor(back[1, 1] * rows + back[1, 2])
        return _taken(class_map, y.astype(np.int64), x.astype(np.int64))
    # A border of one unlabelled cell stands for everything outside.
    x, y = (
        (across * columns + (down * rows + shift + 1)[:, None]).clip(0, side + 1).astype(np.int64)
        for (across, down, shift), side in zip(back, (width, height), strict=True)
    )
    return np.pad(class_map, 1, constant_values=UNLABELLED).take(y * (width + 2) + x)


def _taken(class_map: ClassMap, rows: Integers, columns: Integers) -> ClassMap:
    taken = class_map.take(rows, axis=ROWS, mode="clip").take(columns, axis=COLUMNS, mode="clip")
    taken[(rows < 0) | (rows >= class_map.shape[ROWS])] = UNLABELLED
    taken[:, (columns < 0) | (columns >= class_map.shape[COLUMNS])] = UNLABELLED
    return taken
