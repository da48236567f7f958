"""Copies among look-alikes, which differ from each other by little more than where they lie in the frame."""

import numpy as np
from numpy.typing import NDArray

from visgraft.data.images.thumbnail import SIDE, Thumbnails
from visgraft.data.leaks.near_copies import COPY_LEVELS
from visgraft.data.leaks.neighbours import Pairs, components, nearest

_MOST_COPIES = 4
# The next image is this many times as far as the last copy.
_GAP = 2.0
# Parts that lie alike by chance are few, and their classes often differ.
_FEWEST, _LEAST_SHARE, _OF_ONE_CLASS = 16, 0.3, 0.9


def twins(thumbnails: Thumbnails, classes: NDArray[np.int64] | None) -> Pairs:
    """For each image, the lowest index of those with nearly its pixels, plain or mirrored, if the data has many."""
    count = len(thumbnails)
    if count < _FEWEST:
        return np.arange(count)
    plain = thumbnails[:, : SIDE**2].reshape(count, SIDE, SIDE)
    both = np.concatenate([plain, plain[:, :, ::-1]]).reshape(2 * count, -1)
    unusual = (both - np.median(both, axis=0).round().astype(np.float32)).clip(-120, 120)
    neighbours, gaps = nearest(unusual, _MOST_COPIES + 2)
    images = np.arange(count)[:, None]
    # An image's own mirror image is no other image, and goes last.
    order = np.argsort(neighbours[:count] % count == images, axis=1, kind="stable")[:, :-1]
    neighbours, gaps = neighbours[images, order] % count, gaps[images, order]
    is_last = (gaps[:, 1:] >= _GAP * gaps[:, :-1]) & (gaps[:, :-1] <= COPY_LEVELS * SIDE)
    copies = np.where(is_last.any(axis=1), is_last.argmax(axis=1) + 1, 0)
    first, ranks = np.nonzero(np.arange(_MOST_COPIES) < copies[:, None])
    second = neighbours[first, ranks]
    is_mutual = np.isin(first * count + second, second * count + first)
    first, second = first[is_mutual], second[is_mutual]
    is_alike = np.ones(len(first), bool) if classes is None else classes[first] == classes[second]
    if len(np.unique(first)) < max(_FEWEST, _LEAST_SHARE * count) or is_alike.mean() < _OF_ONE_CLASS:
        return np.arange(count)
    return components(count, first[is_alike], second[is_alike])
