"""Choosing among the formats that see their data at a path."""

from collections.abc import Sequence
from pathlib import Path

from visgraft.core.errors import ConfigError, DataError, suggest
from visgraft.data.archives.path import locate
from visgraft.data.dataset import Dataset
from visgraft.data.formats.format import DataFormat, DataOptions
from visgraft.data.formats.leftovers import is_paperwork, left_out, untold, unused_images
from visgraft.data.formats.reading import Reading, read_at, read_below, read_searched
from visgraft.data.images.listing import list_images
from visgraft.data.targets.labels import ClassLabels

FOLDER = "folder"


def choose_reading(path: Path, formats: Sequence[DataFormat], options: DataOptions) -> Reading | None:
    """The one reading that fits, or None if no format sees anything. Raises if several fit."""
    by_name = {each.name: each for each in formats}
    if options.format is not None:
        name = options.format.partition(":")[0]
        if name not in by_name:
            raise ConfigError(f"there is no data format {name!r}.{suggest(name, by_name)} Use {', '.join(by_name)}.")
        if (reading := _one_of(path, [by_name[name]], options)) is None:
            raise DataError(f"{path} is not {by_name[name].description}. Give such data, or leave --format out.")
        return reading
    for name in filter(by_name.__contains__, options.prefer):
        readings = read_at(path, [by_name[name]], options)
        if not readings and options.version > 1 and path.is_dir():
            readings = read_below(path, [by_name[name]], options) or read_searched(path, [by_name[name]], options)
        for reading in readings:
            # A folder may have been replaced by its pack, and boxes were never a classifier's data.
            if not (reading.fault and (name == FOLDER or options.task == ClassLabels.task)):
                return _sound(reading)
    return _one_of(path, formats, options)


def _one_of(path: Path, formats: Sequence[DataFormat], options: DataOptions) -> Reading | None:
    folder = [each for each in formats if each.name == FOLDER]
    others = [each for each in formats if each.name != FOLDER]
    readings = read_at(path, others, options)
    if not path.is_dir():  # One file has one true format, though several may know its ending.
        return _settle(path, [each for each in readings if not each.fault] or readings[-1:], options)
    if not (readings := readings or read_below(path, others, options) or read_searched(path, others, options)):
        return _settle(path, read_at(path, folder, options), options)
    if locate(path) and all(each.parts and each.parts[0].files() is None for each in readings):
        return _settle(path, readings, options)  # The archive is a shard, and its members are not loose files.
    images, files = list_images(path)
    files = [file for file in files if not is_paperwork(file)]
    # A fault is no reading where another format explains every file: a pack's labels start as a table does.
    if any(not each.fault and not _unread(each, files) for each in readings):
        readings = [each for each in readings if not each.fault]
    unused = {each.format: unused_images(path, images, each.parts) for each in readings}
    # Every folder of images could be read as classes. That counts only where no other reading explains the images.
    if images and all(each.is_of_siblings or len(unused[each.format]) == len(images) for each in readings):
        readings = [*(each for each in read_at(path, folder, options) if each.fault or each.can_train), *readings]
    chosen = _settle(path, readings, options)
    if chosen and chosen.format.name != FOLDER:
        _account(path, chosen, unused[chosen.format], files)
    return chosen


def _settle(path: Path, readings: list[Reading], options: DataOptions) -> Reading | None:
    if options.task is not None:
        readings = [each for each in readings if each.task] or readings
    # A pack that agrees with its originals is no second reading. They go first, as their pixels may be newer.
    if any(_samples(each) != _samples(readings[0]) or each.fault for each in readings[1:]):
        raise _tie(path, readings)
    return _sound(readings[0]) if readings else None


def _samples(reading: Reading) -> dict[str | None, object]:
    return {
        split: (part.task, part.classes, sorted((part.key(index), _target(part, index)) for index in range(len(part))))
        for split, part in reading.splits.items()
    }


def _target(part: Dataset, index: int) -> str:
    if (annotation := part.annotation(index)) is not None:
        return repr((annotation.boxes.tolist(), annotation.box_labels.tolist()))
    return "" if part.truth is None else part.truth.text(index) or repr(part.truth.rows([index]))


def _unread(reading: Reading, files: list[str]) -> list[str]:
    return [file for file in files if not file.lower().endswith(reading.format.label_suffixes)]


def _account(path: Path, reading: Reading, images: list[str], files: list[str]) -> None:
    name = reading.format.name
    told = " ".join({note for part in reading.splits.values() for note in part.notes})
    notes = left_out(path, f"images that are in no split of the {name} data", untold(images, told))
    notes += left_out(path, f"files that the format {name} does not read", untold(_unread(reading, files), told))
    for part in reading.splits.values():
        part.notes = [*part.notes, *notes]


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
