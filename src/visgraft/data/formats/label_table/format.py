"""Label tables as a data format, and how they stand to class folders that hold the same images."""

import re
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.dataset import Dataset
from visgraft.data.formats.delimited.names import is_plain_folder, named_splits
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.label_table.dataset import open_tables
from visgraft.data.formats.label_table.in_folder import (
    TABLE_SUFFIXES,
    find_tables,
    holds_predictions,
    may_hold_targets,
    split_of,
    table_of_each_split,
)
from visgraft.data.formats.label_table.numbers import LABELLED_ONLY
from visgraft.data.formats.label_table.rows import read_head
from visgraft.data.formats.label_table.split_column import folder_split
from visgraft.data.images.listing import list_images
from visgraft.data.splits import split_name
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.values import Values

NAME = "table"


def claims_table(path: Path, options: DataOptions = NO_OPTIONS) -> str | None:
    """A table, or a folder with tables, unless its class folders say all that those do."""
    if not path.is_dir():
        return "a label table" if path.suffix.lower() in TABLE_SUFFIXES and path.is_file() else None
    if not (tables := find_tables(path, options)):
        return None
    if _is_chosen(options) or not _folders_suffice(path, tables, options):
        return f"labels in {first_few(table.relative_to(path) for table in tables)}"
    return None


def open_table_splits(path: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open each split of a table, or of the tables in a folder."""
    if options.format not in (None, NAME, LABELLED_ONLY):
        raise DataError(f"there is no data format {options.format!r}. Use {NAME} or {LABELLED_ONLY}.")
    if not path.is_dir():
        return open_tables({None: path}, path, options, [])
    try:
        tables, notes = table_of_each_split(path, options)
        splits = open_tables(tables, path, options, notes)
    except DataError as fault:
        if _is_chosen(options) or len({_class_folder(parent) for parent in _image_folders(path)} - {""}) < 2:
            raise
        raise DataError(f"{fault} If the folders are the classes, pass --format folder.") from fault
    first = next(iter(tables.values()))
    if not _is_chosen(options) and _contradicts_folders(path, splits, is_for_training=split_of(first, path) == "train"):
        raise DataError(
            f"{path} can be read in 2 ways, since {first.name} and the folders give the images different labels. "
            "Choose one (`format=` in Python): --format table, or --format folder."
        )
    return splits


def _is_chosen(options: DataOptions) -> bool:
    """Whether the options leave class folders out of the question."""
    by_task = options.task not in (None, ClassLabels.task)
    by_groups = "group_column" in options.columns and not options.names
    return by_task or by_groups or bool(options.format or options.label_column) or NAME in options.prefer[:1]


def _folders_suffice(path: Path, tables: list[Path], options: DataOptions) -> bool:
    """Whether the tables only repeat the class folders, or tell something else about the images."""
    parents = _image_folders(path)
    folders = {_class_folder(parent) for parent in parents}
    if all(split_of(table, path) in ("val", "test") for table in tables) and any(
        "train" in named_splits(parent) for parent in parents
    ):
        return True
    # The parts of a large download differ only in their numbers.
    are_parts = len(folders) > 1 and len({re.sub(r"\d+", "0", folder) for folder in folders}) == 1
    are_parts &= not any(re.search("(?i)^(class|label|[a-z])?[\\W_]*\\d+$", folder) for folder in folders)
    if not are_parts and not any(may_hold_targets(table, options) for table in tables):
        return True
    if folders <= {""} or (len(parents) < 2 and not folders.intersection(options.names)):
        return False
    is_meant = are_parts or any(_is_meant_for_labels(table, path, options) for table in tables)
    try:
        splits = open_tables(table_of_each_split(path, options)[0], path, options, [])
    except DataError:
        return not is_meant
    if _adds_boxes_to_folders(next(iter(splits.values()))):
        return True
    pairs = _folders_and_labels(splits)
    used = {folder for folder, _ in pairs}
    if used <= {""}:
        return False
    if not is_meant and len(used) > 1 and any(isinstance(part.truth, Values) for part in splits.values()):
        return True
    if _agree(pairs) and "" not in used:
        renames = any(label != folder and not str(label).isdigit() for folder, label in pairs)
        is_for_training = any(split_of(table, path) == "train" for table in tables)
        return _lie_as_class_folders(splits) and not (renames and is_for_training)
    return all(holds_predictions(table, options) for table in tables)


def _adds_boxes_to_folders(part: Dataset) -> bool:
    """Whether each label is the name of the image's folder with numbers behind it, as in Kaggle's ImageNet."""
    if (truth := part.truth) is None:
        return False
    rests = ((truth.text(row) or "").removeprefix(part.key(row).split("/")[-2:][0]) for row in range(len(part)))
    return all(re.match(r"( [\d.]+){4}", rest) for rest in rests)


def _contradicts_folders(path: Path, splits: Splits, *, is_for_training: bool) -> bool:
    pairs = {(folder, label) for folder, label in _folders_and_labels(splits) if folder}
    folders, labels = {folder for folder, _ in pairs}, {label for _, label in pairs}
    if not pairs or (len(folders) > 1 and _agree(pairs)):
        return False
    # A competition sorts its images by patient or by the first letters of their names.
    if is_for_training and len(folders) != len(labels):
        return False
    return len(folders) > 1 or len(_image_folders(path)) > 1


def _is_meant_for_labels(table: Path, folder: Path, options: DataOptions) -> bool:
    if holds_predictions(table, options):
        return False
    try:
        layout = read_head(table, options).layout
    except DataError:
        return split_of(table, folder) == "train"
    return split_of(table, folder) == "train" or (layout.is_path_named and bool(layout.label))


def _folders_and_labels(splits: Splits) -> set[tuple[str, str | None]]:
    pairs = {
        (part.key(index).rpartition("/")[0], part.truth.text(index))
        for part in splits.values()
        if part.truth is not None
        for index in range(len(part))
    }
    folders = {parent: _class_folder(parent) for parent in {parent for parent, _ in pairs}}
    # A class may be called "train" or "photo".
    return {(folders[parent] or _named_as(parent, label), label) for parent, label in pairs}


def _named_as(parent: str, label: str | None) -> str:
    return name if (name := parent.rpartition("/")[2]) == label else ""


def _agree(pairs: set[tuple[str, str | None]]) -> bool:
    pairs = {pair for pair in pairs if pair[0]}
    return len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})


def _lie_as_class_folders(splits: Splits) -> bool:
    """Whether the class folders are at the top, or in the folder of the split that the table gives."""
    for split, part in splits.items():
        for parent in {part.key(index).rpartition("/")[0] for index in range(len(part))} if part.truth else ():
            top, _, below = parent.partition("/")
            if below and split_name(top):
                if split not in (None, folder_split(f"{top}/")):
                    return False
            elif split is not None or (below and is_plain_folder(top)):
                return False
    return True


def _image_folders(path: Path) -> set[str]:
    return {key.rpartition("/")[0] for key in list_images(path)[0]}


def _class_folder(parent: str) -> str:
    """The first folder in a path whose name could be that of a class."""
    return next((name for name in parent.split("/") if not is_plain_folder(name)), "")
