"""The label and hw cells of a TSV dataset, in the spellings that its tools use."""

import json
import reprlib
from array import array
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from visgraft.core.errors import DataError
from visgraft.data.formats.tsv.maps import MAP_KEY, PackedMaps
from visgraft.data.formats.tsv.rows import TsvRows
from visgraft.data.targets.annotation import AnnotationTable, Verified, is_set
from visgraft.data.targets.class_column import ClassColumn
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets
from visgraft.data.targets.values import LARGEST_VALUE, Values, unnamed_targets

# The one class of GLIP's grounding labels, whose boxes are named by the caption alone.
_ANY_OBJECT = "object"
_CELLS_REMEMBERED = 100_000
# Where a pack keeps a sample's further fields. Other tools ignore these keys.
EXTRAS_KEY, BOX_EXTRAS_KEY = "visgraft_extras", "visgraft_box_extras"
VERIFIED_KEY = "visgraft_verified"
VALUES_KEY = "values"


@dataclass
class ImageLabels:
    """Labels of whole images. `lengths` has the number of `names` of each. The others are whole, or empty."""

    has_tags: bool
    names: ClassColumn = field(default_factory=ClassColumn)
    lengths: "array[int]" = field(default_factory=lambda: array("i"))
    values: list[list[float]] = field(default_factory=list)
    captions: list[str | None] = field(default_factory=list)
    extras: dict[int, str] = field(default_factory=dict)  # As JSON, by sample index.
    maps: list[str] = field(default_factory=list)  # Their digests.

    def targets(self, rows: TsvRows, classes: list[str], origin: str) -> Targets | None:
        """`classes` are those of all splits, which messages say come from `origin`."""
        if self.values:
            width = len(self.values[0])
            if classes and len(classes) != width:
                raise DataError(f"{origin} names {len(classes)} targets, but each row has {width}. Name each once.")
            return Values(self.values, classes or unnamed_targets(width))
        numbers = self.names.numbered(classes, origin)
        if self.maps:
            return ClassMaps.of(PackedMaps(rows, np.array(self.lengths), numbers, self.maps), classes)
        if self.has_tags:
            return Tags(self.lengths, numbers, classes)
        return ClassLabels(numbers, classes) if len(numbers) else None


def read_image_labels(
    rows: TsvRows, labelmap: dict[int, str], stated_task: str | None, task: str | None
) -> ImageLabels | None:
    """Read each image's class, tags, values, caption or mask. Return None on meeting a box.

    Several classes are tags only if the dataset or the user says so: they may be boxes under an unknown key.
    """
    labels, files, naming = ImageLabels(stated_task == Tags.task), rows.label_files(), _Naming(labelmap)
    allows_tags = Tags.task in (stated_task, task)
    codes: dict[str, list[int]] = {}
    unlabelled = problem = None
    for index, (_, cell) in enumerate(rows.second_cells(files) if files else ()):
        if cell in codes:  # Most cells repeat an earlier one, and need no parsing.
            labels.names.codes.extend(codes[cell])
            labels.lengths.append(len(codes[cell]))
            continue
        place = rows.place(files, index)
        record = _parse(cell, place)
        objects = record["objects"]
        if "bboxes" in record or BOX_EXTRAS_KEY in record or any("rect" in item for item in objects):
            return None
        names = list(dict.fromkeys(naming.name(item, place) for item in objects if "class" in item))
        labels.names.codes.extend(own_codes := [labels.names.code(name, place) for name in names])
        labels.lengths.append(len(names))
        if digest := record.get(MAP_KEY):
            labels.maps.append(str(digest))
        elif not names and objects and VALUES_KEY in objects[0]:
            labels.values.append(_checked_values(objects[0][VALUES_KEY], labels.values, place))
        elif len(names) > 1 and not allows_tags:
            problem = problem or f"{place} has {len(names)} classes and no boxes. For tags, pass --task multilabel."
        elif not names:
            unlabelled = unlabelled or place
            if objects and record.get("caption") is None:
                problem = problem or f'{place}: the label has no "class", "rect" or "caption". Rename its fields.'
        if extras := _mapping(record, EXTRAS_KEY, place):
            labels.extras[index] = json.dumps(extras)
        if (caption := record.get("caption")) is not None:
            labels.captions += [*repeat(None, index - len(labels.captions)), str(caption)]
        elif names and not extras and not digest and len(codes) < _CELLS_REMEMBERED:
            codes[cell] = own_codes
    if labels.maps and len(labels.maps) < len(rows):
        problem = f"{rows.source} has masks in only {len(labels.maps)} of its {len(rows)} rows. Pack the data again."
    if labels.values and len(labels.values) < len(rows):
        place = unlabelled or next(iter(labels.names.first_places.values()))
        problem = problem or f'{place}: the "{VALUES_KEY}" are missing, though other rows have them. Add them.'
    if unlabelled and labels.names.codes and not allows_tags:
        problem = problem or f"{unlabelled} has no class, though other rows do. Label or remove the row."
    if problem:
        raise DataError(problem)
    labels.has_tags |= allows_tags and bool(labels.names.codes)
    if labels.captions:
        labels.captions += repeat(None, len(rows) - len(labels.captions))
    return labels


def _checked_values(values: object, earlier: list[list[float]], place: str) -> list[float]:
    numbers = values if isinstance(values, list) else []
    are_finite = all(type(value) in (int, float) and abs(value) <= LARGEST_VALUE for value in numbers)
    if numbers and are_finite and len(numbers) == len(earlier[0] if earlier else numbers):
        return numbers
    raise DataError(
        f'{place}: the "{VALUES_KEY}" are {reprlib.repr(values)}. Give a list with a finite number for each target.'
    )


def read_box_labels(rows: TsvRows, labelmap: dict[int, str]) -> tuple[AnnotationTable, int]:
    """Read the boxes of each image. Also return the number of labels that were left out for having no box."""
    table, files, naming = AnnotationTable(), rows.label_files(), _Naming(labelmap)
    size_cells = rows.size_cells() if rows.sizes else None
    tags = 0
    for index, (_, cell) in enumerate(rows.second_cells(files)):
        place = rows.place(files, index)
        if not cell:
            raise DataError(f"{place} is short: its label is empty. Write [] for an image without objects.")
        record = _parse(cell, place)
        size_place, size = place, (record.get("img_h"), record.get("img_w"))
        if size_cells is not None:
            size_place = rows.place(rows.sizes, index)
            from_file = _parse_size(next(size_cells), size_place)
            size = size if all(size) else from_file
        if not isinstance(caption := record.get("caption"), str | None):
            raise DataError(f"{place}: the caption is {reprlib.repr(caption)}. It must be text.")
        extras, box_extras = (_mapping(record, key, place) for key in (EXTRAS_KEY, BOX_EXTRAS_KEY))
        table.add_image(size_place, *size, text=caption, extras=extras, box_extras=box_extras)
        if verified := _mapping(record, VERIFIED_KEY, place):
            lists = [verified.get(name) for name in Verified._fields]
            table.verified[index] = Verified(
                *(tuple(map(str, each)) if isinstance(each, list) else () for each in lists)
            )
        boxes = [item for item in record["objects"] if "rect" in item]
        tags += sum("class" in item and "rect" not in item for item in record["objects"])
        for item in boxes or _grounding_objects(record, place):
            table.add_box(
                place,
                naming.name(item, place),
                item["rect"],
                crowd=is_set(item.get("iscrowd")) or is_set(item.get("IsGroupOf")),
                difficult=is_set(item.get("diff")) or is_set(item.get("difficult")),
                area=item.get("area"),
                spans=item.get("tokens_positive"),
            )
    return table, tags


class _Naming:
    """A class is given by its name, or by its number in the labelmap."""

    def __init__(self, labelmap: dict[int, str]) -> None:
        self._names = {str(number): name for number, name in labelmap.items()}
        # With names such as "1" to "9", an unknown "0" must not pass for the first of them.
        if any(name.isdigit() for name in labelmap.values()):
            self._names = {}

    def name(self, item: dict[str, Any], place: str) -> str:
        value = item.get("class")
        if not isinstance(value, str | int) or value == "":
            raise DataError(f'{place}: the "class" is {reprlib.repr(value)}. It must be a name or a number.')
        return self._names.get(str(value), str(value))


def _parse(cell: str, place: str) -> dict[str, Any]:
    """Any label as a mapping with a list of "objects"."""
    if not cell.startswith(("[", "{", '"')):
        return {"objects": [{"class": cell}] if cell else []}
    value = _load_json(cell, place)
    if not isinstance(value, dict):
        value = {"objects": value if isinstance(value, list) else [value]}
    objects = value.get("objects", [] if "bboxes" in value or not value else [value])
    if not isinstance(objects, list):
        raise DataError(f'{place}: "objects" is {reprlib.repr(objects)}. It must be a list.')
    objects = [item if isinstance(item, dict) else {"class": item} for item in objects]
    captions = (item["caption"] for item in objects if "caption" in item and "rect" not in item)
    return {"caption": next(captions, None), **value, "objects": objects}


def _mapping(record: dict[str, Any], key: str, place: str) -> dict[str, Any]:
    if not isinstance(value := record.get(key, {}), dict):
        raise DataError(f'{place}: "{key}" is {reprlib.repr(value)}. It must map names to values.')
    return value


def _grounding_objects(record: dict[str, Any], place: str) -> list[dict[str, Any]]:
    boxes = record.get("bboxes", [])
    if not boxes:
        return []
    spans = record.get("tokens_positive", [None] * len(boxes) if isinstance(boxes, list) else None)
    if not (isinstance(boxes, list) and isinstance(spans, list) and len(boxes) == len(spans)):
        raise DataError(f'{place}: "bboxes" and "tokens_positive" must be lists with one entry a box. Mend the row.')
    return [{"class": _ANY_OBJECT, "rect": box, "tokens_positive": spans[n]} for n, box in enumerate(boxes)]


def _parse_size(cell: str, place: str) -> tuple[Any, Any]:
    if cell.startswith(("[", "{")):
        value = _load_json(cell, place)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, dict) and "height" in value and "width" in value:
            return value["height"], value["width"]
    elif len(words := cell.split()) == 2:
        return words[0], words[1]
    raise DataError(f'{place}: {cell[:80]!r} is not a size. Write [{{"height": 480, "width": 640}}] or 480 640.')


def _load_json(cell: str, place: str) -> Any:
    try:
        # Excel and the csv module put a cell with quotes in quotes, and double those inside.
        quoted = cell.startswith(('"[', '"{')) and cell.endswith('"') and '\\"' not in cell[:20]
        return json.loads(cell[1:-1].replace('""', '"') if quoted else cell)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise DataError(f"{place}: {reprlib.repr(cell)} is not valid JSON ({cause}). Mend or remove the row.") from None
