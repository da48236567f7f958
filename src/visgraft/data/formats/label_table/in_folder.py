"""Finding the label tables of a folder: one for all images, or one for each split."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.core.outputs import has_receipt
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import EmptyTableError, MissingColumnError, find_layout, plain_name
from visgraft.data.formats.delimited.names import is_plain_folder, named_splits, table_split, words
from visgraft.data.formats.delimited.paths import ImagesNotFoundError, find_paths
from visgraft.data.formats.delimited.records import RECORD_SUFFIXES, HoldsBytesError, holds_records
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.choice import TASKS, choose_targets, predicted_tags
from visgraft.data.formats.label_table.flags import flag_share
from visgraft.data.formats.label_table.headers import holds_boxes
from visgraft.data.formats.label_table.numbers import MISSING
from visgraft.data.formats.label_table.path_lists import is_path_list
from visgraft.data.formats.label_table.rows import read_head
from visgraft.data.formats.label_table.split_column import find_splits
from visgraft.data.formats.label_table.submission import is_submission
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.listing import IMAGE_SUFFIXES, visible_entries
from visgraft.data.splits import SPLITS, split_name

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", *RECORD_SUFFIXES)

# More folders than this are classes, and more files are one for each image.
_MOST_TRIED = 30


def find_tables(folder: Path, options: DataOptions) -> list[Path]:
    """The files in a folder and in those directly under it that are label tables. Only their first rows are read."""
    return [file for file in _candidates(folder) if not is_submission(file) and is_label_table(file, options)]


def table_of_each_split(folder: Path, options: DataOptions) -> tuple[dict[str | None, Path], list[str]]:
    """The tables to open, the training split's first, and notes about the others. A lone one is under None."""
    found = find_tables(folder, options)
    if not found:
        raise DataError(f"{folder} holds no label table. Name the table to open.")
    by_split = {split: [file for file in found if split_of(file, folder) == split] for split in (*SPLITS, None)}
    candidates, notes = _candidates(folder), []
    # A table that cannot be read must not pass for a split that is not there.
    for split in SPLITS[:2]:
        named = [file for file in candidates if split_of(file, folder) == split]
        by_split[split] = by_split[split] or [file for file in named if _lacks_its_images(file, options)]
    train = by_split["train"] or by_split[None]
    named = [file for file in candidates if split_of(file, folder) == "train"]
    if not (train := train or [file for file in named if any(_are_twins(file, other) for other in found)]):
        return {None: _only(found, folder, options)}, []
    tables: dict[str | None, Path] = {"train": _only(train, folder, options)}
    for split in SPLITS[1:]:
        twins = [file for file in candidates if split_of(file, folder) == split and _are_twins(file, tables["train"])]
        files = twins or by_split[split]
        if split == "test":
            unlabelled = [file for file in files if not _has_targets(file, tables["train"], options)]
            notes += [f"{file}: left out, since it has no labels." for file in unlabelled]
            files = [file for file in files if file not in unlabelled]
            found = [file for file in found if file not in unlabelled]
        if files:
            tables[split] = _only(files, folder, options)
    notes += [f"{file}: left out, since it is a form for predictions." for file in filter(is_submission, candidates)]
    notes += [f"{file}: left out. To use it, name the file." for file in found if file not in tables.values()]
    return (tables if len(tables) > 1 else {None: tables["train"]}), notes


def holds_predictions(file: Path, options: DataOptions) -> bool:
    """Whether `predict` wrote a table. One of values looks like any labels, so only its receipt can tell."""
    if has_receipt(file, "predict"):
        return True
    with suppress(DataError):
        head = read_head(file, replace(options, label_column=None))
        has_tags = bool(predicted_tags(head, list(head.columns)))
        return has_tags or head.layout.header[:3] == ["path", "label", "confidence"]
    return False


def _candidates(folder: Path) -> list[Path]:
    inner = sorted(entry.name for entry in visible_entries(folder) if entry.is_dir())
    inner = [name for name in inner if len(inner) <= _MOST_TRIED or named_splits(name)]
    files = _text_files(folder, among_images=True)
    for name in inner:
        files += _text_files(folder / name, among_images=bool(named_splits(name)) or is_plain_folder(name))
    return files


def _text_files(folder: Path, *, among_images: bool) -> list[Path]:
    """Without `among_images`, a folder of images has none: it may be a class, with notes of its own."""
    names, indexed = [], set()
    for entry in visible_entries(folder, (*TABLE_SUFFIXES, ".lineidx") if among_images else ()):
        name = entry.name.lower()
        if name.endswith(TABLE_SUFFIXES) and entry.is_file():
            names.append(entry.name)
        elif name.endswith(".lineidx"):
            indexed.add(name.removesuffix(".lineidx") + ".tsv")
        elif not among_images and name.endswith(IMAGE_SUFFIXES):
            return []
    if len(names) > _MOST_TRIED:
        names = [name for name in names if name.lower().endswith(".csv") or split_name(name[:-4])]
    return [folder / name for name in sorted(names)[:_MOST_TRIED] if name.lower() not in indexed]


def is_label_table(file: Path, options: DataOptions) -> bool:
    try:
        layout = None if is_path_list(file) else find_layout(file, options)
    except MissingColumnError:
        return bool(options.label_column or options.path_column) and is_label_table(file, DataOptions())
    except (HoldsBytesError, EmptyTableError):
        return _is_training_csv(file)
    except DataError:
        return _is_training_csv(file) or (holds_records(file) and file.stem.lower() == "metadata")
    try:
        if holds_boxes(head := read_head(file, options)) and options.task not in TASKS and not options.format:
            return False
        if _lists_masks(head):
            return False
        find_paths(head)
    except ImagesNotFoundError:
        return _is_training_csv(file)
    except DataError:  # Opening it reports the fault.
        return layout is None or layout.is_path_named or _is_training_csv(file)
    return True


def _lacks_its_images(file: Path, options: DataOptions) -> bool:
    try:
        head = read_head(file, options)
        find_paths(head)
    except DataError as fault:
        return isinstance(fault, ImagesNotFoundError) and head.layout.is_path_named
    return False


def _lists_masks(head: Cells) -> bool:
    return any(all(text.lower().endswith(IMAGE_SUFFIXES) for text in head.columns[each]) for each in head.layout.label)


def _names_classes(file: Path, options: DataOptions) -> bool:
    """Whether a table gives each number a name of its own. Where images are numbered, it seems to label some."""
    with suppress(DataError):
        head = read_head(file, options)
        numbers, layout = head.columns[head.layout.path[0]], head.layout
        is_counted = numbers in ([str(row + first) for row in range(len(numbers))] for first in (0, 1))
        are_distinct = any(len(set(head.columns[column])) == len(numbers) for column in layout.label)
        return is_counted and are_distinct and not layout.is_path_named
    return False


def _is_training_csv(file: Path) -> bool:
    """Such a file is worth its error message."""
    return file.suffix.lower() == ".csv" and split_name(file.stem) == "train"


def split_of(file: Path, folder: Path) -> str | None:
    """The name of the `folder` that was opened says nothing about one of its tables."""
    return table_split(Path(file.name) if file.parent == folder else file)


def _are_twins(file: Path, other: Path) -> bool:
    """Whether two paths differ only in the split that they name."""

    def rest(path: Path) -> list[str]:
        return [word for word in words(f"{path.parent.name}/{path.name}") if not split_name(word)]

    return rest(file) == rest(other)


def _only(files: list[Path], folder: Path, options: DataOptions) -> Path:
    """The one table of a split. train.csv goes before train_metadata.csv, and labels before other facts."""
    if len(files) > 1:
        files = [file for file in files if split_name(file.stem)] or files
        files = [file for file in files if "trainval" in words(file.stem)] or files
        for is_other in (_names_classes, holds_predictions):
            files = [file for file in files if not is_other(file, options)] or files
        if len(labelled := [file for file in files if may_hold_targets(file, options)]) == 1:
            return labelled[0]
    if len(files) > 1:
        raise DataError(
            f"{folder} holds {first_few(file.relative_to(folder) for file in files)}. Name the table to open."
        )
    return files[0]


def may_hold_targets(file: Path, options: DataOptions) -> bool:
    """Whether a table's first rows show targets, even if their kind is unclear or a cell is bad."""
    try:
        _target_names(file, options)
    except DataError as fault:
        return not isinstance(fault, MissingColumnError) or _is_training_csv(file)
    return True


def _target_names(file: Path, options: DataOptions) -> set[str]:
    head = read_head(file, options)
    column, root, keys = find_paths(head)
    choice = choose_targets(head, ImageFiles(file, root, keys), options, [column, *find_splits(head, options)[0]])
    return {plain_name(head.name(column)) for column in choice.columns}


def _has_targets(test: Path, train: Path, options: DataOptions) -> bool:
    """A competition's test table has the training table's columns, all but the targets."""
    try:
        head = read_head(test, replace(options, label_column=None))
    except (MissingColumnError, EmptyTableError):
        return False
    wanted: set[str] = set()
    with suppress(DataError):  # Opening the training table reports it.
        wanted = _target_names(train, options)
    columns = [column for column in head.columns if plain_name(head.name(column)) in wanted]
    if len(columns) < len(wanted) and not all(flag_share(head.columns[column]) for column in columns):
        return False
    return any(text.casefold() not in MISSING for each in columns or head.layout.label for text in head.columns[each])
