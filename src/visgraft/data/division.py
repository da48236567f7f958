"""The part of a dataset that is held out for validation, with the copies, near-copies and groups on one side."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError, first_few
from visgraft.core.figures import counted
from visgraft.core.rng import random_bits, text_digests
from visgraft.data.dataset import Dataset
from visgraft.data.group_column import NO_COLUMN, GroupColumn
from visgraft.data.leaks.groups import by_value, find_groups
from visgraft.data.leaks.sides import Marks, whole_groups
from visgraft.data.passed import Passed
from visgraft.data.screening import Findings, examine
from visgraft.data.splits import held_out
from visgraft.data.views import Subset

# A column with fewer values, such as the two lots of a week, is not taken for groups unasked.
_FEWEST_GROUPS = 4
# Fewer images are grouped in about a second.
_REMEMBERED_FROM = 3000
# Raise it when `find_groups` changes, so that no remembered groups are read.
_SEARCH_VERSION = b"1"


class HeldOut(Subset):
    """A validation part that was chosen here, and not by the user. `grouping` says what was kept together."""

    grouping: str = ""


def divide(
    dataset: Dataset, fraction: float, version: object = None, found: Findings | None = None
) -> tuple[Subset, HeldOut]:
    """The training and the validation part. The latter is empty if there are too few images.

    The images are read, unless `examine` has `found` what they are. A run of `version` 1 divided the samples one by
    one, and goes on doing so.
    """
    keys = dataset.key_list()
    held = held_out(keys, None, fraction) if dataset.truth is None else dataset.truth.held_out(keys, fraction)
    grouping, notes = "", list[str]()
    if version != 1 and held.any():
        held, grouping = _by_groups(dataset, keys, held, found or examine(dataset), notes)
    validation = HeldOut(dataset, held)
    validation.grouping, validation.notes = grouping, [*dataset.notes, *notes]
    return Subset(dataset, ~held), validation


def _by_groups(
    dataset: Dataset, keys: Sequence[str], alone: Marks, found: Findings, notes: list[str]
) -> tuple[Marks, str]:
    """What to hold out in the place of the images that were chosen `alone`, and a sentence about it."""
    column = dataset.groups
    if column and (by_value(column.values) == np.arange(len(keys))).all():
        column = None
    for tried in [column, None] if column else [None]:
        groups = groups_of(dataset, found, tried)
        held = whole_groups(alone, groups, keys, dataset.truth)
        if held.any() and (tried is None or tried.is_named or _count(tried) >= _FEWEST_GROUPS):
            notes += _lacking(dataset, alone, held, tried)
            return held, _in_words(groups, tried)
        if tried is None:
            break
        too_few = (
            f"the column {tried.name!r} of {dataset.source} has {counted(_count(tried), 'group')}, which is too few to "
            "hold some out for validation and still train on every class"
        )
        if tried.is_named:
            raise DataError(
                f"{too_few}. Name a column with more groups as data.group_column, set that to {NO_COLUMN}, or give "
                "validation data of its own with --val."
            )
        notes.append(
            f"{too_few}. Its groups are on both sides, so the scores may be too good. Choose with data.group_column: "
            f"a column, or {NO_COLUMN}."
        )
    notes.append(
        f"{dataset.source} has too few images that are not copies of each other to hold any out, so copies are on "
        f"both sides, and the scores may be too good. Add other images, or give validation data with --val."
    )
    return alone, ""


def groups_of(dataset: Dataset, found: Findings, column: GroupColumn | None) -> NDArray[np.intp]:
    """For each sample, the first of its group. Those of a large dataset are kept in the cache."""
    keys, given = dataset.key_list(), column.values if column else None
    if len(keys) < _REMEMBERED_FROM:
        return find_groups(keys, found, dataset.labels, given)
    digest = sha256(_SEARCH_VERSION)
    for part in (text_digests(keys), found.words, dataset.labels, given):
        digest.update(b"-" if part is None else np.ascontiguousarray(part).data)
    states = random_bits(0, 0, np.arange(len(keys)), digest.hexdigest())[:, 0]
    record = Passed(dataset.source, dataset.survey.revision, "groups")
    # They count from 1 there.
    if not (words := record.look_up(states)).all():
        words = find_groups(keys, found, dataset.labels, given)[:, None].astype(np.uint64) + np.uint64(1)
        record.add(states, words, len(keys))
    return words[:, 0].astype(np.intp) - 1


def _count(column: GroupColumn) -> int:
    return len(np.unique(by_value(column.values)))


def _lacking(dataset: Dataset, alone: Marks, held: Marks, column: GroupColumn | None) -> list[str]:
    if dataset.truth is None or np.array_equal(alone, held):
        return []
    before, now = (dataset.truth.select(np.flatnonzero(each)).counts() for each in (alone, held))
    if not (lost := [repr(name) for name in before if name not in now]):
        return []
    cause = f"groups of the column {column.name!r}" if column else "images that are not near-copies of each other"
    return [
        f"{dataset.source} has too few {cause} to hold out any of {first_few(lost)}, so the scores say nothing about "
        f"{'those' if lost[1:] else 'that'}. Add some, name other groups with data.group_column, or give validation "
        "data with --val."
    ]


def _in_words(groups: NDArray[np.intp], column: GroupColumn | None) -> str:
    sizes = np.bincount(groups)
    if not (sizes := sizes[sizes > 1]).size:
        return ""
    extent = f"{sizes.sum()} images in {counted(len(sizes), 'group')}"
    if column is None:
        return f"Copies, near-copies and shots of one object stay on one side of the split: {extent}."
    way_out = "" if column.is_named else f" To ignore the column, set data.group_column={NO_COLUMN}."
    return f"Images with the same {column.name!r}, and near-copies, stay on one side of the split: {extent}.{way_out}"
