"""From one table of boxes, or one for each split, to datasets."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError
from visgraft.data.dataset import Paired
from visgraft.data.formats.box_table.classes import ANY_OBJECT, ONE_CLASS, class_cells
from visgraft.data.formats.box_table.geometry import (
    CONVENTIONS,
    PERCENT,
    PIXELS,
    UNITS,
    Numbers,
    as_corners,
    find_convention,
    find_unit,
)
from visgraft.data.formats.box_table.in_folder import table_of_each_split
from visgraft.data.formats.box_table.names import FIRST_NUMBERS, listed_names
from visgraft.data.formats.box_table.rows import box_rows, one_box_a_row
from visgraft.data.formats.delimited.box_cells import UNNAMED, unnamed_columns
from visgraft.data.formats.delimited.box_names import (
    CORNERS,
    FROM_CENTRE,
    FROM_CORNER,
    BoxColumns,
    box_columns,
    size_columns,
)
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.groups import named_group_column, read_groups
from visgraft.data.formats.delimited.layout import plain_name
from visgraft.data.formats.delimited.names import is_plain_folder
from visgraft.data.formats.delimited.paths import find_paths
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.label_table.numbers import MISSING, read_numbers
from visgraft.data.formats.label_table.split_column import find_splits, splits_by_folder
from visgraft.data.group_column import GroupColumn
from visgraft.data.images.files import ImageFiles
from visgraft.data.targets.annotation import AnnotationTable, is_set
from visgraft.data.targets.box_classes import LITERAL, settle_classes
from visgraft.data.targets.boxes import Boxes

_VARIANTS = (*CONVENTIONS, *UNITS, *FIRST_NUMBERS, ONE_CLASS, LITERAL)
_CROWD, _DIFFICULT, _TURN = "iscrowd|crowd|isgroupof", "(is)?difficult", "(b?box)?(rotation|angle|theta)(deg.*|rad.*)?"
_IMAGES_TRIED = 5


def open_box_tables(path: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Images are sorted by path, and each has its boxes in the order of the rows."""
    chosen = set(filter(None, (options.format or "").partition(":")[2].split("+")))
    is_at_odds = any(len(chosen.intersection(each)) > 1 for each in (CONVENTIONS, UNITS, FIRST_NUMBERS))
    if chosen - set(_VARIANTS) or is_at_odds:
        raise ConfigError(
            f"there is no format {options.format}. After boxes:, write {', '.join(_VARIANTS)}, "
            "or several that agree, as in boxes:xywh+pixels."
        )
    files, notes = table_of_each_split(path, options)
    tables = [_Table(file, split, path, options, chosen) for split, file in files.items()]
    used = {code for table in tables for code in table.classes}
    for table in tables:
        if names := listed_names(table.cells.table, path, set(table.classes), used, chosen):
            table.classes = [names[code] for code in table.classes]
    if path.is_dir() and not (options.task or options.format or options.prefer):
        _refuse_class_folders(tables[0], path)
    unit, convention = _settle_geometry(tables, chosen)

    parts: dict[str | None, tuple[ImageFiles, AnnotationTable]] = {}
    groups: dict[str | None, GroupColumn | None] = {}
    places: dict[str, tuple[str | None, str]] = {}
    for table in tables:
        for split, images in table.rows_by_image().items():
            for key, rows in images.items():
                other, place = places.setdefault(posixpath.join(table.root, key), (split, table.cells.place(rows[0])))
                if other != split:
                    raise DataError(
                        f"{key} is in {other} on {place}, and in {split} on {table.cells.place(rows[0])}. "
                        "Put all boxes of an image into one split."
                    )
            if split in parts:
                raise DataError(f"{parts[split][0].source} and {table.cells.table} both hold {split} rows. Name one.")
            lines = [table.cells.lines[rows[0]] for rows in images.values()]
            annotations = table.annotations(images, unit, convention)
            parts[split] = ImageFiles(table.cells.table, table.root, list(images), lines), annotations
            groups[split] = table.groups and table.groups.select([rows[0] for rows in images.values()])
    way_out = None if LITERAL in chosen else f"boxes:{LITERAL}"
    classes, respelt = settle_classes({split: part[1] for split, part in parts.items()}, (), options.names, way_out)
    notes += [f"{path}: {note}" for note in respelt]
    splits: Splits = {}
    for split, (images_read, annotations) in parts.items():
        is_withheld = split == "test" and not annotations.names.codes
        truth = None if is_withheld else Boxes.from_table(annotations, classes, "the training split")
        splits[split] = Paired(images_read, truth, classes=classes, notes=notes)
        splits[split].groups = groups[split]
    return splits


class _Table:
    """One file. `numbers` and `classes` have an entry for each of the `rows` with a box. Other rows are background."""

    def __init__(self, file: Path, split: str | None, opened: Path, options: DataOptions, chosen: set[str]) -> None:
        found = box_rows(file, options)
        assert found is not None
        self.cells = cells = one_box_a_row(found, options)
        split_columns, splits = find_splits(cells, options)
        path_column, self.root, self.keys = find_paths(cells, splits)
        if self.root == file.parent and file.parent.parent == opened != file.parent:
            self.root = opened
            self.keys = [posixpath.normpath(posixpath.join(file.parent.name, key)) for key in self.keys]
        self.splits: Sequence[str | None] = splits or ([] if split else splits_by_folder(self.keys))
        self.splits = self.splits or [split] * len(self.keys)
        self._images = ImageFiles(file, self.root, self.keys)
        self._first_rows = {key: row for row, key in reversed(list(enumerate(self.keys)))}
        self._read_size = cache(self._images.image_size)

        self.box = _box_columns(cells, is_told=not chosen.isdisjoint(CONVENTIONS))
        self.rows = [row for row in range(len(self.keys)) if not self._is_blank(row)]
        self.numbers = read_numbers(cells.part(self.rows, self.box.columns)) if self.rows else np.zeros((0, 4))
        if not self.box.conventions:
            points = self.numbers.reshape(-1, 4, 2)
            self.numbers = np.hstack([points.min(axis=1), points.max(axis=1)])
        self._refuse_turned_boxes()
        self._sizes = self._stated_sizes()
        self._refuse_points()
        taken = [path_column, *split_columns, *self.box.columns]
        self.groups = read_groups(cells, options, [*taken, *cells.layout.label])
        # Beside the first, a table for validation need not have the column.
        taken += named_group_column(cells, options) if self.groups or split in (None, "train") else []
        self.classes = [ANY_OBJECT] * len(self.rows)
        if ONE_CLASS not in chosen and self.rows:
            self.classes = class_cells(cells, taken, self.keys, self.rows)

    def texts(self, pattern: str) -> list[str]:
        """The cells of the first column whose name matches, or blank ones."""
        found = (
            texts for n, texts in self.cells.columns.items() if re.fullmatch(pattern, plain_name(self.cells.name(n)))
        )
        return next(found, [""] * len(self.keys))

    def size(self, row: int) -> tuple[float, float]:
        """The (height, width) of a row's image, from the table or else from its file."""
        if self._sizes is not None and self._sizes[row].all():
            return self._sizes[row, 0], self._sizes[row, 1]
        with suppress(DataError):  # A missing image is reported with the damaged ones.
            return self._read_size(self._first_rows[self.keys[row]])
        return np.inf, np.inf

    def rows_by_image(self) -> dict[str | None, dict[str, list[int]]]:
        found: dict[str | None, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row in sorted(range(len(self.keys)), key=self.keys.__getitem__):
            found[self.splits[row]][self.keys[row]].append(row)
        return found

    def annotations(self, images: dict[str, list[int]], unit: str, convention: str) -> AnnotationTable:
        cells, table = self.cells, AnnotationTable(in_shares=unit != PIXELS)
        corners = as_corners(self.numbers, convention) / (100 if unit == PERCENT else 1)
        positions = {row: position for position, row in enumerate(self.rows)}
        crowd, difficult = self.texts(_CROWD), self.texts(_DIFFICULT)
        for rows in images.values():
            size = () if self._sizes is None or table.in_shares else self._sizes[rows].max(axis=0).tolist()
            table.add_image(cells.place(rows[0]), *size)
            for row in filter(positions.__contains__, rows):
                name, box = self.classes[positions[row]], corners[positions[row]].tolist()
                table.add_box(cells.place(row), name, box, crowd=is_set(crowd[row]), difficult=is_set(difficult[row]))
        return table

    def _is_blank(self, row: int) -> bool:
        blank = [column for column in self.box.columns if self.cells.columns[column][row].casefold() in MISSING]
        if 0 < len(blank) < len(self.box.columns):
            raise DataError(
                f"{self.cells.place(row)} has no {self.cells.listed(blank)}. Complete the box, or leave all of its "
                "numbers out for an image without objects."
            )
        return bool(blank)

    def _refuse_turned_boxes(self) -> None:
        turns = self.texts(_TURN)
        for row in self.rows if self.box.conventions else ():
            if re.fullmatch(r"[-+0-9.,]*[1-9][-+0-9.,e]*", text := turns[row][:40]):
                raise DataError(
                    f"{self.cells.place(row)} has a box that is turned by {text}, and tools differ in how they turn "
                    "one. Export the boxes as COCO or YOLO, or remove the column if they are upright."
                )

    def _refuse_points(self) -> None:
        """In x, y, width, height, the last two may be the image's."""
        some = np.arange(0, len(self.rows), len(self.rows) // _IMAGES_TRIED + 1)
        if CORNERS in self.box.conventions or not self.box.conventions or not len(some):
            return
        if self.numbers[:, :2].any() and all(self.size(self.rows[n])[::-1] == tuple(self.numbers[n, 2:]) for n in some):
            raise DataError(
                f"{self.cells.listed(self.box.columns[2:])} in {self.cells.table} give the size of the image, so its "
                "rows are points and not boxes. To predict a point, pass --task regress."
            )

    def _stated_sizes(self) -> Numbers | None:
        """(height, width) for each row, and 0 where it is blank. None if those columns repeat the box's size."""
        cells = self.cells
        if not (columns := size_columns({n: cells.name(n) for n in cells.columns if n not in self.box.columns})):
            return None
        pairs = enumerate(zip(*(cells.columns[column] for column in columns), strict=True))
        rows = [row for row, pair in pairs if MISSING.isdisjoint(map(str.casefold, pair))]
        sizes = np.zeros((len(self.keys), 2))
        sizes[rows] = read_numbers(cells.part(rows, columns)) if rows else 0
        given = sizes[self.rows, ::-1]
        for of_box in (self.numbers[:, 2:], self.numbers[:, 2:] - self.numbers[:, :2]):
            if self.numbers[:, :2].any() and (np.abs(given - of_box) <= 1).all():
                return None
        return sizes


def _refuse_class_folders(table: _Table, path: Path) -> None:
    """Classification sets such as GTSRB also give a box around each image's one object."""
    pairs = {(table.keys[row].rpartition("/")[0], name) for row, name in zip(table.rows, table.classes, strict=True)}
    folders = {folder.rpartition("/")[2] for folder, _ in pairs}
    is_sorted = len(pairs) == len(dict(pairs)) and len(folders) == len(set(table.classes)) > 1
    if is_sorted and len(set(table.keys)) == len(table.keys) and not all(map(is_plain_folder, folders)):
        raise DataError(
            f"{path} can be read in 2 ways: each class has a folder, and {table.cells.table.name} gives each image "
            "one box. Choose one: --task classify, or --task detect."
        )


def _box_columns(cells: Cells, *, is_told: bool) -> BoxColumns:
    names = {column: cells.name(column) for column in cells.columns}
    if found := box_columns(names):
        return found
    columns = [column for column, name in names.items() if name in UNNAMED]
    if not (columns := columns or (unnamed_columns(cells, is_asked=True) if is_told else [])):
        raise DataError(
            f"{cells.table} seems to hold boxes, but {cells.listed(names)} do not tell how. Call the columns xmin, "
            "ymin, xmax and ymax, or pass their order, as in --format boxes:xyxy or boxes:xywh. If they are no boxes, "
            "pass --format table."
        )
    told = re.search("cxcywh|xyxy|xywh|yxyx", " ".join(map(plain_name, cells.layout.header)))
    return BoxColumns(columns, (told[0],) if told else (CORNERS, FROM_CORNER, FROM_CENTRE))


def _settle_geometry(tables: list[_Table], chosen: set[str]) -> tuple[str, str]:
    """The unit and the convention, which all tables of a dataset share."""
    first, file = tables[0], tables[0].cells.table
    for table in tables:
        if table.box.conventions != first.box.conventions:
            raise DataError(f"{file} and {table.cells.table} give their boxes in different ways. Give them one header.")
    numbers = np.concatenate([table.numbers for table in tables])
    owners = [(table, row) for table in tables for row in table.rows]

    def sizes(positions: NDArray[np.intp]) -> Numbers:
        return np.array([table.size(row) for table, row in map(owners.__getitem__, positions)], float)

    # Label Studio's boxes are known by their rectanglelabels.
    names = [plain_name(first.cells.name(column)) for column in first.box.columns]
    is_percent = any(first.texts("rectanglelabels")) or all(name.endswith(("pct", "percent")) for name in names)
    unit = next(iter(chosen.intersection(UNITS)), None) or (PERCENT if is_percent else find_unit(numbers, sizes, file))
    if named := chosen.intersection(CONVENTIONS):
        return unit, named.pop()
    possible = first.box.conventions or (CORNERS,)
    # Hardly anyone writes a centre in pixels without saying so, and without a header RetinaNet's corners are usual.
    usual = [CORNERS, FROM_CORNER] if unit == PIXELS or is_percent else []
    usual = usual if first.cells.layout.has_header else [CORNERS]
    convention = find_convention(numbers / (100 if unit == PERCENT else 1), unit, sizes, possible, usual, file)
    if len(possible) > 1:
        log.info("%s: each box is read as %s, in %s.", file, CONVENTIONS[convention], unit)
    return unit, convention
