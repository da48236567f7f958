"""From the cells of the chosen columns to classes, tags or values."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.numbers import stray_word
from visgraft.data.formats.label_table.tag_lists import holds_tags, split_tags
from visgraft.data.formats.shards.columns import CLASS_NAME, last_name
from visgraft.data.formats.shards.shard import ShardImages
from visgraft.data.targets.class_column import class_list, look_like_classes
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets
from visgraft.data.targets.values import LARGEST_VALUE, Values, unnamed_targets

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")

_Place = Callable[[int], str]


def read_targets(
    images: ShardImages, columns: list[str], options: DataOptions
) -> tuple[Targets | None, NDArray[np.intp]]:
    """The targets of the images that have any, and the indices of those images."""
    declared = images.declared(columns[0]) if len(columns) == 1 else []
    table = [images.cells(column) for column in columns]
    if not declared:
        table = [_as_numbers(cells) for cells in table]
    rows = [row for row, cells in enumerate(zip(*table, strict=True)) if not any(map(_is_missing, cells))]
    if not rows:
        return None, np.zeros(0, np.intp)
    cells = [table[0][row] if len(table) == 1 else [each[row] for each in table] for row in rows]
    reader = _Reader(cells, lambda position: images.location(rows[position]), columns, options)
    truth, kept = reader.several() if len(columns) > 1 else reader.one(declared)
    return truth, np.array(rows, np.intp)[kept]


def names_of(found: set[str], declared: Sequence[str]) -> list[str]:
    """Declared classes keep their order. Others are sorted, and numbers as numbers."""
    if declared:
        return list(dict.fromkeys([*declared, *sorted(found - set(declared))]))
    return sorted(found, key=float) if all(map(_NUMBER.fullmatch, found)) else class_list(found)


def class_name(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


class _Reader:
    """Each method gives targets, and the positions of the cells that they are for."""

    def __init__(self, cells: list[object], place: _Place, columns: list[str], options: DataOptions) -> None:
        self.cells, self.place, self.columns, self.task = cells, place, columns, options.task
        self.known = options.names

    def several(self) -> tuple[Targets, slice]:
        numbers = self._numbers()
        if self.task != Values.task and np.isin(numbers, (-1, 0, 1)).all():
            return self._flags(numbers, self.columns), slice(None)
        return Values(numbers, self.columns), slice(None)

    def one(self, declared: list[str]) -> tuple[Targets | None, slice | list[int]]:
        if isinstance(self.cells[0], list):
            return self._lists(declared), slice(None)
        self._require(lambda cell: isinstance(cell, str | int | float), "a class or a number")
        if not declared and (self.task == Values.task or (self.task is None and self._are_quantities())):
            return Values(self._numbers(), self.columns), slice(None)
        if not declared and all(isinstance(cell, str) for cell in self.cells) and self._are_tag_lists():
            lists = split_tags(list(map(str, self.cells)), set(self.known))
            return self._tags([lists[str(cell)] for cell in self.cells], []), slice(None)
        # -1 stands for no label, unless the classes are 1 and -1.
        is_signed = declared or set(self.cells) == {-1, 1}
        kept = [position for position, cell in enumerate(self.cells) if is_signed or cell != -1]
        each = [str(self.cells[position]) if declared else class_name(self.cells[position]) for position in kept]
        if not declared and (self.task is None or self.columns == ["cls"]) and (word := stray_word(each, self.known)):
            raise DataError(
                f"{self.place(kept[each.index(word)])} has {word!r:.60} for {self.columns[0]!r}, where the others have "
                f"a class's number. Correct it.{' If it is a name, pass --task classify.' * (self.columns != ['cls'])}"
            )
        return ClassLabels.from_names(each, self._names(set(each), declared)) if kept else None, kept

    def _lists(self, declared: list[str]) -> Targets:
        self._require(
            lambda cell: isinstance(cell, list) and all(isinstance(each, str | int | float | None) for each in cell),
            "a list of tags or numbers",
        )
        lists = [[each for each in cell if each is not None] for cell in self.cells if isinstance(cell, list)]
        width = len(lists[0])
        is_table = not declared and width and all(len(each) == width for each in lists)
        if is_table and not any(isinstance(item, str) for each in lists for item in each):
            numbers = self._numbers()
            # A list of class numbers never repeats one.
            are_flags = np.isin(numbers, (0, 1)).all() and any(len(set(each)) < width for each in lists)
            has_floats = any(isinstance(item, float) for each in lists for item in each)
            if self.task != Values.task and (are_flags or (width == 2 and {*map(tuple, lists)} == {(0, 1), (1, 0)})):
                return self._flags(numbers, list(map(str, range(width))))
            if self.task == Values.task or (has_floats and self.task is None):
                return Values(numbers, unnamed_targets(width))
        if any(isinstance(item, float) and not item.is_integer() for each in lists for item in each):
            self._require(lambda cell: isinstance(cell, list) and len(cell) == width, f"a list of {width} numbers")
            return Values(self._numbers(), unnamed_targets(width))
        name = str if declared else class_name
        tags = self._tags([[name(item) for item in each if item != -1] for each in lists], declared)
        if self.task == ClassLabels.task and all(len(tags.of(row)) == 1 for row in range(len(tags))):
            return ClassLabels([tags.of(row)[0] for row in range(len(tags))], tags.names)
        return tags

    def _tags(self, lists: list[list[str]], declared: list[str]) -> Tags:
        return Tags.from_names(lists, self._names({tag for each in lists for tag in each}, declared))

    def _flags(self, numbers: NDArray[np.float64], names: list[str]) -> Targets:
        counts, classes = (numbers == 1).sum(axis=1), np.nonzero(numbers == 1)[1]
        is_one_hot = self.task != Tags.task and (counts == 1).all()
        return ClassLabels(classes, names) if is_one_hot else Tags(counts, classes, names)

    def _numbers(self) -> NDArray[np.float64]:
        def fits(cell: object) -> bool:
            each = cell if isinstance(cell, list) else [cell]
            return all(isinstance(item, int | float) and abs(item) <= LARGEST_VALUE for item in each)

        self._require(fits, "finite numbers")
        return np.array(self.cells, np.float64).reshape(len(self.cells), -1)

    def _are_quantities(self) -> bool:
        if any(isinstance(cell, str) for cell in self.cells):
            return False
        counts = Counter(self._numbers()[:, 0].tolist())
        if not all(map(float.is_integer, counts)):
            return True
        if CLASS_NAME.fullmatch(last_name(self.columns[0])) and not isinstance(self.cells[0], float):
            return False
        if isinstance(self.cells[0], float):
            return not look_like_classes(counts, strictly=True)
        if self.columns[0] == "txt" or look_like_classes(counts):
            return False
        raise self._unclear("--task regress for numbers to predict, or --task classify for classes")

    def _are_tag_lists(self) -> bool:
        if self.task is not None:
            return self.task == Tags.task
        name = last_name(self.columns[0])
        verdict = name in ("tag", "tags") or holds_tags(list(map(str, self.cells)), is_plural=name == "labels")
        if verdict is None:
            raise self._unclear("--task classify for one class an image, or --task multilabel for tags")
        return verdict

    def _names(self, found: set[str], declared: list[str]) -> list[str]:
        names, spellings = names_of(found, declared), dict[str, str]()
        for name in () if declared else names:
            if (other := spellings.setdefault(" ".join(name.casefold().split()), name)) != name and len(name) > 1:
                position = next((at for at, cell in enumerate(self.cells) if name in str(cell)), 0)
                raise DataError(
                    f"{self.place(position)} has the class {name!r}, and another sample has {other!r}. "
                    "Spell them alike, or give them clearly different names."
                )
        return names

    def _require(self, fits: Callable[[object], bool], what: str) -> None:
        for position, cell in enumerate(self.cells):
            if not fits(cell):
                raise DataError(
                    f"{self.place(position)} has {cell!r:.60} for {', '.join(self.columns):.200}, which must hold "
                    f"{what}. Correct it, or name another column with the label_column option."
                )

    def _unclear(self, offers: str) -> DataError:
        return DataError(
            f"the task is unclear: {self.place(0)} has {self.cells[0]!r:.60} for {self.columns[0]!r}. Pass {offers}."
        )


def _as_numbers(cells: list[object]) -> list[object]:
    """Text that is all numbers, as numbers. Nobody writes a quantity as 007."""
    texts = {cell for cell in cells if isinstance(cell, str)} - {""}
    if not texts or not all(map(_NUMBER.fullmatch, texts)):
        return cells
    numbers = {text: int(text) if text.lstrip("-").isdigit() else float(text) for text in texts}
    return [numbers.get(cell) if isinstance(cell, str) else cell for cell in cells]


def _is_missing(cell: object) -> bool:
    if isinstance(cell, list):
        return bool(cell) and all(each in (None, -1) for each in cell) and not isinstance(cell[0], float)
    return (
        cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and math.isnan(cell))
    )
