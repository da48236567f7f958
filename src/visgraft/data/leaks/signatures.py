"""Digests that an image shares with its re-saved and resized copies.

A signature is a hash of the coarsest waves of a thumbnail, each rounded to a wide step. The waves cannot be had back
from it. A copy's may round the other way where they lie near a step's edge, so a search tries both sides of those.
"""

import numpy as np
from numpy.typing import NDArray

from visgraft.core.rng import random_bits, scramble
from visgraft.data.images.thumbnail import Thumbnails, colours
from visgraft.data.leaks.likeness import in_blocks, waves
from visgraft.data.leaks.neighbours import Pairs, Vectors, nearest
from visgraft.data.passed import Digests

# In the units of an orthonormal transform of 256 pixels, where 16 is one grey level throughout the image.
_STEP, _DRIFT, _APART = 32, 7, 140
_SIDE, _EDGES_TRIED, _NEIGHBOURS = 5, 10, 6


def signatures(thumbnails: Thumbnails) -> Digests:
    return scramble((np.floor(_steps(thumbnails)).astype(np.int64).view(np.uint64) * _factors()).sum(axis=1))


def near_signatures(thumbnails: Thumbnails) -> tuple[Pairs, Digests]:
    """The signatures that the original of each image may have, with the index of that image."""
    steps = _steps(thumbnails)
    floors, rests = np.divmod(steps, 1)
    margins = np.minimum(rests, 1 - rests)
    edges = np.argsort(margins, axis=1, kind="stable")[:, :_EDGES_TRIED]
    moves = np.where(rests < 0.5, -1, 1).astype(np.int64).view(np.uint64) * _factors()
    owners, sums = np.arange(len(steps)), (floors.astype(np.int64).view(np.uint64) * _factors()).sum(axis=1)
    spent = np.zeros(len(steps), np.float32)
    for edge in edges.T:
        # Several waves seldom all drift far.
        costs = spent + (margins[owners, edge[owners]] * _STEP) ** 2
        near = np.flatnonzero(costs <= _DRIFT**2)
        moved = sums[near] + moves[owners[near], edge[owners[near]]]
        owners, sums, spent = np.append(owners, owners[near]), np.append(sums, moved), np.append(spent, costs[near])
    return owners, scramble(sums)


def are_distinctive(thumbnails: Thumbnails, groups: Pairs) -> NDArray[np.bool_]:
    """Whether nothing but its own group looks like each image. Else a new photo could have its signature by chance."""
    terms = _terms(thumbnails)
    neighbours, gaps = nearest(np.rint(terms / 4), _NEIGHBOURS)
    is_crowded = ((4 * gaps < _APART) & (groups[neighbours] != groups[:, None])).any(axis=1)
    has_a_pattern = (np.rint(terms[:, 1 : _SIDE**2]) ** 2).sum(axis=1) >= (_APART / 2) ** 2
    # Where most images have look-alikes, the others lack one only by luck.
    return has_a_pattern & ~is_crowded & (2 * is_crowded.sum() <= len(terms))


@in_blocks
def _terms(thumbnails: Thumbnails) -> Vectors:
    """The waves, then the tint. Encoders shift the mean level and the colours most, so those count for less."""
    terms = waves(thumbnails)[:, :_SIDE, :_SIDE].reshape(len(thumbnails), _SIDE**2)
    terms[:, 0] /= 4
    red, green, blue = colours(thumbnails).sum(axis=1).T
    return np.column_stack([terms, (red - green) / 8, (blue - green) / 8])


def _steps(thumbnails: Thumbnails) -> Vectors:
    # Most waves are near zero, which so lies in the middle of a step.
    return (_terms(thumbnails) / _STEP + 0.5).astype(np.float32)


def _factors() -> Digests:
    return random_bits(0, 0, np.arange(_SIDE**2 + 2), "signature")[:, 0]
