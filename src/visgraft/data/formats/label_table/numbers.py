"""Numbers as spreadsheets write them: with decimal commas, thousands separators and currency signs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.targets.values import LARGEST_VALUE

# The variant of the format that leaves out the rows without a label.
LABELLED_ONLY = "table:labelled"
MISSING = frozenset({"", "-", "--", "?", "na", "n/a", "n.a.", "#n/a", "nan", "none", "null", "<na>", "\\n"})

_INFINITE = re.compile(r"[+\-\u2212]?(?:inf|infinity|\u221e)", re.IGNORECASE)
# Most cells, which need none of the slow steps. 1.234 is left to those.
_PLAIN = re.compile(r"-?[0-9]+(?:\.(?:[0-9]{1,2}|[0-9]{4,}))?")
_UNIT = r"[A-Z]{3}|[A-Z]{0,2}[^\w\s.,+\-\u2212()]"
_PARTS = re.compile(
    rf"(?P<sign>[+\-\u2212]?)\s*(?P<before>{_UNIT})?\s*(?P<inner>[+\-\u2212]?)"
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,'\u2019\s]*[0-9])?\.?)(?P<exponent>[eE][+\-]?[0-9]{{1,4}})?\s*(?P<after>{_UNIT})?"
)
# By the decimal mark. India groups by two above a thousand.
_DIGITS = {
    mark: re.compile(
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group}'\u2019\s][0-9]{{2,3}})*[{group}'\u2019\s][0-9]{{3}})(?:[{mark}][0-9]*)?"
    )
    for mark, group in (".,", ",.")
}
_CURRENCY_CODES = frozenset({"USD", "EUR", "GBP", "JPY", "CNY", "CHF", "CAD", "AUD", "INR", "BRL", "SEK", "PLN"})
_LONGEST = 400

# A cell's value for each decimal mark under which it is a number, and its currency or percent sign.
_Reading = tuple[dict[str, float], str]


def number_counts(texts: Sequence[str], *, with_gaps: bool = False) -> Counter[float] | None:
    """How often each number occurs, or None for a column of text. It tells a column's kind, and is not exact.

    `with_gaps`, a word such as "unknown" may fill most cells, if the others hold many different numbers.
    """
    numbers: Counter[float] = Counter()
    words: list[int] = []
    for text, count in Counter(texts).items():
        if values := _read(text)[0]:
            numbers[min(values.values(), key=lambda value: (not value.is_integer(), value))] += count
        elif text.casefold() not in MISSING and not _INFINITE.fullmatch(text):
            words.append(count)
    return numbers if numbers.total() > sum(words) or (with_gaps and len(numbers) > 2 * len(words)) else None


def stray_word(labels: Sequence[str], known: Sequence[str]) -> str | None:
    """A label that is no number, where the others are numbers of classes and it is too rare to be a class as well."""
    counts = Counter(labels)
    numbers = {text: count for text, count in counts.items() if _PLAIN.fullmatch(text.replace(",", "."))}
    words = [text for text in counts if text not in numbers and text and text not in known]
    rows, odd = sum(numbers.values()), sum(counts[text] for text in words)
    return words[0] if words and rows > 2 * odd and odd <= max(1, rows / len(numbers) / 2) else None


def read_numbers(cells: Cells) -> NDArray[np.float64]:
    """(rows, columns). A cell that is not a finite number raises, and so does one that reads in two ways."""
    readings = {column: _read_column(cells, column) for column in cells.columns}
    marks = {column: _possible_marks(cells, column, readings[column]) for column in cells.columns}
    # A column that does not show its decimal mark has that of the others.
    shown = {mark for each in marks.values() if len(each) == 1 for mark in each}
    values = np.empty((len(cells.lines), len(cells.columns)))
    for position, (column, texts) in enumerate(cells.columns.items()):
        settled = marks[column] if len(marks[column]) == 1 else shown
        mark = min(settled) if len(settled) == 1 else _usual_mark(cells, column, readings[column])
        values[:, position] = [readings[column][text][0][mark] for text in texts]
    return values


def _read(text: str) -> _Reading:
    if _PLAIN.fullmatch(text):
        return {".": float(text)} if "." in text else dict.fromkeys(_DIGITS, float(text)), ""
    text = unguard(text)
    if text.startswith("(") and text.endswith(")"):  # An accountant's minus.
        text = f"-{text[1:-1]}"
    if len(text) > _LONGEST or not (parts := _PARTS.fullmatch(text)):
        return {}, ""
    sign, unit = parts["sign"] + parts["inner"], (parts["before"] or "") + (parts["after"] or "")
    is_unit = unit in ("", "%", "\u00b0", *_CURRENCY_CODES) or unicodedata.category(unit[-1]) == "Sc"
    if len(sign) > 1 or not is_unit:
        return {}, ""
    minus, digits = "-" if sign not in ("", "+") else "", parts["digits"]
    return {
        mark: float(minus + re.sub(f"[^0-9{mark}]", "", digits).replace(",", ".") + (parts["exponent"] or ""))
        for mark, pattern in _DIGITS.items()
        if pattern.fullmatch(digits)
    }, unit


def _read_column(cells: Cells, column: int) -> dict[str, _Reading]:
    texts = cells.columns[column]
    readings = {text: _read(text) for text in dict.fromkeys(texts)}
    units: dict[str, str] = {}
    for text, (values, unit) in readings.items():
        if not values or not all(abs(value) <= LARGEST_VALUE for value in values.values()):
            if values or _INFINITE.fullmatch(unguard(text)):
                cause = f"is infinite, or too large: {text!r:.80}"
            else:
                cause = "is missing" if text.casefold() in MISSING else f"is not a number: {text!r:.80}"
            skip = f" --format {LABELLED_ONLY} leaves out all such lines." * (cause == "is missing")
            raise DataError(
                f"{cells.place(texts.index(text))}: the target {cells.name(column)!r} {cause}. "
                f"Write a number there, or remove the line.{skip}"
            )
        # 5% and 0.05 may or may not be the same, but a price is often written without its sign.
        units.setdefault(unit, text)
    kinds = [text for unit, text in units.items() if unit or "%" in units]
    if len(kinds) > 1:
        raise _mixed(cells, column, kinds[0], kinds[1], "unit")
    return readings


def _possible_marks(cells: Cells, column: int, readings: dict[str, _Reading]) -> set[str]:
    shown_by = {next(iter(values)): text for text, (values, _) in reversed(readings.items()) if len(values) == 1}
    if len(shown_by) > 1:
        raise _mixed(cells, column, shown_by["."], shown_by[","], "decimal mark")
    return set(shown_by or _DIGITS)


def _usual_mark(cells: Cells, column: int, readings: dict[str, _Reading]) -> str:
    """The decimal mark of a column whose every number, like 1,234, reads both ways."""
    text = next((text for text, (values, _) in readings.items() if values["."] != values[","]), None)
    separator = cells.layout.separator
    if text is None:
        return "."
    if readings[text][1] not in ("", "%", "\u00b0"):  # Money has no three decimals.
        return "." if "," in text else ","
    # Spreadsheets separate with commas where the decimal mark is a point, and with semicolons where it is a comma.
    if separator == "," or (separator != ";" and "." in text):
        return "."
    if separator == ";" and "," in text:
        return ","
    low, high = sorted(readings[text][0].values(), key=abs)
    raise DataError(
        f"{cells.place(cells.columns[column].index(text))}: the target {cells.name(column)!r} is {text!r}, which "
        f"could be {low:.12g} or {high:.12g}. Save the table with commas between its cells and no thousands separators."
    )


def _mixed(cells: Cells, column: int, first: str, second: str, what: str) -> DataError:
    line, other = (cells.lines[cells.columns[column].index(text)] for text in (first, second))
    return DataError(
        f"{cells.table} has the target {cells.name(column)!r} as {first!r} on line {line} and as {second!r} on line "
        f"{other}. Write the whole column with one {what}."
    )
