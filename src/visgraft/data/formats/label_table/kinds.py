"""What a column of a label table holds, told by its cells and its name."""

import re
from collections import Counter
from contextlib import suppress

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.label_table.flags import flag_share, flag_value
from visgraft.data.formats.label_table.headers import NEVER_A_TARGET, NEVER_A_VALUE, SIDE, header_words
from visgraft.data.formats.label_table.numbers import number_counts
from visgraft.data.formats.label_table.tag_lists import holds_ids, holds_tags
from visgraft.data.images.images import Images
from visgraft.data.targets.class_column import look_like_classes

_SIZES_TRIED = 3
# From here on, a float has no room for a fraction.
_ALWAYS_WHOLE = 2**52


def columns_of_flags(cells: Cells, free: list[int]) -> list[int]:
    named = [
        column
        for column in free
        if not NEVER_A_TARGET.fullmatch(header_words(cells, column)) or _is_a_crease(cells, column)
    ]
    # A few odd cells do not make a column something else. Reading it reports them.
    return [column for column in named if flag_share(cells.columns[column]) > 0.5]


def columns_of_numbers(cells: Cells, images: Images, free: list[int]) -> dict[int, Counter[float]]:
    """The columns of numbers that could be targets."""
    named = [column for column in free if not is_bookkeeping(cells, column) and not holds_ids(cells.columns[column])]
    counted = {column: number_counts(cells.columns[column], with_gaps=True) for column in named}
    return {
        column: numbers
        for column, numbers in counted.items()
        if numbers and not _counts_the_rows(cells, column, numbers) and not _is_a_side(cells, column, images)
    }


def looks_like_names(cells: Cells, column: int) -> bool:
    """Whether a column holds words that repeat, as those of classes do."""
    texts = cells.columns[column]
    repeats = 1 < len(set(texts) - {""}) <= len(texts) / 2 and 2 * texts.count("") < len(texts)
    return repeats and not is_bookkeeping(cells, column) and number_counts(texts) is None


def looks_like_tags(cells: Cells, column: int) -> bool:
    verdict = holds_tags(cells.columns[column], is_plural=is_plural(cells, column))
    return bool(verdict) and not is_bookkeeping(cells, column)


def is_plural(cells: Cells, column: int) -> bool:
    name = header_words(cells, column)
    return name.endswith("s") and not name.endswith(("ss", "species"))


def with_numbered(cells: Cells, column: int, others: list[int]) -> list[int]:
    """The column, and those of `others` that have its name and a number, as `target2` has that of `target`."""
    name = re.compile(re.escape(header_words(cells, column)) + " ?[0-9]+")
    return sorted({column, *(other for other in others if name.fullmatch(header_words(cells, other)))})


def is_bookkeeping(cells: Cells, column: int) -> bool:
    name = header_words(cells, column)
    return bool(NEVER_A_TARGET.fullmatch(name) or NEVER_A_VALUE.fullmatch(name))


def _is_a_crease(cells: Cells, column: int) -> bool:
    """A fold is also a defect of cloth or tissue. The two folds of a cross-validation would be of one size."""
    if not header_words(cells, column).endswith("fold") or flag_share(texts := cells.columns[column]) < 1:
        return False
    ones = sum(flag_value(text) == 1 for text in texts)
    return 0 < ones < len(texts) and abs(2 * ones - len(texts)) > 1


def _counts_the_rows(cells: Cells, column: int, numbers: Counter[float]) -> bool:
    is_a_run = len(numbers) == len(cells.lines) > 2 and max(numbers) - min(numbers) == len(numbers) - 1
    return is_a_run and are_whole(numbers) and column < cells.layout.path[0] and column not in cells.layout.label


def _is_a_side(cells: Cells, column: int, images: Images) -> bool:
    """A "height" may be that of the image, or of what it shows."""
    if SIDE.fullmatch(header_words(cells, column)):
        with suppress(DataError, ValueError):
            rows = range(min(len(images), _SIZES_TRIED))
            return all(float(cells.columns[column][row]) in images.image_size(row) for row in rows)
    return False


def are_whole(numbers: Counter[float]) -> bool:
    if max(map(abs, numbers)) >= _ALWAYS_WHOLE and not look_like_classes(numbers):
        return False
    return all(number.is_integer() for number in numbers)


def are_codes(texts: list[str]) -> bool:
    """Nobody writes a quantity as 007."""
    return any(re.fullmatch(r"0[0-9]+", text) for text in set(texts))
