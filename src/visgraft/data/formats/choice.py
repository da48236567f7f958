"""Choosing among the formats that see their data at a path."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from visgraft.core.errors import ConfigError, DataError, first_few, suggest
from visgraft.data.archives.path import locate, through_archive
from visgraft.data.dataset import Dataset
from visgraft.data.formats.format import DataFormat, DataOptions
from visgraft.data.formats.leftovers import left_out, untold, unused_images
from visgraft.data.formats.listed_splits import with_listed_splits
from visgraft.data.formats.masks.class_lists import is_class_list
from visgraft.data.formats.mentions import Contents
from visgraft.data.formats.other_labels import require_no_other_labels
from visgraft.data.formats.reading import Reading, read_at, read_below, read_searched
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.mask_values import MAX_VALUES

FOLDER, MASKS = "folder", "masks"
_OF_MASKS = re.compile(r"(?i)(masks?|segmentation(s|class)?)(/|\.png$)")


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
            readings = read_below(path, [by_name[name]], options) or read_searched(
                Contents(path), [by_name[name]], options
            )
        for reading in readings:
            # A folder may have been replaced by its pack, and boxes were never a classifier's data.
            if not (reading.fault and (name == FOLDER or options.task == ClassLabels.task)):
                divided = _divided(_sound(reading), Contents(path), options)
                # The doubt is newer than the run, whose fingerprint tells whether this is still its data.
                return reading if divided.fault else divided
    return _one_of(path, formats, options)


def _one_of(path: Path, formats: Sequence[DataFormat], options: DataOptions) -> Reading | None:
    folder = [each for each in formats if each.name == FOLDER]
    masks = [each for each in formats if each.name == MASKS]
    others = [each for each in formats if each.name not in (FOLDER, MASKS)]
    readings = read_at(path, others, options)
    if not path.is_dir():  # One file has one true format, though several may know its ending.
        return _settle(path, [each for each in readings if not each.fault] or readings[-1:], options)
    contents = Contents(path)
    readings = readings or read_below(path, others, options) or read_searched(contents, others, options)
    if readings and locate(path) and all(each.parts and each.parts[0].files() is None for each in readings):
        return _settle(path, readings, options)  # The archive is a shard, and its members are not loose files.
    images, files = contents.images, contents.files
    unused = {each.format: unused_images(path, images, each.parts) for each in readings}
    # Masks that come with other labels, as VOC's do, are read only if they are asked for.
    labels = [each for each in readings if not _is_of_a_class_list(each)]
    if options.task == ClassMaps.task or not _explain(labels, unused, images):
        for each in read_searched(contents, masks, options):
            readings = [each, *labels]
            unused[each.format] = unused_images(path, images, each.parts)
    if not readings:
        return _as_folder(contents, folder, others, options)
    # A fault is no reading where another format explains every file: a pack's labels start as a table does.
    if any(not each.fault and not _unread(each, files) for each in readings):
        readings = [each for each in readings if not each.fault]
    # Every folder of images could be read as classes. That counts only where no other reading explains the images.
    if images and readings[0].format.name != MASKS and not _explain(readings, unused, images):
        readings = [*(each for each in read_at(path, folder, options) if each.fault or each.can_train), *readings]
    chosen = _settle(path, [_divided(each, contents, options) for each in readings], options)
    if chosen and chosen.format.name != FOLDER:
        _account(path, chosen, unused[chosen.format], [file for file in files if file not in chosen.lists])
    elif chosen:
        weighed = tuple(suffix for each in readings for suffix in each.format.label_suffixes)
        require_no_other_labels(chosen, contents, others, options, weighed)
    return chosen


def _is_of_a_class_list(reading: Reading) -> bool:
    """Beside photos that are numbered, rows such as "1,road" look like a label table."""
    return bool(reading.parts) and all(
        len(each) <= MAX_VALUES and is_class_list(through_archive(each.source)) for each in reading.parts
    )


def _explain(readings: Sequence[Reading], unused: Mapping[DataFormat, list[str]], images: list[str]) -> bool:
    return any(not each.is_of_siblings and len(unused[each.format]) < len(images) for each in readings)


def _as_folder(
    contents: Contents, folder: Sequence[DataFormat], others: Sequence[DataFormat], options: DataOptions
) -> Reading | None:
    """The reading of a folder in which no other format sees anything."""
    for reading in read_at(contents.root, folder, options):
        if options.task not in (None, *reading.format.tasks):  # Its targets may be in a file that was not found.
            for each in read_at(contents.root, folder, replace(options, task=None)):
                require_no_other_labels(each, contents, others, options)
        if options.task == ClassMaps.task and contents.images:
            raise DataError(
                f"found no masks for the images of {contents.root}, such as {contents.images[0]}. Give a folder that "
                "holds both, with each mask named like its photo, as images/1.jpg and masks/1.png are."
            )
        reading = _sound(_divided(_sound(reading), contents, options))
        require_no_other_labels(reading, contents, others, options)
        return reading
    return None


def _divided(reading: Reading, contents: Contents, options: DataOptions) -> Reading:
    if options.version == 1 or options.format == f"{FOLDER}:classes" or not contents.root.is_dir():
        return reading
    is_folder = reading.format.name == FOLDER
    if (is_folder and not reading.leaves_files) or reading.format.name == MASKS:
        return reading
    return with_listed_splits(reading, contents, is_folder=is_folder)


def _settle(path: Path, readings: list[Reading], options: DataOptions) -> Reading | None:
    # An option rules out only what it cannot apply to. A reading with a fault may be the one that is meant.
    if options.task is not None:
        able = [each for each in readings if options.task in (each.format.tasks or [options.task])]
        readings = [each for each in able if each.task or each.fault] or readings
    if options.columns and not options.names:
        readings = [each for each in readings if each.format.has_columns] or readings
    # A pack that agrees with its originals is no second reading. They go first, as their pixels may be newer.
    if any(_samples(each) != _samples(readings[0]) or each.fault for each in readings[1:]):
        raise _tie(path, [_when_chosen(path, each, options) for each in readings])
    return _sound(readings[0]) if readings else None


def _when_chosen(path: Path, reading: Reading, options: DataOptions) -> Reading:
    """What --format would give. A format's fault may be only a doubt of its own, which that option ends."""
    if not reading.fault or options.format:
        return reading
    chosen = read_at(path, [reading.format], replace(options, format=reading.format.name))
    return chosen[0] if chosen else reading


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
    if reading.task != ClassMaps.task and (mask := next(filter(_OF_MASKS.search, images), None)):
        notes.append(f"{path}: if images such as {mask} are masks to train on, pass --task {ClassMaps.task}.")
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
        if classes := next((part.classes for part in each.splits.values()), None):
            outcome += f" of {first_few(classes, 3)}"
        lines.append(f"\n  --format {each.format.name}{by_task}: {each.seen} ({outcome})")
    return DataError(f"{path} can be read in {len(readings)} ways. Choose one (`format=` in Python):{''.join(lines)}")
