"""Opening a dataset of any kind: one split of it, the pair that training needs, or a part to evaluate on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visgraft.core.console import log
from visgraft.core.errors import DataError, first_few
from visgraft.core.figures import counted
from visgraft.core.pixel_rules import PixelRules
from visgraft.data.dataset import Dataset
from visgraft.data.division import HeldOut, divide
from visgraft.data.formats.format import ColumnOption, Splits
from visgraft.data.formats.label_table.submission import is_submission
from visgraft.data.formats.split_files import files_in
from visgraft.data.formats.table import read_splits, require_columns_used
from visgraft.data.screening import Findings
from visgraft.data.splits import split_name
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.legend import Unlabelled
from visgraft.data.targets.targets import Targets
from visgraft.data.targets.values import Values
from visgraft.data.views import Joined, Relabelled

# Times the fraction that was asked for. Rounding each class's share stays below it.
_OVERSHOOT = 1.25


def open_dataset(
    path: Any,
    split: str | None = None,
    task: str | None = None,
    *,
    val_fraction: float = 0.2,
    **columns: ColumnOption | PixelRules | Unlabelled,
) -> Dataset:
    """Open a dataset in any format that visgraft reads, a map-style dataset, or "demo".

    Args:
        path: A path, a list of paths to join, or an object with `len()` whose items are (image, target) or Samples.
        split: "train", "val" or "test"; None for every sample. Data without splits is divided as training does it.
        task: "classify", "multilabel", "regress", "detect" or "segment"; None to tell it from the data.
        val_fraction: The share that such a division holds out.
        **columns: `path_column`, `label_column` and `split_column` name a label table's columns. `label_column`
            may be a list. Such a division keeps equal values of `group_column` together; "none" turns that off.
            `format`, such as "folder" or "coco", chooses where the data can be read in several ways.
            `pixel_rules`, such as a model's or another dataset's, replace those that are told from the images.
            `unlabelled` is a value, colour or class of the masks that stands for no class, or a list of such.
    """
    dataset = _choose(read_splits(path, task, (), **columns), split, val_fraction)
    require_columns_used(columns, [dataset])
    _show_notes(dataset.notes)
    return dataset


def open_splits(
    data: Any,
    val: Any = None,
    *,
    task: str | None = None,
    val_fraction: float = 0.2,
    check: bool = True,
    val_options: Mapping[str, Any] | None = None,
    **columns: ColumnOption,
) -> tuple[Dataset, Dataset]:
    """The training and the validation set, checked, and with one task and one class list.

    Validation uses `val` if it is given, else the data's own val split, else a part held out from training.
    A test split is never used. Without `check`, targets that look wrong pass, so that they can be looked at.
    `val_options` take the place of `columns` of the same names for `val`.
    """
    return read_sources(data, val, task, val_options, columns).pair(val_fraction, check=check)


@dataclass(frozen=True)
class Sources:
    """The data of a run before its images are read. `given` is validation data apart from the `splits`."""

    splits: Splits
    given: Dataset | None
    version: object

    @property
    def training(self) -> Dataset:
        """With the part that will be held out, if one is."""
        return _training_part(self.splits)

    @property
    def validation(self) -> Dataset | None:
        """None if a part will be held out."""
        own = self.splits.get("val")
        return self.given if self.given is not None or own is self.training else own

    def pair(
        self, val_fraction: float, found: Findings | None = None, *, check: bool = True
    ) -> tuple[Dataset, Dataset]:
        """As `open_splits`. `found` spares reading the `training` images."""
        training, validation = training_pair(self, val_fraction, found, check=check)
        if isinstance(validation, HeldOut):
            whole = len(self.training)
            log.info("Holding out %d of %d images for validation.", len(validation), whole)
            if validation.grouping:
                log.info("%s", validation.grouping)
            if len(validation) > _OVERSHOOT * val_fraction * whole + 1:
                log.warning(
                    "that is %.0f%%, where data.val_fraction is %g, so that %svalidation also shows what is rare. "
                    "To hold out fewer, give validation data of its own with --val.",
                    100 * len(validation) / whole, val_fraction, "groups stay whole and " * bool(validation.grouping),
                )  # fmt: skip
        _show_notes([*training.notes, *validation.notes, *_truth(training).training_notes(training)])
        return training, validation


def read_sources(
    data: Any, val: Any, task: str | None, val_options: Mapping[str, Any] | None, columns: Mapping[str, Any]
) -> Sources:
    """The first half of `open_splits`."""
    splits = read_splits(data, task, (), **columns)
    log.info("%s", describe(splits))
    given = None if val is None else read_validation(val, splits, {**columns, **(val_options or {})})
    require_columns_used(columns, [*splits.values(), given])
    require_something_to_learn(_training_part(splits))
    return Sources(splits, given, columns.get("version"))


def read_validation(val: Any, splits: Splits, options: Mapping[str, Any]) -> Dataset:
    """Validation data that is given apart from the `splits` to train on."""
    training = _training_part(splits)
    require_something_to_learn(training)
    return _evaluation_part(read_splits(val, training.task, training.classes, **options))


def training_pair(
    sources: Sources, val_fraction: float, found: Findings | None = None, *, check: bool = True
) -> tuple[Dataset, Dataset]:
    """What a run trains and validates on. Training and `check_data` both learn here what the targets rule out."""
    training, validation = sources.training, sources.validation
    require_something_to_learn(training)
    if validation is None:
        training, validation = _divide(training, val_fraction, sources.version, found)
        require_something_to_learn(training)
    elif validation.truth is None and sources.given is None:
        raise DataError(
            f"{validation.source} has validation images without labels, such as {validation.key(0)}. Put them into "
            "class folders or list their labels. To hold out a part of the training images instead, give only the "
            "training folder or table."
        )
    known = _truth(training).learnable()
    _truth(validation).respelt(training.classes).require_names(known, validation.source, "the training data")
    for part in (training, validation) if check else ():
        _truth(part).check(part)
    return training, _with_classes(validation, training.classes).with_survey(training.survey)


def describe(splits: Splits) -> str:
    """One line of what was understood."""
    first = next((part for part in splits.values() if part.truth is not None), next(iter(splits.values())))
    sizes = (f"{split} {len(part)}{' without labels' * (part.truth is None)}" for split, part in splits.items())
    kind = ("targets", "target") if first.task == Values.task else ("classes", "class")
    facts = [
        f"format {first.format}" if first.format else "",
        counted(sum(map(len, splits.values())), "image"),
        f"{len(first.classes)} {kind[len(first.classes) == 1]} ({first_few(first.classes)})"
        if first.classes
        else "no classes",
        "no splits" if None in splits else f"splits {', '.join(sizes)}",
    ]
    return f"The task is {first.task or 'unknown'}: {'; '.join(filter(None, facts))}."


def part_for_evaluation(splits: Splits, split: str | None, val_fraction: float, version: object) -> Dataset:
    """Without `split` it is the val split, else the test split if that has labels, else all. It has targets."""
    if split is None:
        dataset = _evaluation_part(splits)
    elif split_name(split) == "val" and "val" not in splits:
        _, dataset = _divide(_training_part(splits), val_fraction, version)
    else:
        dataset = _choose(splits, split, val_fraction, version)
    _truth(dataset)
    return dataset


def with_model_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """The dataset, checked, under a model's `classes`. Those that a classifier lacks follow its own."""
    truth = _truth(dataset).respelt(classes)
    if isinstance(truth, ClassLabels) and not set(classes).isdisjoint(truth.counts()):
        classes = [*classes, *sorted(truth.counts().keys() - set(classes))]
    truth.require_names(classes, dataset.source, "the model")
    _show_notes(dataset.notes)
    _truth(dataset).check(dataset)
    return _with_classes(dataset, classes)


def class_counts(dataset: Dataset) -> dict[str, int]:
    """The number of images, or else of boxes, for each class that has any."""
    return {} if dataset.truth is None else dataset.truth.counts()


def _choose(splits: Splits, split: str | None, val_fraction: float, version: object = None) -> Dataset:
    if split is None:
        return _everything(splits)
    name = split_name(split)
    if name is None:
        raise DataError(f"there is no split called {split!r}. Use train, val or test.")
    if name in splits:
        return splits[name]
    if None in splits and name != "test":
        training, validation = _divide(splits[None], val_fraction, version)
        return training if name == "train" else validation
    raise _no_such_split(splits, name)


def _everything(splits: Splits) -> Dataset:
    parts = [part for part in splits.values() if part.truth is not None] or list(splits.values())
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
        if split in splits and splits[split].truth is not None:
            return splits[split]
    return _everything(splits)


def _divide(
    dataset: Dataset, val_fraction: float, version: object, found: Findings | None = None
) -> tuple[Dataset, Dataset]:
    training, validation = divide(dataset, val_fraction, version, found)
    if not len(validation):
        raise DataError(
            f"{dataset.source} has too few images to hold any out for validation. "
            "Give a class at least two images, or give validation data of its own."
        )
    return training, validation


def _with_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    return dataset if dataset.classes == list(classes) else Relabelled(dataset, classes)


def _truth(dataset: Dataset) -> Targets:
    if dataset.truth is None:
        raise DataError(
            f"{dataset.source} has images without labels, such as {dataset.key(0)}. "
            f"Put the images of each class into a folder of its own, or give a label table.{_other_places(dataset)}"
        )
    return dataset.truth


def require_something_to_learn(training: Dataset) -> None:
    if fault := _truth(training).training_fault(training):
        raise DataError(fault + _other_places(training))


def _no_such_split(splits: Splits, name: str) -> DataError:
    source = next(iter(splits.values())).source
    named = " and ".join(split for split in splits if split)
    return DataError(f"{source} has no {name} split; it has {f'only {named}' if named else 'no splits'}.")


def _other_places(dataset: Dataset) -> str:
    """A hint for someone who gave the folder of their table."""
    folder = Path(dataset.source)
    if not folder.is_dir():
        return ""
    tables = [file for file in files_in(folder, ".csv") if not is_submission(file)]
    return f" If the labels are in {tables[0]}, give that file." if tables else ""


def _show_notes(notes: Sequence[str]) -> None:
    for note in dict.fromkeys(notes):
        log.warning("%s", note)
