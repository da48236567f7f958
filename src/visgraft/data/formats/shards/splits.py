"""The splits and groups that columns of shards give, which are told as those of a label table are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.groups import group_candidates
from visgraft.data.formats.delimited.layout import Layout, usual_columns
from visgraft.data.formats.delimited.split_words import split_option
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.flags import flag_share
from visgraft.data.formats.label_table.split_column import find_splits, may_hold_splits
from visgraft.data.formats.shards.cells import class_name
from visgraft.data.formats.shards.columns import ROWS_TRIED, is_label_name, named_columns
from visgraft.data.formats.shards.shard import Shard, ShardImages
from visgraft.data.group_column import GroupColumn


@dataclass(frozen=True)
class _ShardCells(Cells):
    images: ShardImages

    def place(self, row: int) -> str:
        return self.images.location(row)


def splits_in_columns(images: ShardImages, options: DataOptions) -> tuple[list[str], list[str]]:
    """The columns that give the splits, and each sample's split. Both are empty if there is no such column."""
    first = images.shards[0]
    names = [*first.columns, ""]  # The last stands for the images.
    header = [name.rpartition(".")[2] for name in names]
    chosen = split_option(options.split_column)[0]
    split = [names.index(named_columns(first, [chosen])[0])] if chosen else usual_columns(header, "split")
    labels = [name for name in first.columns if is_label_name(name) or name == "txt"]
    if options.label_column:
        labels = named_columns(first, options.label_column)
    label = [names.index(name) for name in labels if name in names]
    layout = Layout(",", 0, header, [len(names) - 1], label, [each for each in split if chosen or each not in label])
    tried = {column: _texts(first.cells(name, ROWS_TRIED)) for column, name in enumerate(first.columns)}
    head = _ShardCells(first.path, layout, [], tried, images)
    wanted = [each for each in tried if each in layout.split or (each not in label and may_hold_splits(head, each))]
    if not wanted:
        return [], []
    wanted += [column for column in tried if column in label or flag_share(tried[column]) == 1]
    cells = {column: _texts(images.cells(names[column])) for column in dict.fromkeys(wanted)}
    columns, splits = find_splits(replace(head, lines=list(range(len(images))), columns=cells), options)
    return [names[column] for column in columns], splits


def group_columns(shard: Shard, options: DataOptions) -> list[str]:
    """The column that the user named, or else those that are plainly groups. Only training data must have it."""
    names = list(shard.columns)
    found = group_candidates(names, options) or group_candidates([name.rpartition(".")[2] for name in names], options)
    if not found and "group_column" in options.columns and not options.names:
        named_columns(shard, [str(options.group_column)])  # Its error lists the columns.
    return [names[column] for column in found]


def groups_in_columns(images: ShardImages, candidates: Sequence[str], *, is_named: bool) -> GroupColumn | None:
    for name in candidates:
        if any(texts := _texts(images.cells(name))):
            return GroupColumn.of(name, texts, is_named=is_named)
    return None


def _texts(cells: list[object]) -> list[str]:
    return ["" if cell is None else class_name(cell) for cell in cells]
