"""From a division of single images to the nearest one that keeps every group whole."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.core.rng import scramble, text_digests
from visgraft.data.leaks.neighbours import Pairs, firsts
from visgraft.data.targets.targets import Targets
from visgraft.data.targets.values import Values

Marks = NDArray[np.bool_]


def whole_groups(held: Marks, groups: Pairs, keys: Sequence[str], truth: Targets | None) -> Marks:
    """Hold out whole `groups`, with as much of each class as `held` has, as far as their sizes allow.

    A group leans to the side of its first file, so images without one stay where they were, but for a few that make
    up the difference. Every class stays in training. Nothing is held out if that leaves no group to spare.
    """
    if (held == held[groups]).all():
        return held
    names = [key.rpartition("/")[2] for key in keys]
    # The shortest name is that of the original, which so keeps its side when a copy is added.
    order = np.array(sorted(range(len(keys)), key=lambda index: (len(names[index]), names[index], keys[index])))
    held, groups = held[order], firsts(groups[order])
    owners, kinds = (np.zeros(0, np.intp),) * 2 if truth is None else truth.select(order).memberships()
    # The last kind is that of every image.
    width = int(kinds.max(initial=-1)) + 2
    owners, kinds = np.append(owners, np.arange(len(keys))), np.append(kinds, np.full(len(keys), width - 1))
    totals, wanted = (np.bincount(each, minlength=width).tolist() for each in (kinds, kinds[held[owners]]))
    shares: dict[int, list[tuple[int, int]]] = {}
    for cell, count in zip(*np.unique(groups[owners] * width + kinds, return_counts=True), strict=True):
        shares.setdefault(int(cell) // width, []).append((int(cell) % width, int(count)))
    leaders = np.unique(groups)
    ranks = scramble(text_digests([names[index] for index in order[leaders].tolist()]))
    queue = leaders[np.lexsort((ranks, ~held[leaders]))].tolist()
    # A range of values is no class: training can do without it, and so can validation.
    needed = range(width - 1 if isinstance(truth, Values) else 0, width)
    chosen = _choose({group: shares[group] for group in queue}, totals, wanted, needed)
    return np.isin(groups, chosen)[order.argsort()]


def _choose(shares: dict[int, list[tuple[int, int]]], totals: list[int], wanted: list[int], needed: range) -> list[int]:
    """`shares` has each group's count of each kind, in the order of preference. Both sides want the `needed` kinds."""
    taken, chosen = [0] * len(totals), []

    def fits(share: list[tuple[int, int]]) -> bool:
        return all(taken[kind] + count <= wanted[kind] for kind, count in share)

    def helps(share: list[tuple[int, int]]) -> bool:
        """Whether the squared misses shrink: that of all images, and their sum."""
        changes = [count * (2 * (taken[kind] - wanted[kind]) + count) / totals[kind] for kind, count in share]
        return changes[-1] < 0 and sum(changes) < 0

    def is_lacking(share: list[tuple[int, int]]) -> bool:
        is_affordable = not taken[-1] or 2 * (taken[-1] + share[-1][1]) <= totals[-1]
        return is_affordable and any(kind in needed and not taken[kind] for kind, _ in share)

    for is_due in (fits, helps, is_lacking):
        for group in sorted(shares, key=lambda group: shares[group][-1][1]) if is_due is is_lacking else list(shares):
            share = shares[group]
            if is_due(share) and all(taken[kind] + count < totals[kind] for kind, count in share if kind in needed):
                chosen.append(group)
                for kind, count in shares.pop(group):
                    taken[kind] += count
    return chosen
