"""All that binds the samples of a dataset together, as one group for each."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.core.rng import text_digests
from visgraft.data.leaks.names import named_groups
from visgraft.data.leaks.near_copies import largest_groups, near_copies
from visgraft.data.leaks.neighbours import Pairs, firsts, united
from visgraft.data.leaks.twins import twins
from visgraft.data.passed import Digests
from visgraft.data.screening import Findings


def by_value(values: Digests) -> Pairs:
    """For each sample, the first that has its value. A zero is like no other."""
    return np.where(values == 0, np.arange(len(values)), firsts(values))


def distinct_images(found: Findings, names: Digests) -> Pairs:
    """One sample for each image that can be read, in an order that the content alone gives."""
    order = np.lexsort((names, found.digests))
    return order[np.diff(found.digests[order], prepend=np.uint64(0)) != 0]


def find_groups(
    keys: Sequence[str], found: Findings, classes: NDArray[np.int64] | None, given: Digests | None
) -> Pairs:
    """For each sample, the lowest index of its group. `given` are the values of a group column."""
    names = text_digests(keys)
    groups = united(firsts(names), by_value(found.digests), *([] if given is None else [by_value(given)]))
    if len(images := distinct_images(found, names)) < 2:
        return groups
    thumbnails, kinds = found.thumbnails[images], None if classes is None else classes[images]
    limits = largest_groups(kinds, len(images))
    by_name = named_groups([keys[each] for each in images], thumbnails, kinds)
    sure = near_copies(thumbnails, kinds, sure=True)
    for likely in (sure, twins(thumbnails, kinds), by_name, near_copies(thumbnails, kinds)):
        links = np.arange(len(keys))
        links[images] = images[likely]
        wider = united(groups, links)
        # What is only likely must not chain the other groups into one.
        before, after = (np.bincount(each[images])[each[images]] for each in (groups, wider))
        allowed = np.zeros(len(keys), np.intp)
        np.maximum.at(allowed, wider[images], np.maximum(limits, before + 1))
        groups = np.where(np.isin(wider, wider[images][after > allowed[wider[images]]]), groups, wider)
    return groups
