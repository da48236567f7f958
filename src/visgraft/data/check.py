"""The full check of a dataset: counts, sizes, damaged files and duplicates."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from typing import Any

import numpy as np

from visgraft.core.errors import DataError, first_few
from visgraft.core.figures import counted
from visgraft.core.urls import hide_secrets, without_secrets
from visgraft.data.dataset import Dataset
from visgraft.data.division import HeldOut
from visgraft.data.formats.format import ColumnOption
from visgraft.data.formats.table import read_splits, require_columns_used
from visgraft.data.leaks.known import KnownImages
from visgraft.data.open import Sources, class_counts, read_validation, training_pair
from visgraft.data.overlap import find_overlap
from visgraft.data.screening import Checked, examine
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.values import Values
from visgraft.data.threads import map_samples

REPORT_VERSION = 1


@dataclass(frozen=True)
class SplitCounts:
    """`classes` counts images, or boxes in a dataset of boxes. The box counts are None in other datasets.

    `images_without_tags` is None without tags. `values` has the min, median and max of each numeric target.
    """

    images: int
    classes: dict[str, int]
    boxes: int | None
    images_without_boxes: int | None
    images_without_tags: int | None = None
    values: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Damaged:
    split: str
    key: str
    reason: str


@dataclass(frozen=True)
class Copy:
    split: str
    key: str
    label: str | None


@dataclass(frozen=True)
class Duplicates:
    """Samples whose upright pixels are identical."""

    copies: list[Copy]
    across_splits: bool
    conflicting_labels: bool


@dataclass(frozen=True)
class DataReport:
    """What `check_data` found. Data without splits has one called "all".

    Attributes:
        sizes: The min, median and max of "width" and of "height"; empty if no image could be read.
        notes: What was left out while the data was opened, such as empty and out-of-range boxes.
        errors: What would stop training or evaluation, as sentences.
        task: That of the data, or empty if it has no targets.
        format: The name of the format that read it.
    """

    source: str
    classes: list[str]
    splits: dict[str, SplitCounts]
    sizes: dict[str, dict[str, int]]
    damaged: list[Damaged]
    duplicates: list[Duplicates]
    notes: list[str]
    errors: list[str]
    task: str
    format: str

    def to_json(self) -> dict[str, Any]:
        """The report as plain lists and dictionaries."""
        return {"version": REPORT_VERSION, **asdict(self)}


@dataclass(frozen=True)
class _Seen:
    width: int
    height: int
    pixels_digest: bytes
    text: str | None


def check_data(
    data: Any,
    *,
    workers: int | None = None,
    task: str | None = None,
    val: Any = None,
    val_fraction: float = 0.2,
    **columns: ColumnOption,
) -> DataReport:
    """Decode every image of `data`, which is anything that `open_dataset` takes, and report on it.

    `val` and `val_fraction` are those of the training that is meant to follow.
    """
    read, given, refusals = read_splits(data, task, (), **columns), None, []
    of_the_split: list[str] = []
    splits = {split or "all": dataset for split, dataset in read.items()}
    try:
        if val is not None:
            splits["val"] = given = read_validation(val, read, columns)
        require_columns_used(columns, [*read.values(), given])
        of_the_split = _about_the_split(Sources(read, given, None), val_fraction, workers)
    except DataError as refusal:
        refusals.append(str(refusal))
    counts, damaged, sizes = {}, [], []
    places: dict[bytes, list[tuple[str, int, str | None]]] = defaultdict(list)
    for split, dataset in splits.items():
        counts[split] = _count(dataset)
        for index, seen in enumerate(_look_at_all(dataset, f"Checking {split}", workers)):
            if isinstance(seen, str):
                damaged.append(Damaged(split, without_secrets(dataset.key(index)), seen))
            else:
                sizes.append((seen.width, seen.height))
                places[seen.pixels_digest].append((split, index, seen.text))
    first = next(iter(splits.values()))
    notes = [note for dataset in splits.values() for note in dataset.notes]
    notes += [] if first.truth is None else first.truth.training_notes(first)
    return DataReport(
        source=first.source,
        classes=list(first.classes),
        splits=counts,
        sizes=_size_ranges(sizes),
        damaged=damaged,
        duplicates=[_describe(group, splits) for group in places.values() if _is_duplicate(group)],
        notes=list(dict.fromkeys(map(hide_secrets, of_the_split + notes))),
        errors=_errors(splits, damaged, refusals),
        task=first.task,
        format=first.format,
    )


def _about_the_split(sources: Sources, val_fraction: float, workers: int | None) -> list[str]:
    """What training would say of its split. It raises what training would."""
    found = examine(sources.training, workers)
    train, val = training_pair(sources, val_fraction, found)
    if isinstance(val, HeldOut):
        return [*val.notes, *filter(None, [val.grouping])]
    both = Checked(train, [], found, "train"), Checked(val, [], examine(val, workers), "val")
    return list(find_overlap(*both, KnownImages(), is_divided=False, may_leave_out=True).notes)


def _look_at_all(dataset: Dataset, title: str, workers: int | None) -> Iterator[_Seen | str]:
    def look(index: int) -> _Seen | str:
        try:
            dataset.stamp(index)  # This refuses what is not a plain file, on which a read could wait for ever.
            sample = dataset[index]
        except DataError as error:
            return str(error)
        height, width, _ = sample.image.shape
        digest = sha256(f"{width}x{height}".encode())
        digest.update(np.ascontiguousarray(sample.image).data)
        return _Seen(width, height, digest.digest()[:16], sample.text)

    return map_samples(look, range(len(dataset)), title, workers)


def _count(dataset: Dataset) -> SplitCounts:
    truth, counts = dataset.truth, SplitCounts(len(dataset), class_counts(dataset), None, None)
    if isinstance(truth, Boxes):
        boxes = [len(truth.annotation(index).boxes) for index in range(len(truth))]
        return replace(counts, boxes=sum(boxes), images_without_boxes=boxes.count(0))
    if isinstance(truth, Tags):
        return replace(counts, images_without_tags=sum(not truth.of(index) for index in range(len(truth))))
    if isinstance(truth, Values):
        ranges = np.quantile(truth.rows(), [0, 0.5, 1], axis=0).T.tolist()
        named = (dict(zip(("min", "median", "max"), each, strict=True)) for each in ranges)
        return replace(counts, values=dict(zip(truth.names, named, strict=True)))
    return counts


def _size_ranges(sizes: list[tuple[int, int]]) -> dict[str, dict[str, int]]:
    if not sizes:
        return {}
    return {
        name: {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}
        for name, values in zip(("width", "height"), np.array(sizes).T, strict=True)
    }


def _is_duplicate(group: list[tuple[str, int, str | None]]) -> bool:
    """One image under several captions is how grounding data is kept, so long as it stays within a split."""
    return len({split for split, _, _ in group}) > 1 or len({text for _, _, text in group}) < len(group)


def _describe(group: list[tuple[str, int, str | None]], splits: dict[str, Dataset]) -> Duplicates:
    copies = []
    for split, index, _ in group:
        dataset = splits[split]
        label = None if dataset.truth is None else dataset.truth.text(index)
        copies.append(Copy(split, dataset.key(index), label))
    return Duplicates(
        copies,
        across_splits=len({copy.split for copy in copies}) > 1,
        conflicting_labels=len({copy.label for copy in copies} - {None}) > 1,
    )


def _errors(splits: dict[str, Dataset], damaged: list[Damaged], refusals: list[str]) -> list[str]:
    errors = []
    if damaged:
        is_test_only = len(splits) > 1 and all(sample.split == "test" for sample in damaged)
        advice = (
            "Training does not read the test split. To evaluate on it, mend them or pass --skip-damaged."
            if is_test_only
            else "Mend them, or leave them out with data.on_error=skip."
        )
        errors.append(
            f"{len(damaged)} of {counted(sum(map(len, splits.values())), 'image')} cannot be read: "
            f"{first_few(sample.key for sample in damaged)}. {advice}"
        )
    return errors + refusals
