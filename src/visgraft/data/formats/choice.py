"""Choosing among the formats that see their data at a path."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from visgraft.core.errors import ConfigError, DataError, suggest
from visgraft.data.dataset import Dataset, Paired
from visgraft.data.formats.format import DataFormat, DataOptions, Splits
from visgraft.data.targets.labels import ClassLabels

FOLDER = "folder"


@dataclass(frozen=True)
class Reading:
    """What one format makes of a path: its `splits`, or the `fault` that it met."""

    format: DataFormat
    seen: str
    splits: Splits
    fault: DataError | None = None

    @property
    def task(self) -> str:
        return next((part.task for part in self.splits.values() if part.task), "")


def choose_reading(path: Path, formats: Sequence[DataFormat], options: DataOptions) -> Reading | None:
    """The one reading that fits, or None if no format sees anything. Raises if several fit."""
    by_name = {each.name: each for each in formats}
    if options.format is not None:
        return _named_reading(path, by_name, options)
    for name in options.prefer:
        if name in by_name and (seen := by_name[name].claims(path, options)):
            reading = _read(path, by_name[name], seen, options)
            # A folder may have been replaced by its pack, and boxes were never a classifier's data.
            if not (reading.fault and (name == FOLDER or options.task == ClassLabels.task)):
                return _sound(reading)
    claims = {each: seen for each in formats if (seen := each.claims(path, options))}
    readings = [_read(path, each, seen, options) for each, seen in claims.items()]
    readings = [each for each in readings if each.format.name != FOLDER] or readings
    if not path.is_dir():  # One file has one true format, though several may know its ending.
        readings = [each for each in readings if not each.fault] or readings[-1:]
    if options.task is not None:
        readings = [each for each in readings if each.task] or readings
    if len(readings) > 1:
        raise _tie(path, readings)
    return _sound(readings[0]) if readings else None


def for_task(dataset: Dataset, task: str | None) -> Dataset:
    """The dataset with its targets as `task` takes them."""
    if dataset.truth is None or task in (None, dataset.task):
        return dataset
    if (truth := dataset.truth.as_task(str(task))) is None:
        raise DataError(
            f"{dataset.source} has {dataset.truth.noun}, so its task is {dataset.task} and cannot be {task}. "
            "Give data for that task, or leave --task out."
        )
    return Paired(dataset, truth, notes=dataset.notes)


def _named_reading(path: Path, formats: dict[str, DataFormat], options: DataOptions) -> Reading:
    name = str(options.format).partition(":")[0]
    if name not in formats:
        raise ConfigError(f"there is no data format {name!r}.{suggest(name, formats)} Use {', '.join(formats)}.")
    if not (seen := formats[name].claims(path, options)):
        raise DataError(f"{path} is not {formats[name].description}. Give such data, or leave --format out.")
    return _sound(_read(path, formats[name], seen, options))


def _read(path: Path, data_format: DataFormat, seen: str, options: DataOptions) -> Reading:
    try:
        splits = {split: for_task(part, options.task) for split, part in data_format.open(path, options).items()}
    except DataError as fault:
        return Reading(data_format, seen, {}, fault)
    for part in splits.values():
        part.format = data_format.name
    return Reading(data_format, seen, splits)


def _sound(reading: Reading) -> Reading:
    if reading.fault:
        raise reading.fault
    return reading


def _tie(path: Path, readings: list[Reading]) -> DataError:
    tasks = [each.task for each in readings]
    lines = []
    for each in readings:
        by_task = f" or --task {each.task}" if all(tasks) and tasks.count(each.task) == 1 else ""
        outcome = f"but {each.fault}" if each.fault else f"{sum(map(len, each.splits.values()))} samples"
        lines.append(f"\n  --format {each.format.name}{by_task}: {each.seen} ({outcome})")
    return DataError(f"{path} can be read in {len(readings)} ways. Choose one (`format=` in Python):{''.join(lines)}")
