"""How alike thumbnails are: roughly, to find candidates, and then closely, with one laid over the other.

Every product is of whole numbers whose sums float32 holds exactly, so no machine's arithmetic changes a split.
"""

from collections.abc import Callable
from functools import cache, wraps
from itertools import product

import numpy as np
from numpy.typing import NDArray

from visgraft.data.images.thumbnail import COLOUR_SIDE, SIDE, Thumbnails, colours, greys
from visgraft.data.leaks.neighbours import Pairs, Vectors

_WAVES = 6
_ROWS_AT_ONCE, _IMAGES_AT_ONCE = 8192, 64
# The middle of one image, as a share of its side and in cells, is looked for in the other.
_MIDDLE, _CELLS = 0.75, 8
# The share of the side, and the steps to either side with their length.
_ZOOMS = ((_MIDDLE, 3, 0.05), (0.66, 3, 0.055), (0.57, 2, 0.055))
_TURNS = (8, 16, 24, 32, 40)
# In pixels of a thumbnail: how far a cell reaches, and the surroundings that are taken off.
_BLUR, _SURROUNDINGS = 1.6, 3.0
# It keeps the last fit to movements that are smaller than the steps above.
_STIFFNESS = 0.002
# Detail of fewer grey levels than this may be rounding alone.
_FAINTEST = 0.5
# A change of light or of hue moves the mean tint by up to this. A red and a blue part of one shape are not copies.
_TINT = 20
# Tints that vary by less than the first say little. A shift or a turn takes up to the second off their correlation.
_PALE, _UNLIKE = 4, 0.3


def in_blocks(describe: Callable[[Thumbnails], Vectors]) -> Callable[[Thumbnails], Vectors]:
    """Millions of thumbnails would take gigabytes as floats."""

    @wraps(describe)
    def described(thumbnails: Thumbnails) -> Vectors:
        starts = range(0, max(len(thumbnails), 1), _ROWS_AT_ONCE)
        return np.concatenate([describe(thumbnails[start : start + _ROWS_AT_ONCE]) for start in starts])

    return described


def waves(thumbnails: Thumbnails) -> Vectors:
    """(count, 6, 6): the lowest terms of the orthonormal cosine transform of the grey levels, less mid-grey."""
    return ((greys(thumbnails) - 128) @ _cosines()).reshape(-1, _WAVES, _WAVES) / np.float32(4096)


@in_blocks
def layout(thumbnails: Thumbnails) -> Vectors:
    """Where an image is light and dark, at any exposure, and its tint. Its pattern has a length of 1,000."""
    return np.hstack([_pattern(thumbnails).reshape(-1, _WAVES**2), np.rint(2 * _tints(thumbnails).mean(axis=1))])


@in_blocks
def character(thumbnails: Thumbnails) -> Vectors:
    """What stays when an image is mirrored or turned, and changes little when it is cropped."""
    strengths, (rows, columns) = np.abs(_pattern(thumbnails)), np.triu_indices(_WAVES)
    either_way = strengths[:, rows, columns], strengths[:, columns, rows]
    levels = np.sort(thumbnails[:, : SIDE**2], axis=1, kind="stable")[:, 16::32].astype(np.float32) + 16
    tints = np.sort(_tints(thumbnails), axis=1)[:, 2::4].reshape(len(thumbnails), 8)
    parts = [
        (either_way[0] + either_way[1]) / 4,
        np.abs(either_way[0] - either_way[1]) / 4,
        2400 * levels / levels.sum(axis=1, keepdims=True),
        2 * tints,
    ]
    return np.rint(np.hstack(parts))


@in_blocks
def palette(thumbnails: Thumbnails) -> Vectors:
    """The levels and tints of the middle, wherever in it they lie, which outlast any turn and a deeper crop."""
    inner = thumbnails[:, : SIDE**2].reshape(-1, SIDE, SIDE)[:, 2:-2, 2:-2].reshape(len(thumbnails), (SIDE - 4) ** 2)
    tints = _tints(thumbnails)
    middle = np.sort(tints[:, [5, 6, 9, 10]], axis=1).reshape(len(thumbnails), 8)
    return np.hstack([np.sort(inner, axis=1, kind="stable")[:, 6::12], 2 * middle]).astype(np.float32)


@in_blocks
def exposed_alike(thumbnails: Thumbnails) -> Vectors:
    """The pixels where they lie, at one brightness. A cell of colour counts for the 16 pixels that it covers."""
    grey, colour = greys(thumbnails), colours(thumbnails)
    tints = (colour - colour.mean(axis=2, keepdims=True)).reshape(len(thumbnails), -1) * (SIDE // COLOUR_SIDE)
    mean = grey.mean(axis=1, keepdims=True)
    return np.rint(np.hstack([grey - mean, tints]) * 64 / (mean + 16)).clip(-110, 110)


def distances(thumbnails: Thumbnails, images: Pairs, others: Pairs, *, mirrors: bool) -> NDArray[np.float32]:
    """From each of `images` to each in its row of `others`: 0 for a copy, and 0.6 or more for an unrelated photo.

    It is the share of their detail that differs, at the shift, zoom and turn that fit best, and more if their
    colours do.
    """
    found = np.zeros(others.shape, np.float32)
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        some = slice(start, start + _IMAGES_AT_ONCE)
        count, width = others[some].shape
        views = np.rint(_detail(thumbnails[images[some]]) @ _windows()).reshape(count, -1, _CELLS**2)
        distinct, places = np.unique(others[some].ravel(), return_inverse=True)
        middles = np.rint(_detail(thumbnails[distinct]) @ _middle()).reshape(len(distinct), -1, _CELLS**2)[places]
        orders = _mirrorings(_CELLS)[: 8 if mirrors else 1]
        fits = middles[:, 0][:, orders].reshape(count, -1, _CELLS**2) @ views.transpose(0, 2, 1)
        fits /= np.sqrt(np.einsum("ijk,ijk->ij", views, views) + 1)[:, None]
        order, view = np.divmod(fits.reshape(count * width, -1).argmax(axis=1), views.shape[1])
        best = views[np.arange(count).repeat(width)[:, None], view[:, None], orders.argsort(axis=1)[order]]
        cells = _tints(thumbnails[distinct])[places[:, None], _mirrorings(COLOUR_SIDE)[order]]
        squares = _unexplained(best, middles) + _recoloured(_tints(thumbnails[images[some]]).repeat(width, 0), cells)
        # The rounding hides the last bits of the solver, which differ between machines.
        found[some] = np.sqrt(squares).round(3).reshape(count, width)
    return found


def _unexplained(views: Vectors, middles: Vectors) -> NDArray[np.float64]:
    """The share of each view that is left once a middle, and its slight movements, are fitted to it."""
    moments = (middles @ middles.transpose(0, 2, 1)).astype(np.float64)
    terms = np.arange(middles.shape[1])
    moments[:, terms, terms] += 1 + (terms > 0) * _STIFFNESS * moments[:, :1, 0]
    products = (middles @ views[..., None]).astype(np.float64)
    explained = (np.linalg.solve(moments, products) * products).sum(axis=(1, 2))
    return (1 - explained / (np.einsum("ij,ij->i", views, views) + 1)).clip(min=0)


def _recoloured(first: Vectors, second: Vectors) -> NDArray[np.float64]:
    """What tints add to a squared distance: by their means, and by where they lie if both images have several."""
    both = np.array([first, second], np.float64)
    means = both.mean(axis=2, keepdims=True)
    spreads, shared = ((both - means) ** 2).mean(axis=(2, 3)), (both - means).prod(axis=0).mean(axis=(1, 2))
    unlike = (1 - shared / np.sqrt(spreads.prod(axis=0) + 1)) * spreads.min(axis=0) / (spreads.min(axis=0) + _PALE**2)
    shift = np.abs(means[0] - means[1]).max(axis=(1, 2))
    return ((shift - _TINT).clip(min=0) / 100) ** 2 + (unlike - _UNLIKE).clip(min=0)


def _pattern(thumbnails: Thumbnails) -> Vectors:
    # The lowest waves are the strongest in any photo, and say the least about which one it is.
    weights = np.sqrt(np.add.outer(np.arange(_WAVES), np.arange(_WAVES)))
    terms = np.rint(waves(thumbnails) * weights)
    return np.rint(1000 * terms / np.sqrt((terms**2).sum(axis=(1, 2), keepdims=True) + 1)).astype(np.float32)


def _tints(thumbnails: Thumbnails) -> Vectors:
    """(count, cells, 2): red against green and blue against both, whatever the exposure."""
    red, green, blue = np.moveaxis(colours(thumbnails), 2, 0)
    return np.rint(np.stack([red - green, blue - (red + green) / 2], 2) * 200 / (red + green + blue + 48)[..., None])


def _detail(thumbnails: Thumbnails) -> Vectors:
    """The grey levels less their surroundings, at one contrast. A sky above a field then matches no other."""
    detail = ((greys(thumbnails) - 128) @ _sharpening()).astype(np.float64)
    spread = np.sqrt(np.einsum("ij,ij->i", detail, detail))[:, None] / SIDE
    return np.rint(detail * (64 / np.maximum(spread, 256 * _FAINTEST))).clip(-255, 255).astype(np.float32)


@cache
def _cosines() -> Vectors:
    line = np.cos(np.outer(np.arange(SIDE) + 0.5, np.arange(_WAVES)) * np.pi / SIDE)
    line /= np.linalg.norm(line, axis=0)
    return np.rint(4096 * np.kron(line, line)).astype(np.float32)


@cache
def _sharpening() -> Vectors:
    line = _tents(np.arange(SIDE), _SURROUNDINGS)
    weights = -np.rint(256 * np.kron(line, line))
    return (weights - np.diag(weights.sum(axis=1))).T.astype(np.float32)


@cache
def _windows() -> Vectors:
    """(pixels, windows * cells): samples a thumbnail at each place where another's middle may lie."""
    placings = []
    for size, steps, step in _ZOOMS:
        placings += [(size, size, 0, 0, x * step, y * step) for x, y in product(range(-steps, steps + 1), repeat=2)]
    for turn in (sign * each for each in _TURNS for sign in (-1, 1)):
        shifts = (-0.06, 0, 0.06) if abs(turn) < 20 else (0,)
        placings += [(_MIDDLE, _MIDDLE, turn, turn, x, y) for x, y in product(shifts, repeat=2)]
    return _sampling(np.array(placings))


@cache
def _middle() -> Vectors:
    """(pixels, 7 * cells): the middle, and what a small change in each number of its placing does to it."""
    placing, steps = np.array([[_MIDDLE, _MIDDLE, 0, 0, 0, 0]]), np.diag([0.04, 0.04, 3, 3, 0.015, 0.015])
    return np.hstack([_sampling(placing), _sampling(placing + steps) - _sampling(placing - steps)])


def _sampling(placings: NDArray[np.float64]) -> Vectors:
    """A placing is a width and a height, the degrees by which each of the two is turned, and a shift."""
    width, height, tilt, lean, x, y = (placings * [1, 1, np.pi / 180, np.pi / 180, 1, 1]).T[..., None]
    down, across = (np.indices((_CELLS, _CELLS)).reshape(2, -1) + 0.5) / _CELLS - 0.5
    down, across = down * height, across * width
    places = y + down * np.cos(lean) + across * np.sin(tilt), x + across * np.cos(tilt) - down * np.sin(lean)
    rows, columns = (_tents((each + 0.5) * SIDE - 0.5, _BLUR) for each in places)
    rows, columns = (np.rint(64 * each + 1e-6).astype(np.float32) / 64 for each in (rows, columns))
    return (rows[..., None] * columns[..., None, :]).reshape(-1, SIDE**2).T.astype(np.float32, copy=False)


def _tents(places: NDArray[np.number], reach: float) -> NDArray[np.float64]:
    """For each place along a side, the weight of each pixel."""
    weights = (reach - np.abs(places.clip(0, SIDE - 1)[..., None] - np.arange(SIDE))).clip(min=0)
    return weights / weights.sum(axis=-1, keepdims=True)


@cache
def _mirrorings(side: int) -> Pairs:
    """The order of the cells under each quarter turn, plain and mirrored."""
    cells = np.arange(side**2).reshape(side, side)
    return np.array([np.rot90(each, turns).ravel() for each in (cells, cells.T) for turns in range(4)])
