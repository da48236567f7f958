"""One table's rows: their cells, their images and their splits."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.cells import Cells, read_cells
from visgraft.data.formats.delimited.groups import group_candidates, named_group_column
from visgraft.data.formats.delimited.layout import MissingColumnError, find_layout
from visgraft.data.formats.delimited.paths import find_paths
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.flags import flag_share
from visgraft.data.formats.label_table.headers import holds_boxes
from visgraft.data.formats.label_table.kinds import are_whole
from visgraft.data.formats.label_table.numbers import number_counts
from visgraft.data.formats.label_table.path_lists import (
    is_path_list,
    read_path_list,
    starts_with_paths,
    with_one_number,
)
from visgraft.data.formats.label_table.split_column import find_splits, may_hold_splits
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags

_HEAD_ROWS = 100


@dataclass(frozen=True)
class Rows:
    """`keys` lead from `root`. The columns that are `taken` hold them, the `splits`, which may be empty, or groups.

    The numbers of a list are the indices of its classes. Those of any other table are names.
    """

    cells: Cells
    root: Path
    keys: list[str]
    splits: list[str]
    taken: list[int]
    is_list: bool


def read_head(table: Path, options: DataOptions) -> Cells:
    """Every column of the first rows."""
    if is_path_list(table):
        return read_path_list(table, _HEAD_ROWS)
    try:
        layout = find_layout(table, options)
    except MissingColumnError:
        if starts_with_paths(table):
            read_path_list(table, _HEAD_ROWS)  # Its message says more.
        raise
    return read_cells(table, layout, every_column=True, limit=_HEAD_ROWS)


def read_table(table: Path, opened: Path, options: DataOptions) -> Rows:
    """The rows, with keys that start at the folder that was `opened`, if it is not the table itself."""
    head = read_head(table, options)
    is_spaced = head.layout.separator == " "
    cells = with_one_number(read_path_list(table), options) if is_spaced else _read_columns(head, options)
    split_columns, splits = find_splits(cells, options)
    path_column, root, keys = find_paths(cells, splits, options.version)
    if holds_boxes(head) and options.version > 1 and not options.format:
        _refuse_boxes(table, options, has_repeats=len(set(keys)) < len(keys))
    if root == table.parent and root.parent == opened != root:
        root, keys = opened, [posixpath.normpath(posixpath.join(root.name, key)) for key in keys]
    layout = cells.layout
    has_tabs = layout.separator == "\t" and not layout.has_header and (layout.path, layout.label) == ([0], [1])
    # Given by itself, a list with tabs is a table, as stored runs know it.
    is_list = is_spaced or (has_tabs and (opened != table or not all(map(str.isdigit, options.names))))
    taken = [path_column, *split_columns, *named_group_column(cells, options)]
    return Rows(cells, root, keys, splits, taken, is_list and options.version > 1)


def _refuse_boxes(table: Path, options: DataOptions, *, has_repeats: bool) -> None:
    """The task may ask for the classes in each image as tags, or for the class or the corners of its only box."""
    if options.task is None or (has_repeats and options.task != Tags.task):
        only = "" if has_repeats else ", or --task classify for the class of each image's only box"
        raise DataError(f"{table} holds boxes. Pass --task detect, --task multilabel for their classes as tags{only}.")


def _read_columns(head: Cells, options: DataOptions) -> Cells:
    """Only those that may matter, since a table may have hundreds."""
    layout = head.layout
    by_content = not layout.label or layout.starts_as_predictions or options.task not in (None, ClassLabels.task)
    # A class of a one-hot table may be called "target".
    by_content |= all(flag_share(head.columns[column]) == 1 for column in layout.label)
    # A column of values may be one of several.
    by_content |= any(
        not are_whole(numbers) for column in layout.label if (numbers := number_counts(head.columns[column]))
    )
    also = [column for column in head.columns if may_hold_splits(head, column)]
    also += group_candidates(layout.header, options)
    return read_cells(head.table, layout, every_column=by_content, also=also)
