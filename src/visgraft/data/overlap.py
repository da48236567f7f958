"""What a run's validation images share with its training images, and what its model then knows."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import first_few
from visgraft.core.rng import text_digests
from visgraft.data.dataset import Dataset
from visgraft.data.group_column import NO_COLUMN, join_columns
from visgraft.data.leaks.groups import by_value, distinct_images
from visgraft.data.leaks.known import MOST_PRECISE, KnownImages
from visgraft.data.leaks.names import copies_by_name
from visgraft.data.leaks.near_copies import near_copies
from visgraft.data.leaks.neighbours import Pairs, united
from visgraft.data.leaks.sides import Marks
from visgraft.data.leaks.signatures import are_distinctive, signatures
from visgraft.data.originals import originals_of
from visgraft.data.screening import Checked, Findings

Classes = NDArray[np.int64] | None

# A few likely copies are found by chance among plain pictures. Searching more images than the last takes minutes.
_FEWEST_LIKELY, _LIKELY_SHARE, MOST_SEARCHED = 5, 0.25, 200_000


@dataclass(frozen=True, eq=False)
class Overlap:
    """`left_out` are the indices of the validation images that no figure counts. The `notes` say so."""

    left_out: Pairs = field(default_factory=lambda: np.zeros(0, np.intp))
    notes: tuple[str, ...] = ()
    known: KnownImages = field(default_factory=KnownImages)


def find_overlap(
    train: Checked,
    val: Checked,
    earlier: KnownImages,
    *,
    is_divided: bool,
    may_leave_out: bool,
    needs_some: bool = True,
) -> Overlap:
    """`earlier` is what the model knew before. `evaluate` leaves out the very same images, by `Overlap.known`.

    A run `needs_some` images to validate on, so it leaves out none rather than all.
    """
    count, both = len(train.dataset), train.found.then(val.found)
    keys = [*train.dataset.key_list(), *val.dataset.key_list()]
    images = distinct_images(both, text_digests(keys))
    classes = _classes(train.dataset, val.dataset, images)
    groups, is_distinctive = _sure_groups(keys, both, images, classes)
    # Signatures give way to the digests of the files, where there is no room for both.
    signed = np.flatnonzero(is_distinctive[:count] & (2 * count <= MOST_PRECISE))
    known = earlier | KnownImages.of(
        train.found.digests, originals_of(train.dataset), signatures(train.found.thumbnails[signed])
    )
    originals = originals_of(val.dataset)
    is_copy = known.trained(val.found, originals) | np.isin(groups[count:], groups[:count])
    is_shared = is_copy | known.related(val.found, originals)
    if (is_shared.all() and needs_some) or not may_leave_out:
        return Overlap(notes=tuple(_kept_copies(train, val, is_shared)), known=known)
    notes, cause = [], "are training images too, or near-copies of them"
    column = join_columns([(each.dataset.groups, len(each.dataset)) for each in (train, val)])
    if column and (of_a_group := (by_value(column.values) < count)[count:] & ~is_copy).any():
        # Splits that pay no heed to a column were meant so, unless the user names it.
        if ((is_shared | of_a_group).all() and needs_some) or (
            not column.is_named and 2 * of_a_group.sum() > len(of_a_group)
        ):
            notes += [_kept_groups(val.dataset, of_a_group, column.name, column.is_named)] * (not is_divided)
        else:
            is_shared |= of_a_group
            cause = f"{f'{cause}, or ' * bool(is_copy.any())}have the {column.name!r} of a training image"
            cause += f" (to ignore that, set data.group_column={NO_COLUMN})" * (not column.is_named)
    if len(left_out := np.flatnonzero(is_shared)):
        notes.append(
            f"{len(left_out)} of the {len(is_shared)} validation images {cause}, so the figures leave them out: "
            f"{first_few(val.dataset.key_list(left_out))}."
        )
    if not is_divided:
        notes += _likely_copies(val.dataset, both, images, classes, ~is_shared)
    return Overlap(left_out, tuple(notes), known | KnownImages.of(related=val.found.digests[left_out]))


def too_good(val: Dataset, twins: Marks) -> str:
    """The warning for training images that are scored all the same."""
    return (
        f"{twins.sum()} of the {len(val)} validation images are training images too "
        f"({first_few(val.key_list(np.flatnonzero(twins)))}), so the scores may be too good. "
        "Keep each image, and its copies, on one side."
    )


def _sure_groups(keys: list[str], both: Findings, images: Pairs, classes: Classes) -> tuple[Pairs, Marks]:
    """Of the samples of both: the groups of copies and sure near-copies, and which images deserve a signature."""
    thumbnails, copies = both.thumbnails[images], by_value(both.digests)
    near, links = near_copies(thumbnails, classes, sure=True), np.arange(len(copies))
    links[images] = images[united(near, copies_by_name([keys[each] for each in images], thumbnails))]
    return united(copies, links), np.isin(copies, copies[images[are_distinctive(thumbnails, near)]])


def _classes(train: Dataset, val: Dataset, chosen: Pairs) -> Classes:
    """Of the `chosen` among the samples of both, whose lists of classes may differ."""
    if train.labels is None or val.labels is None:
        return None
    numbers = np.unique([name.casefold() for name in (*train.classes, *val.classes)], return_inverse=True)[1]
    return numbers[np.append(train.labels, val.labels + len(train.classes))[chosen]]


def _likely_copies(val: Dataset, both: Findings, images: Pairs, classes: Classes, is_scored: Marks) -> list[str]:
    """Those that our own split would keep with a training image. They are too uncertain to override the user's."""
    if len(images) > MOST_SEARCHED:
        return []
    first_of_val = len(both.stamps) - len(val)
    groups, is_val = near_copies(both.thumbnails[images], classes), images >= first_of_val
    likely = np.sort(images[is_val & np.isin(groups, groups[~is_val])] - first_of_val)
    if len(likely := likely[is_scored[likely]]) < max(_FEWEST_LIKELY, _LIKELY_SHARE * is_scored.sum()):
        return []
    return [
        f"{len(likely)} of the {is_scored.sum()} scored images look like mirrored, turned or cropped training images "
        f"({first_few(val.key_list(likely))}), so the scores may be too good. Augment after you split, or give the "
        "data without a validation split, and visgraft keeps such copies together."
    ]


def _kept_copies(train: Checked, val: Checked, is_copy: Marks) -> list[str]:
    if train.fingerprint == val.fingerprint:
        return ["the validation data is the training data, so its figures say nothing about new images."]
    return [too_good(val.dataset, is_copy)] if is_copy.any() else []


def _kept_groups(val: Dataset, of_a_group: Marks, name: str, is_named: bool) -> str:
    insist = "" if is_named or of_a_group.all() else f" To leave those out, set data.group_column={name}."
    return (
        f"{of_a_group.sum()} of the {len(val)} validation images have the {name!r} of a training image, so the scores "
        f"may be too good. Keep each group on one side, or set data.group_column={NO_COLUMN}.{insist}"
    )
