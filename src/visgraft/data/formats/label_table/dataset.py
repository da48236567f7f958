"""From one label table, or one for each split, to datasets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from visgraft.core.errors import DataError, first_few, suggest
from visgraft.data.dataset import Paired
from visgraft.data.formats.delimited.groups import read_groups
from visgraft.data.formats.format import DataOptions, Splits
from visgraft.data.formats.label_table.choice import TASKS, Choice, choose_targets, same_targets
from visgraft.data.formats.label_table.missing import is_unlabelled, unlabelled_rows
from visgraft.data.formats.label_table.path_lists import class_names, flag_count, is_class_number
from visgraft.data.formats.label_table.readers import class_cells, tag_cells
from visgraft.data.formats.label_table.repeats import settle_repeats
from visgraft.data.formats.label_table.rows import Rows, read_table
from visgraft.data.formats.label_table.split_column import splits_by_folder
from visgraft.data.formats.label_table.vectors import named_flags
from visgraft.data.group_column import GroupColumn
from visgraft.data.images.files import ImageFiles
from visgraft.data.splits import split_name
from visgraft.data.targets.class_column import class_list
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets
from visgraft.data.targets.values import Values

# A test table of so many rows with one label holds a placeholder.
_PLACEHOLDER_ROWS = 10


@dataclass(frozen=True)
class _Part:
    """One split: some rows of a table, in the order of their paths, and their targets. `groups` are of all rows."""

    table: Rows
    rows: list[int]
    truth: Targets | None
    groups: GroupColumn | None = None

    @property
    def keys(self) -> list[str]:
        return [self.table.keys[row] for row in self.rows]


def open_tables(tables: Mapping[str | None, Path], opened: Path, options: DataOptions, notes: list[str]) -> Splits:
    """Open the table of each split. The first shows the task, and which columns hold the targets.

    Samples are sorted by path, so the order of the rows does not matter.
    """
    if options.task is not None and options.task not in TASKS:
        raise DataError(
            f"{next(iter(tables.values()))} is a label table, so its task is one of {', '.join(TASKS)}, and cannot be "
            f"{options.task}.{suggest(options.task, TASKS)} Give data for that task, or leave --task out."
        )
    parts: dict[str | None, _Part] = {}
    first: tuple[Rows, Choice] | None = None
    named: list[str] = []
    for own_split, file in tables.items():
        table = read_table(file, opened, options)
        choice = same_targets(table.cells, table.taken, first[0].cells, first[1]) if first else None
        if table.is_list and options.task != Values.task and (names := class_names(table.cells, table.root)):
            labels, named = table.cells.columns[1], list(names.values())
            options = replace(options, names=[*options.names, *named])
            if flag_count(table.cells):
                choice = Choice([1], named_flags(named))
            else:
                labels[:] = [names[str(int(label))] if label else "" for label in labels]
                choice = Choice([1], tag_cells if options.task == Tags.task else class_cells)
        images = ImageFiles(file, table.root, table.keys)
        choice = choice or choose_targets(table.cells, images, options, table.taken)
        notes += choice.notes
        for split, part in _read_parts(table, choice, own_split, options, notes).items():
            if parts.setdefault(split, part) is not part:
                raise DataError(
                    f"{parts[split].table.cells.table} and {file} both hold {split} rows. Name one to open."
                )
        if first is None:
            first = table, choice
            known = [name for part in parts.values() if part.truth is not None for name in part.truth.names]
            options = replace(options, names=[*options.names, *known])
    if len(tables) > 1:
        _drop_placeholders(parts, notes)
    if options.version > 1:
        _keep_out_of_training(parts, notes)
    return _datasets(parts, named, notes)


def _read_parts(
    table: Rows, choice: Choice, own_split: str | None, options: DataOptions, notes: list[str]
) -> dict[str | None, _Part]:
    cells, keys = table.cells, table.keys
    splits: Sequence[str | None] = table.splits
    if not splits and own_split is None and options.version > 1:
        splits = splits_by_folder(keys)
        # Unless the folders are the classes.
        if splits and list(map(split_name, cells.columns[choice.columns[0]])) == splits:
            splits = []
    rows_by_split = defaultdict(list)
    for row, split in enumerate(splits or [own_split] * len(keys)):
        rows_by_split[split].append(row)

    parts: dict[str | None, _Part] = {}
    if "test" in rows_by_split and is_unlabelled(cells, choice, rows_by_split["test"], options):
        parts["test"] = _Part(table, sorted(rows_by_split.pop("test"), key=keys.__getitem__), None)
    labelled = sorted(row for rows in rows_by_split.values() for row in rows)
    left_out, more_notes = unlabelled_rows(cells, choice, labelled, options)
    notes += more_notes
    if not (labelled := [row for row in labelled if row not in left_out]):
        return parts
    truth = choice.targets(cells, labelled, options)
    positions, groups = np.array(labelled), read_groups(cells, options, choice.columns)
    for split, every_row in rows_by_split.items():
        rows = sorted((row for row in every_row if row not in left_out), key=keys.__getitem__)
        own = truth.select(positions.searchsorted(rows))
        if len({keys[row] for row in rows}) < len(rows):
            rows, own, more_notes = settle_repeats(cells, keys, rows, own, options)
            notes += more_notes
        parts[split] = _Part(table, rows, own, groups)
    return parts


def _drop_placeholders(parts: dict[str | None, _Part], notes: list[str]) -> None:
    """Caffe's test.txt gives every image the class 0."""
    test = parts.get("test")
    if test is None or test.truth is None or len(test.rows) < _PLACEHOLDER_ROWS:
        return
    if len(set(map(test.truth.text, range(len(test.rows))))) == 1:
        notes.append(f"{test.table.cells.table}: every row has the same label, so it is taken for a placeholder.")
        parts["test"] = replace(test, truth=None)


def _keep_out_of_training(parts: dict[str | None, _Part], notes: list[str]) -> None:
    """An image that a model is to be judged on is not trained on."""
    if (train := parts.get("train")) is None or train.truth is None:
        return
    others = (part for part in parts.values() if part is not train and part.truth is not None)
    judged = {key for part in others for key in part.keys}
    if not (shared := [position for position, key in enumerate(train.keys) if key in judged]):
        return
    row, file = train.rows[shared[0]], train.table.cells.table
    example = f"such as {train.table.keys[row]} on line {train.table.cells.lines[row]}"
    if len(shared) == len(train.rows):
        raise DataError(f"every training image of {file} is in val or test too, {example}. List each in one split.")
    notes.append(f"{file}: left out {len(shared)} training rows whose image is in val or test too, {example}.")
    kept = np.delete(np.arange(len(train.rows)), shared)
    parts["train"] = replace(train, rows=[train.rows[position] for position in kept], truth=train.truth.select(kept))


def _datasets(parts: dict[str | None, _Part], named: list[str], notes: list[str]) -> Splits:
    """The parts with one kind of target and one list of names."""
    truths = {split: part.truth for split, part in parts.items() if part.truth is not None}
    if any(isinstance(truth, Tags) for truth in truths.values()):
        truths = {split: truth.as_task(Tags.task) or truth for split, truth in truths.items()}
    first = next(iter(truths.values()), None)
    if isinstance(first, Values):
        names = first.names
    else:
        names = class_list(name for truth in truths.values() for name in truth.names)
        if named:
            names = list(dict.fromkeys([*(class_list([name])[0] for name in named), *names]))
        elif all(part.table.is_list for part in parts.values()) and all(map(is_class_number, names)):
            names.sort(key=int)
    splits: Splits = {}
    for split, part in parts.items():
        table, truth = part.table, truths.get(split)
        lacks_values = isinstance(truth, Values) and not set(names) <= set(truth.names)
        if truth is not None and first is not None and (truth.task != first.task or lacks_values):
            raise DataError(
                f"{table.cells.table} has {truth.noun} ({first_few(truth.names)}), but the training table has "
                f"{first.noun} ({first_few(first.names)}). Give the tables the same columns."
            )
        images = ImageFiles(table.cells.table, table.root, part.keys, [table.cells.lines[row] for row in part.rows])
        splits[split] = Paired(images, None if truth is None else truth.renamed(names), classes=names, notes=notes)
        splits[split].groups = part.groups and part.groups.select(part.rows)
    return splits
