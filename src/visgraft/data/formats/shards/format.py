"""Parquet and WebDataset as data formats."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.core.files import PathLike
from visgraft.data.archives.path import ArchivePath, is_file, through_archive
from visgraft.data.dataset import Paired
from visgraft.data.formats.box_table.geometry import CONVENTIONS
from visgraft.data.formats.delimited.records import holds_records
from visgraft.data.formats.format import NO_OPTIONS, DataFormat, DataOptions, Splits
from visgraft.data.formats.label_table.in_folder import is_label_table
from visgraft.data.formats.shards.cells import read_targets
from visgraft.data.formats.shards.columns import box_columns, target_columns
from visgraft.data.formats.shards.find import by_split, find_shards
from visgraft.data.formats.shards.masks import read_shard_masks
from visgraft.data.formats.shards.objects import read_boxes
from visgraft.data.formats.shards.parquet import ParquetShard, holds_images
from visgraft.data.formats.shards.shard import Shard, ShardImages, distinct_names
from visgraft.data.formats.shards.splits import group_columns, groups_in_columns, splits_in_columns
from visgraft.data.formats.shards.webdataset import TarShard, holds_samples
from visgraft.data.formats.split_files import read_lines
from visgraft.data.group_column import GroupColumn
from visgraft.data.images.images import Images
from visgraft.data.images.listing import IMAGE_SUFFIXES
from visgraft.data.splits import SPLITS
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.legend import READINGS
from visgraft.data.targets.targets import Targets

_NAME_FILES = ("classnames.txt", "classes.txt", "class_names.txt")


@dataclass(frozen=True)
class _Kind:
    """`is_one` tells a shard from another file with its ending."""

    name: str
    title: str
    suffix: str
    shard: Callable[[Path, DataOptions], Shard]
    is_one: Callable[[Path, DataOptions], bool]

    def claims(self, path: Path, options: DataOptions) -> str | None:
        found = find_shards(path, self.suffix)
        if not found.shards:
            return None
        is_asked_for = (options.format or "").partition(":")[0] == self.name
        if not is_asked_for and not path.is_dir() and holds_records(path) and is_label_table(path, options):
            return None
        # A tar may be a packed folder, and a file in a folder may be anything.
        if path.is_dir() and not is_asked_for:
            tried = dict.fromkeys((found.shards[0], found.shards[len(found.shards) // 2], found.shards[-1]))
            try:
                if not any(self.is_one(shard, options) for shard in tried):
                    return None
            except DataError:  # The fault is worth telling, unless the images lie beside that file.
                if found.has_images:
                    return None
        return f"{len(found.shards)} {self.title} shard{'s' * (len(found.shards) > 1)}"

    def open(self, path: Path, options: DataOptions) -> Splits:
        found, notes = find_shards(path, self.suffix), list[str]()
        variant = options.variant(self.name, *CONVENTIONS, *READINGS)
        order, reading = ("", variant) if variant in READINGS else (variant, "")
        files = by_split(found, path, notes)
        shards = [(split, self.shard(file, options)) for split in (*SPLITS, None) for file in files.get(split, ())]
        if not (shards := [(split, shard) for split, shard in shards if len(shard)]):
            raise DataError(f"{path} holds no images. Give shards that have an image in each sample.")
        notes += [note for _, shard in shards for note in shard.notes][:3]
        images, first = ShardImages(path, found.root, [shard for _, shard in shards]), shards[0][1]
        splits = np.repeat([split or "" for split, _ in shards], [len(shard) for _, shard in shards])
        taken, by_column = splits_in_columns(images, options) if len(files) == 1 or options.split_column else ([], [])
        splits = np.array(by_column) if by_column else splits
        candidates, is_named = group_columns(first, options), "group_column" in options.columns
        columns = target_columns(first, options, [*taken, *candidates * is_named], notes)
        groups = groups_in_columns(images, [each for each in candidates if each not in columns], is_named=is_named)
        truth: Targets | None = None
        labelled = np.zeros(0, np.intp)
        if columns and columns[0] in first.other_images:
            truth, labelled = read_shard_masks(images, columns[0], found.root, options, notes, reading)
        elif columns:
            has_boxes = columns[0] in box_columns(first)
            truth, labelled = (
                read_boxes(images, columns[0], self.name, order)
                if has_boxes
                else read_targets(images, columns, options)
            )
        if isinstance(truth, ClassLabels) and not first.columns[columns[0]]:
            truth = _with_listed_names(truth, found.root)
        return _datasets(images, splits, truth, labelled, groups, notes)


_PARQUET = _Kind("parquet", "Parquet", ".parquet", ParquetShard, holds_images)
_WEBDATASET = _Kind("webdataset", "WebDataset", ".tar", TarShard, holds_samples)

PARQUET = DataFormat(
    _PARQUET.name, "Parquet files", _PARQUET.claims, _PARQUET.open, (".parquet", "id2label.json"), has_columns=True
)
WEBDATASET = DataFormat(
    _WEBDATASET.name,
    "WebDataset shards",
    _WEBDATASET.claims,
    _WEBDATASET.open,
    (".tar", ".txt", ".json"),
    has_columns=True,
)


def images_at(given: PathLike) -> tuple[list[Images], bool]:
    """The images in the shards that a path gives, under whole paths, and whether there are files to list as well."""
    path, images, has_files = Path(given), list[Images](), False
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return [], True
    path = through_archive(path)
    for kind in (_PARQUET,) if isinstance(path, ArchivePath) else (_PARQUET, _WEBDATASET):
        found = find_shards(path, kind.suffix)
        if found.shards and (not found.has_images or kind.claims(path, NO_OPTIONS)):
            images.append(ShardImages(path, None, [kind.shard(file, NO_OPTIONS) for file in found.shards]))
            has_files |= found.has_images
    return images, has_files or not images


def _with_listed_names(truth: ClassLabels, folder: Path) -> ClassLabels:
    """Class numbers become the lines of a list of names beside the shards."""
    file = next((folder / name for name in _NAME_FILES if is_file(folder / name)), None)
    if file is None or not all(name.isascii() and name.isdigit() for name in truth.names):
        return truth
    names, numbers = distinct_names([line for _, line in read_lines(file)]), np.array(list(map(int, truth.names)))
    if numbers.max() >= len(names):
        raise DataError(
            f"{file} names {len(names)} classes from 0, but a sample has class {numbers.max()}. Correct it."
        )
    return ClassLabels(numbers[truth.labels], names)


def _datasets(
    images: ShardImages,
    splits: NDArray[np.str_],
    truth: Targets | None,
    labelled: NDArray[np.intp],
    groups: GroupColumn | None,
    notes: list[str],
) -> Splits:
    """`truth` has the targets of the images at `labelled`, and `splits` has "" for an image of no split."""
    datasets: Splits = {}
    for split in np.unique(splits).tolist():
        rows, positions = np.flatnonzero(splits == split), np.flatnonzero(splits[labelled] == split)
        part, own_notes = truth.select(positions) if truth is not None and len(positions) else None, list(notes)
        if part is not None and split == "test" and not part.counts():  # Its lists are all empty.
            part = None
        if part is not None and len(positions) < len(rows):
            example = images.location(int(np.setdiff1d(rows, labelled)[0]))
            own_notes.append(f"left out {len(rows) - len(positions)} samples without a label, such as {example}.")
        own = images.select(rows := rows if part is None else labelled[positions])
        datasets[split or None] = Paired(own, part, classes=() if truth is None else truth.names, notes=own_notes)
        datasets[split or None].groups = groups and groups.select(rows)
    return datasets
