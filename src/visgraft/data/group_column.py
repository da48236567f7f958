"""The column that says which images belong together, such as those of one patient."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from visgraft.core.rng import text_digests

NO_COLUMN = "none"
_WHOLE_NUMBER = re.compile(r"^0*([1-9][0-9]*|0)(\.0+)?$")
_BLANKS = {"", "-", "?", "na", "n/a", "nan", "none", "null", "unknown"}


@dataclass(frozen=True, eq=False)
class GroupColumn:
    """`values` has a digest of each image's cell, or 0 for a blank one. The user may have `named` the column."""

    name: str
    values: NDArray[np.uint64]
    is_named: bool

    @classmethod
    def of(cls, name: str, cells: Sequence[str], *, is_named: bool) -> Self:
        # A table with a gap in a column of whole numbers is often written with 7.0 for 7, and a spreadsheet drops 00.
        texts = [_WHOLE_NUMBER.sub(r"\1", cell).casefold() for cell in cells]
        is_blank = np.array([text in _BLANKS for text in texts], bool)
        return cls(name, np.where(is_blank, np.uint64(0), text_digests(texts)), is_named)

    def select(self, indices: NDArray[np.intp] | Sequence[int]) -> Self:
        return replace(self, values=self.values[np.asarray(indices, np.intp)])


def join_columns(parts: Sequence[tuple[GroupColumn | None, int]]) -> GroupColumn | None:
    """From the column and the length of each part. The images of a part without the first column are blank."""
    if (first := next((column for column, _ in parts if column), None)) is None:
        return None
    name = first.name.casefold()
    values = [
        column.values if column and column.name.casefold() == name else np.zeros(count, np.uint64)
        for column, count in parts
    ]
    return replace(first, values=np.concatenate(values))
