"""Finding the tables of boxes at a path."""

from contextlib import suppress
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.box_table.rows import HEAD_ROWS, box_rows
from visgraft.data.formats.delimited.names import named_splits, words
from visgraft.data.formats.format import NO_OPTIONS, DataOptions
from visgraft.data.formats.label_table.in_folder import TABLE_SUFFIXES, split_of
from visgraft.data.formats.label_table.submission import is_submission
from visgraft.data.formats.split_files import files_in
from visgraft.data.images.listing import visible_entries
from visgraft.data.splits import SPLITS
from visgraft.data.targets.boxes import Boxes

BOX_SUFFIXES = (*TABLE_SUFFIXES, ".names")

_FOLDER_WORDS = {"annotation", "annotations", "labels", "meta", "metadata", "data", "csv", "export"}
_MOST_TRIED = 30
_PREDICTIONS = ["path", "label", "confidence"]


def claims_box_table(path: Path, options: DataOptions = NO_OPTIONS) -> str | None:
    """A table of boxes, or a folder with one for its training images."""
    if not path.is_dir():
        return "a table of boxes" if path.suffix.lower() in TABLE_SUFFIXES and _holds_boxes(path, options) else None
    if options.task not in (None, Boxes.task) or not (tables := _tables_in(path, options)):
        return None
    # Tiny ImageNet has boxes beside the classes of its validation images.
    has_train = any("train" in named_splits(entry.name) for entry in visible_entries(path) if entry.is_dir())
    if has_train and all(split_of(table, path) in ("val", "test") for table in tables):
        return None
    return f"boxes in {first_few(table.relative_to(path) for table in tables)}"


def table_of_each_split(path: Path, options: DataOptions) -> tuple[dict[str | None, Path], list[str]]:
    """The tables to open, the training split's first, and notes about the others."""
    if not path.is_dir():
        return {None: path}, []
    found = _tables_in(path, options)
    by_split = {split: [file for file in found if split_of(file, path) == split] for split in (*SPLITS, None)}
    # Beside the tables of the splits, one without a split's name has all their rows again.
    by_split["train"] = by_split["train"] or by_split[None]
    tables: dict[str | None, Path] = {}
    for split in SPLITS:
        if len(files := by_split[split]) > 1:
            listed = first_few(file.relative_to(path) for file in files)
            raise DataError(f"{path} holds {listed}. Name the table to open.")
        tables |= dict.fromkeys([split], files[0]) if files else {}
    notes = [f"{file}: left out. To use it, name the file." for file in found if file not in tables.values()]
    return ({None: tables["train"]} if list(tables) == ["train"] else tables), notes


def _tables_in(folder: Path, options: DataOptions) -> list[Path]:
    inner = sorted(entry.name for entry in visible_entries(folder) if entry.is_dir())
    inner = [name for name in inner if named_splits(name) or _FOLDER_WORDS.intersection(words(name))]
    tables = []
    for home in (folder, *(folder / name for name in inner[:_MOST_TRIED])):
        files = files_in(home, *TABLE_SUFFIXES)
        # Many text files are one for each image.
        files = [file for file in files if len(files) <= _MOST_TRIED or file.suffix.lower() != ".txt"]
        tables += [file for file in files[:_MOST_TRIED] if _holds_boxes(file, options, is_named=False)]
    return tables


def _holds_boxes(file: Path, options: DataOptions, *, is_named: bool = True) -> bool:
    """Predictions count only if the user names them."""
    with suppress(DataError):
        if (head := box_rows(file, options, HEAD_ROWS)) is not None:
            return is_named or not (head.layout.header[:3] == _PREDICTIONS or is_submission(file))
    return False
