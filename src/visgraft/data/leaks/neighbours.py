"""Each vector's nearest others, in a time that grows little faster than their number."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from visgraft.core.rng import random_bits

Vectors = NDArray[np.float32]
Pairs = NDArray[np.intp]

_LEAF, _TREES = 1024, 3


def nearest(vectors: Vectors, count: int) -> tuple[Pairs, NDArray[np.float32]]:
    """The indices of up to `count` neighbours of each vector, the nearest first, and their distances.

    The vectors hold whole numbers and are shorter than 2,000, so that every sum is exact, and so the same on any
    machine. Past a thousand vectors the search is approximate: it compares those that random cuts leave together.
    """
    count = min(count, len(vectors) - 1)
    trees = 1 if len(vectors) <= _LEAF else _TREES
    found = np.zeros((len(vectors), trees, max(count, 0)), np.int64)
    for tree in range(trees if count > 0 else 0):
        for leaf in _leaves(vectors, tree):
            own, rows = vectors[leaf], np.arange(len(leaf))
            lengths = np.einsum("ij,ij->i", own, own)
            squares = own @ (-2 * own.T)
            squares += lengths
            squares[rows, rows] = np.inf
            for rank in range(count):
                best = squares.argmin(axis=1)
                found[leaf, tree, rank] = (squares[rows, best] + lengths).astype(np.int64) << 32 | leaf[best]
                squares[rows, best] = np.inf
    found = np.sort(found.reshape(len(vectors), trees * max(count, 0)), axis=1)
    found[:, 1:][found[:, 1:] == found[:, :-1]] = np.iinfo(np.int64).max
    found = np.sort(found, axis=1)[:, :count]
    return found & 0xFFFFFFFF, np.sqrt((found >> 32).astype(np.float32))


def _leaves(vectors: Vectors, tree: int) -> Iterator[Pairs]:
    """Halve the vectors along random directions, until the parts are small."""
    pending = [(np.arange(len(vectors)), 0)]
    while pending:
        part, depth = pending.pop()
        if len(part) <= _LEAF:
            yield np.sort(part)
            continue
        signs = (random_bits(tree, depth, np.arange(vectors.shape[1]), "cut")[:, 0] & np.uint64(1)).astype(np.float32)
        order = np.argsort(vectors[part] @ (2 * signs - 1), kind="stable")
        pending += [(half, depth + 1) for half in np.array_split(part[order], 2)]


def components(count: int, first: Pairs, second: Pairs) -> Pairs:
    """For each of `count` items, the lowest index that the links between `first` and `second` lead to."""
    roots = np.arange(count)
    while (apart := roots[first] != roots[second]).any():
        first, second = first[apart], second[apart]
        ends = roots[first], roots[second]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while (roots != (higher := roots[roots])).any():
            roots = higher
    return roots


def firsts(values: NDArray[np.generic]) -> Pairs:
    """For each item, the index of the first with its value."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def united(*groupings: Pairs) -> Pairs:
    """The smallest groups that hold each of these whole. In a grouping, each item has the index of a fellow."""
    count = len(groupings[0])
    return components(count, np.tile(np.arange(count), len(groupings)), np.concatenate(groupings))
