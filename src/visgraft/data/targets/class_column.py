"""Class names as a file spells them, turned into numbers once every split has been read."""

import unicodedata
from array import array
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError, suggest

FEW_CLASSES = 20


class ClassColumn:
    """A long run of class names in four bytes each, with the place where each name first appears."""

    def __init__(self) -> None:
        self.first_places: dict[str, str] = {}
        self.codes = array("i")
        self._code_of: dict[str, int] = {}

    def code(self, name: str, place: str) -> int:
        """The number that stands for `name` in `codes`."""
        if name not in self._code_of:
            self._code_of[name] = len(self._code_of)
            self.first_places[name] = place
        return self._code_of[name]

    def numbered(self, classes: list[str], origin: str) -> NDArray[np.int64]:
        """Each entry's index into `classes`, which messages say come from `origin`."""
        index_of = {name: index for index, name in enumerate(classes)}
        for name, place in self.first_places.items():
            if name not in index_of:
                raise DataError(
                    f"{place}: the class {name!r} is not in {origin}.{suggest(name, classes)} "
                    "Correct the name, or add the class there."
                )
        by_code = np.array([index_of[name] for name in self._code_of], np.int64)
        return by_code[np.frombuffer(self.codes, np.intc)]


def found_classes(columns: Mapping[str | None, ClassColumn]) -> list[str]:
    """The class list of splits that declare none: the training split's names, or else everyone's, sorted."""
    sources = [columns["train"]] if "train" in columns else columns.values()
    return sorted({name for column in sources for name in column.first_places})


def class_list(names: Iterable[str]) -> list[str]:
    """The distinct class names, sorted."""
    return sorted({_composed(name) for name in set(names)})


def class_numbers(names: Sequence[str], classes: Sequence[str]) -> NDArray[np.int64]:
    """The index of each name in `classes`, which may have come from `class_list`."""
    positions = {name: position for position, name in enumerate(classes)}
    positions |= {name: positions[_composed(name)] for name in set(names) - positions.keys()}
    return np.fromiter(map(positions.__getitem__, names), np.int64, len(names))


def look_like_classes(numbers: Mapping[float, int], *, strictly: bool = False) -> bool:
    """Whether whole numbers, each with its count, are classes and not quantities.

    Classes are small numbers, or they repeat and are few or numbered from 0 or 1. `strictly` asks for all of that.
    """
    is_few, repeats = len(numbers) <= FEW_CLASSES, sum(numbers.values()) >= 2 * len(numbers)
    is_numbered = min(numbers) in (0, 1) and max(numbers) < 2 * len(numbers)
    if strictly:
        return is_few and repeats and is_numbered and len(numbers) > 1
    return (repeats and (is_few or is_numbered)) or max(map(abs, numbers)) <= FEW_CLASSES


def _composed(name: str) -> str:
    """macOS spells an accent in a folder's name as two code points; a table or another system uses one."""
    return unicodedata.normalize("NFC", name)
