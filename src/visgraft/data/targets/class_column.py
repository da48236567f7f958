"""Class names as a file spells them, turned into numbers once every split has been read."""

import re
import unicodedata
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError, suggest

FEW_CLASSES = 20
# A hyphen elsewhere may be a sign or a range.
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]{2})[\s_-]+(?=[^\W\d_])|\s+")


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
        index_of |= {name: index_of[other] for name, other in respelling(self.first_places, classes).items()}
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


def spelling_key(name: str) -> str:
    """What the spellings of one class share: they differ in letter case, and in what stands between the words.

    A single letter stays as it is, since sets of characters have both "A" and "a".
    """
    visible = "".join(mark for mark in _composed(name) if unicodedata.category(mark) != "Cf")
    if len(visible.strip()) == 1:
        return visible
    return " ".join(word.casefold() if len(word) > 1 else word for word in _BETWEEN_WORDS.split(visible.strip()))


def spelt_twice(names: Iterable[str]) -> tuple[str, str] | None:
    """The first two of `names` that are spellings of one class."""
    firsts: dict[str, str] = {}
    for name in class_list(names):
        if (first := firsts.setdefault(spelling_key(name), name)) != name:
            return first, name
    return None


def respelling(names: Iterable[str], classes: Collection[str]) -> dict[str, str]:
    """For each of `names` that is not in `classes` but is a spelling of just one of them, that class."""
    known = set(classes)
    if not (unknown := [name for name in names if name not in known]):
        return {}
    spellings: dict[str, list[str]] = {}
    for name in known:
        spellings.setdefault(spelling_key(name), []).append(name)
    return {name: found[0] for name in unknown if len(found := spellings.get(spelling_key(name), [])) == 1}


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
