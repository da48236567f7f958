"""Rows that have no label."""

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.choice import Choice
from visgraft.data.formats.label_table.flags import flag_value
from visgraft.data.formats.label_table.numbers import LABELLED_ONLY, MISSING, number_counts, stray_word
from visgraft.data.formats.label_table.readers import class_cells, flag_columns, tag_cells
from visgraft.data.formats.label_table.tag_lists import split_tags

# These may well name a class: a defect of none, or the minus sign.
_NO_LABEL = MISSING - {"none", "-", "--", "?"}
_MINUS_ONE = {"-1", "-1.0"}


def unlabelled_rows(cells: Cells, choice: Choice, rows: list[int], options: DataOptions) -> tuple[set[int], list[str]]:
    """Those of `rows` to leave out, and the notes about them. The readers refuse the empty cells that stay."""
    if choice.unlabelled is not None:
        left_out = {row for row in rows if flag_value(cells.columns[choice.unlabelled][row]) == 1}
    else:
        left_out = set()
    markers = _markers(cells, choice)
    found = [row for row in rows if any(cells.columns[each][row] in markers[each] for each in choice.columns)]
    notes = []
    if options.format == LABELLED_ONLY:
        left_out.update(found)
    elif choice.read in (class_cells, tag_cells) and options.version > 1:
        notes = _refuse_markers(cells, choice, [row for row in found if cells.columns[choice.columns[0]][row]], options)
    if choice.read is class_cells and options.version > 1:
        notes += _refuse_strays(cells, choice, [row for row in rows if row not in left_out], options)
    if left_out:
        lines = first_few(cells.lines[row] for row in sorted(left_out))
        notes.append(f"{cells.table}: left out {len(left_out)} rows without a label, on lines {lines}.")
    return left_out, notes


def is_unlabelled(cells: Cells, choice: Choice, rows: list[int], options: DataOptions) -> bool:
    """Whether none of these rows has a label, as in a competition's test split."""
    texts = {cells.columns[column][row].casefold() for column in choice.columns for row in rows}
    if options.version > 1 and choice.read is class_cells and not _MINUS_ONE.intersection(options.names):
        texts -= _minus_ones(set(cells.columns[choice.columns[0]]))
    return texts <= (_NO_LABEL | {"?"} if options.version > 1 else {""})


def _markers(cells: Cells, choice: Choice) -> dict[int, set[str]]:
    """The cells of each column that stand for a missing label."""
    markers = {}
    for column in choice.columns:
        texts = set(cells.columns[column])
        is_text = choice.read in (class_cells, tag_cells) and number_counts(cells.columns[column]) is None
        # Beside other single signs, such as the keys of a keyboard, "?" is one of them.
        has_signs = sum(len(text) == 1 and not text.isalnum() for text in texts) > 1
        known = _NO_LABEL | ({""} if has_signs else {"?"}) if is_text else MISSING
        markers[column] = {text for text in texts if text.casefold() in known}
        if choice.read is class_cells:
            markers[column] |= _minus_ones(texts)
        if choice.read is flag_columns:
            markers[column] = {text for text in markers[column] if flag_value(text) is None}
        # An empty cell says no among tags, and in a column of ticks.
        has_ticks = choice.read is flag_columns and not any(flag_value(text) in (0, -1) for text in texts)
        if choice.read is tag_cells or has_ticks:
            markers[column].discard("")
    return markers


def _minus_ones(texts: set[str]) -> set[str]:
    """-1 stands for no label, unless it is one of several negative classes, or the classes are 1 and -1."""
    others = texts - _MINUS_ONE - {""}
    is_signed = any(text.startswith("-") for text in others) or (bool(others) and others <= {"1", "1.0", "+1"})
    return set() if is_signed else texts & _MINUS_ONE


def _refuse_strays(cells: Cells, choice: Choice, rows: list[int], options: DataOptions) -> list[str]:
    texts = cells.columns[choice.columns[0]]
    if (word := stray_word([texts[row] for row in rows], options.names)) is None:
        return []
    fault = f"{cells.place(texts.index(word))} has the label {word!r:.80}, where the other rows have a class's number."
    if options.task is None or cells.layout.separator == " ":
        raise DataError(
            f"{fault} Correct it.{' If it is a name, pass --task classify.' * (cells.layout.separator != ' ')}"
        )
    return [f"{fault} It is taken for a name."]


def _refuse_markers(cells: Cells, choice: Choice, rows: list[int], options: DataOptions) -> list[str]:
    """NA is a class only for a model that has it, or among names when the task is classify."""
    texts = cells.columns[choice.columns[0]]
    if not (rows := [row for row in rows if texts[row] not in options.names]):
        return []
    first = f"{cells.place(rows[0])} has the label {texts[rows[0]]!r}, which usually means that there is none"
    fix = f"Fill in such lines ({len(rows)} in all), or leave them out with --format {LABELLED_ONLY}."
    if number_counts(texts) is not None and any(texts[row] not in _MINUS_ONE for row in rows):
        raise DataError(f"{first}. {fix}")
    if choice.read is tag_cells:
        # It is a name where it stands beside others, as NA does for North America.
        beside = {tag for tags in split_tags(texts).values() if len(tags) > 1 for tag in tags}
        if all(texts[row] in beside for row in rows):
            return []
        raise DataError(f"{first}. {fix} For an image without tags, empty the cell.")
    if options.task is None:
        raise DataError(f"{first}. {fix} If it is a name, pass --task classify.")
    return [f"{first}. It is taken for a name. If it is none: {fix[0].lower()}{fix[1:]}"]
