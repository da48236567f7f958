"""Opening a dataset of any kind: one split of it, the pair that training needs, or a part to evaluate on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visgraft.core.console import log
from visgraft.core.errors import DataError, first_few, suggest
from visgraft.data.dataset import Dataset
from visgraft.data.formats.table import Splits, read_splits
from visgraft.data.splits import held_out, split_name
from visgraft.data.views import Joined, Relabelled, Subset


def open_dataset(path: Any, split: str | None = None, *, val_fraction: float = 0.2, **columns: str | None) -> Dataset:
    """Open an image folder, a label table, a TSV, COCO or VOC dataset, a map-style dataset, or "demo".

    Args:
        path: A path, or an object with `len()` whose items are (image, label).
        split: "train", "val" or "test"; None for every sample. Data without splits is divided as training does it.
        val_fraction: The share of each class that such a division holds out.
        **columns: `path_column`, `label_column` and `split_column` name a label table's columns.
    """
    dataset = _choose(read_splits(path, **columns), split, val_fraction)
    _show_notes(dataset)
    return dataset


def open_splits(
    data: Any, val: Any = None, *, val_fraction: float = 0.2, **columns: str | None
) -> tuple[Dataset, Dataset]:
    """The training and the validation set, with one class list.

    Validation uses `val` if it is given, else the data's own val split, else a part held out from training.
    A test split is never used.
    """
    splits = read_splits(data, **columns)
    training = _training_part(splits)
    _require_labels(training)
    if training.labels is not None and len(present := classes_present(training)) < 2:
        raise DataError(
            f"{training.source} has only one class to train on, {present[0]!r}. A classifier needs two or more."
            + _other_places(training)
        )
    if val is not None:
        validation = _evaluation_part(read_splits(val, **columns))
    elif "val" in splits and splits["val"] is not training:
        validation = splits["val"]
    else:
        training, validation = _divide(training, val_fraction)
        log.info("Holding out %d of %d images for validation.", len(validation), len(training) + len(validation))
    _require_labels(validation)
    if (training.labels is None) != (validation.labels is None):
        raise DataError(f"of {training.source} and {validation.source}, only one has boxes. Give data of one kind.")
    # A detector may well see a rare class only in validation; a classifier could never be right about it.
    known = training.classes if training.labels is None else classes_present(training)
    _require_known_classes(validation, known, "the training data")
    _show_notes(training, validation)
    return training, _with_classes(validation, training.classes)


def open_for_evaluation(
    data: Any, classes: Sequence[str], *, split: str | None = None, val_fraction: float = 0.2, **columns: str | None
) -> Dataset:
    """A dataset whose labels index into a model's `classes`, matched by name.

    Without `split` it is the data's val split, else its test split if that has labels, else all of the data.
    """
    splits = read_splits(data, **columns)
    if split is None:
        dataset = _evaluation_part(splits)
    elif split_name(split) == "val" and "val" not in splits:
        _, dataset = _divide(_training_part(splits), val_fraction)
    else:
        dataset = _choose(splits, split, val_fraction)
    _require_labels(dataset)
    _require_known_classes(dataset, classes, "the model")
    _show_notes(dataset)
    return _with_classes(dataset, classes)


def has_labels(dataset: Dataset) -> bool:
    """Whether the dataset has image labels or boxes."""
    return dataset.labels is not None or dataset.annotation(0) is not None


def class_counts(dataset: Dataset) -> dict[str, int]:
    """The number of images, or else of boxes, for each class that has any."""
    labels = dataset.labels
    if labels is None:
        annotations = (dataset.annotation(index) for index in range(len(dataset)))
        found = [each.box_labels for each in annotations if each is not None and each.box_labels is not None]
        labels = np.concatenate([np.zeros(0, np.int64), *found])
    counts: dict[str, int] = {}
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        counts[dataset.classes[label]] = counts.get(dataset.classes[label], 0) + int(count)
    return counts


def classes_present(dataset: Dataset) -> list[str]:
    """The classes that have at least one image or box."""
    return list(class_counts(dataset))


def _choose(splits: Splits, split: str | None, val_fraction: float) -> Dataset:
    if split is None:
        return _everything(splits)
    name = split_name(split)
    if name is None:
        raise DataError(f"there is no split called {split!r}. Use train, val or test.")
    if name in splits:
        return splits[name]
    if None in splits and name != "test":
        training, validation = _divide(splits[None], val_fraction)
        return training if name == "train" else validation
    raise _no_such_split(splits, name)


def _everything(splits: Splits) -> Dataset:
    parts = [part for part in splits.values() if has_labels(part)] or list(splits.values())
    for split, part in splits.items():
        if part not in parts:
            log.warning("%s: left out the %s split, which has no labels.", part.source, split)
    return parts[0] if len(parts) == 1 else Joined(parts, parts[0].source)


def _training_part(splits: Splits) -> Dataset:
    if "train" in splits or None in splits:
        return splits["train" if "train" in splits else None]
    if len(splits) == 1:  # Such as COCO's val2017 alone: it is all the data there is.
        return next(iter(splits.values()))
    raise _no_such_split(splits, "train")


def _evaluation_part(splits: Splits) -> Dataset:
    for split in ("val", "test"):
        if split in splits and has_labels(splits[split]):
            return splits[split]
    return _everything(splits)


def _divide(dataset: Dataset, val_fraction: float) -> tuple[Dataset, Dataset]:
    held = held_out(map(dataset.key, range(len(dataset))), dataset.labels, val_fraction)
    if not held.any():
        raise DataError(
            f"{dataset.source} has too few images to hold any out for validation. "
            "Give a class at least two images, or give validation data of its own."
        )
    return Subset(dataset, ~held), Subset(dataset, held)


def _with_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    return dataset if dataset.classes == list(classes) else Relabelled(dataset, classes)


def _require_labels(dataset: Dataset) -> None:
    if not has_labels(dataset):
        raise DataError(
            f"{dataset.source} has images without labels, such as {dataset.key(0)}. "
            f"Put the images of each class into a folder of its own, or give a label table.{_other_places(dataset)}"
        )


def _require_known_classes(dataset: Dataset, known: Sequence[str], owner: str) -> None:
    if unknown := sorted(set(classes_present(dataset)) - set(known)):
        raise DataError(
            f"the validation images of {dataset.source} have classes that {owner} lacks: "
            f"{first_few(map(repr, unknown))}.{suggest(unknown[0], known)} "
            f"Rename or remove them; {owner} has {first_few(map(repr, known))}."
        )


def _no_such_split(splits: Splits, name: str) -> DataError:
    source = next(iter(splits.values())).source
    named = " and ".join(split for split in splits if split)
    return DataError(f"{source} has no {name} split; it has {f'only {named}' if named else 'no splits'}.")


def _other_places(dataset: Dataset) -> str:
    """A hint for someone who gave the folder above their data."""
    folder = Path(dataset.source)
    if not folder.is_dir():
        return ""
    if tables := sorted(folder.glob("*.[cC][sS][vV]")):
        return f" If the labels are in {tables[0]}, give that file."
    top, *below = dataset.key(0).split("/")
    return f" If the classes are inside {folder / top}, give that folder." if below[1:] and not split_name(top) else ""


def _show_notes(*datasets: Dataset) -> None:
    for note in dict.fromkeys(note for dataset in datasets for note in dataset.notes):
        log.warning("%s", note)
