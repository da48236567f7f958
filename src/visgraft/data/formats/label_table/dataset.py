"""Label tables: a CSV file with a row for each image."""

from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np

from visgraft.core.errors import DataError, first_few, suggest
from visgraft.data.dataset import Paired
from visgraft.data.formats.delimited.cells import Cells, read_cells
from visgraft.data.formats.delimited.layout import find_layout
from visgraft.data.formats.delimited.paths import find_paths
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.label_table.choice import TASKS, choose_targets
from visgraft.data.formats.label_table.numbers import number_counts
from visgraft.data.formats.split_files import files_in
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.listing import list_images
from visgraft.data.splits import split_name
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

# Above this share of images with rows of several classes, they are more than slips.
_MOST_CONFLICTS = 0.1


def is_label_table(path: Path, options: DataOptions = NO_OPTIONS) -> bool:
    """Whether `path` is a table, or a folder with one whose images are not sorted into classes."""
    if not path.is_dir():
        return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
    if not (tables := _tables_in(path, options)):
        return False
    if options.task not in (None, ClassLabels.task):
        return True
    folders = _class_folders(path)
    return len(tables) == 1 and len(folders) < 2 and not folders.intersection(options.names)


def open_table_splits(path: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open each split of a label table. Samples are sorted by path, so the order of the rows does not matter."""
    table, *more = _tables_in(path, options) if path.is_dir() else [path]
    if more:
        raise DataError(f"{path} holds {first_few(each.name for each in (table, *more))}. Name the table to open.")
    if options.task is not None and options.task not in TASKS:
        raise DataError(
            f"{table} is a label table, so its task is one of {', '.join(TASKS)}, and cannot be {options.task}."
            f"{suggest(options.task, TASKS)} Give data for that task, or leave --task out."
        )
    layout = find_layout(table, options)
    by_content = not layout.label or layout.starts_as_predictions or options.task not in (None, ClassLabels.task)
    cells = read_cells(table, layout, every_column=by_content)
    path_column, root, keys = find_paths(cells)
    split_column = _split_column(cells, required=options.split_column is not None)
    choice = choose_targets(cells, ImageFiles(table, root, keys), options, [path_column, split_column])
    rows_by_split = _rows_by_split(cells, split_column)

    # A competition's test rows come without labels.
    test_rows = rows_by_split.get("test", [])
    is_blank = not any(cells.columns[column][row] for column in choice.columns for row in test_rows)
    unlabelled = test_rows if is_blank else []
    labelled = np.delete(np.arange(len(keys)), unlabelled)
    truth = choice.read(cells.part(labelled.tolist(), choice.columns), options) if len(labelled) else None

    splits: Splits = {}
    for split, rows in rows_by_split.items():
        rows.sort(key=keys.__getitem__)
        part = None if truth is None or rows is unlabelled else truth.select(labelled.searchsorted(rows))
        if part is not None and len({keys[row] for row in rows}) < len(rows):
            rows, part = _settle_repeats(cells, keys, rows, part, options)
        images = ImageFiles(table, root, [keys[row] for row in rows], [cells.lines[row] for row in rows])
        splits[split] = Paired(images, part, classes=() if truth is None else truth.names, notes=choice.notes)
    return splits


def _tables_in(folder: Path, options: DataOptions) -> list[Path]:
    """The files in a folder that start as label tables do."""
    tables = []
    for file in files_in(folder, *TABLE_SUFFIXES[:3]):
        with suppress(DataError):
            find_layout(file, options)
            tables.append(file)
    # A lone file that is no table is worth its error message, if nothing else can give the task.
    return tables or (files_in(folder, ".csv")[:1] if options.task == "regress" else [])


def _class_folders(folder: Path) -> set[str]:
    """The folders with images at the level of classes, which is below that of splits."""
    paths = {tuple(key.split("/")[:-1][:2]) for key in list_images(folder)[0]} - {()}
    splits = {path[0] for path in paths if split_name(path[0])}
    # A lone "train" beside "bus" is a class.
    if len(splits) == 1 and any(path[0] not in splits for path in paths):
        splits = set()
    return {name for path in paths for name in (path[1:] if path[0] in splits else path[:1])}


def _settle_repeats(
    cells: Cells, keys: list[str], rows: list[int], truth: Targets, options: DataOptions
) -> tuple[list[int], Targets]:
    """Order the rows that name one image. Where they give it different tags, it becomes one sample with them all."""
    texts = [truth.text(position) or "" for position in range(len(rows))]
    order = sorted(range(len(rows)), key=lambda position: (keys[rows[position]], texts[position]))
    groups = [list(group) for _, group in groupby(order, key=lambda position: keys[rows[position]])]
    mixed = [group for group in groups if texts[group[0]] != texts[group[-1]]]
    if isinstance(truth, Tags) and mixed:
        tags = [[tag for position in group for tag in truth.of(position)] for group in groups]
        merged = Tags(list(map(len, tags)), [tag for each in tags for tag in each], truth.names)
        return [rows[group[0]] for group in groups], merged
    if isinstance(truth, ClassLabels) and options.task is None and len(mixed) > max(_MOST_CONFLICTS * len(groups), 1):
        first, last = (rows[mixed[0][end]] for end in (0, -1))
        raise DataError(
            f"{cells.table} gives several labels to {len(mixed)} images, such as {keys[first]} on lines "
            f"{cells.lines[first]} and {cells.lines[last]}. Pass --task multilabel if they are tags, or "
            "--task classify to take each line as a sample."
        )
    return [rows[position] for position in order], truth.select(np.array(order))


def _split_column(cells: Cells, *, required: bool) -> int | None:
    # A column called "set" or "stage" may well hold something else.
    candidates = [
        column
        for column in cells.layout.split
        if required
        or any(map(split_name, set(cells.columns[column])))
        or (cells.name(column).lower() == "split" and any(cells.columns[column]) and not _is_a_tag(cells, column))
    ]
    if any(cells.columns[column] != cells.columns[candidates[0]] for column in candidates):
        raise cells.ambiguous("split", candidates)
    return candidates[0] if candidates else None


def _is_a_tag(cells: Cells, column: int) -> bool:
    return cells.layout.starts_as_predictions and not all(
        map(float.is_integer, number_counts(cells.columns[column]) or ())
    )


def _rows_by_split(cells: Cells, column: int | None) -> dict[str | None, list[int]]:
    if column is None:
        return {None: list(range(len(cells.lines)))}
    rows: dict[str | None, list[int]] = defaultdict(list)
    for row, cell in enumerate(cells.columns[column]):
        if (split := split_name(cell)) is None:
            raise DataError(f"{cells.place(row)} has the split {cell!r}. Write train, val or test.")
        rows[split].append(row)
    return rows
