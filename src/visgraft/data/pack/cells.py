"""Each kind of target as the label cell of a pack."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from visgraft.core.sample import UNLABELLED
from visgraft.data.formats.tsv.labels import VALUES_KEY, VERIFIED_KEY
from visgraft.data.images.header import Size
from visgraft.data.targets.annotation import Annotation
from visgraft.data.targets.class_maps import ClassMap
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.values import Values

Objects = list[dict[str, object]]


def _class_objects(truth: ClassLabels, index: int) -> Objects:
    return [{"class": truth.text(index)}]


def _tag_objects(truth: Tags, index: int) -> Objects:
    return [{"class": truth.names[tag]} for tag in truth.of(index)]


def _value_objects(truth: Values, index: int) -> Objects:
    # JSON has the shortest text that reads back as the same float64.
    return [{VALUES_KEY: truth.rows([index])[0].tolist()}]


class Cell(NamedTuple):
    """How to write the target of a whole image, and the first version of the format that holds its kind."""

    objects: Callable[[Any, int], Objects]
    version: int


IMAGE_CELLS: dict[type, Cell] = {
    ClassLabels: Cell(_class_objects, 1),
    Tags: Cell(_tag_objects, 2),
    Values: Cell(_value_objects, 2),
}


def listed_classes(class_map: ClassMap, stated: Sequence[int]) -> list[int]:
    """The classes for a map's label. Those that its source has `stated` stay, so that the same images are held out."""
    return sorted({*np.unique(class_map).tolist(), *stated} - {UNLABELLED})


def box_cell(annotation: Annotation, size: Size, classes: list[str]) -> object:
    """The label of an image of `size` with these boxes."""
    # The shortest text that reads back as the same float32.
    rects = [[float(str(value)) for value in box] for box in annotation.boxes]
    objects = []
    for box, rect in enumerate(rects):
        item = {"class": classes[annotation.box_labels[box]], "rect": rect, "area": float(annotation.areas[box])}
        item |= {"iscrowd": 1} if annotation.crowd[box] else {}
        item |= {"diff": 1} if annotation.difficult[box] else {}
        item |= {} if annotation.spans is None else {"tokens_positive": annotation.spans[box]}
        objects.append(item)
    verified = {} if annotation.verified is None else {VERIFIED_KEY: annotation.verified._asdict()}
    if annotation.text is None:
        return {"objects": objects, **verified} if verified else objects
    # GLIP reads the fields after "objects".
    grounding = {"caption": annotation.text, "bboxes": rects, "tokens_positive": annotation.spans}
    return {"objects": objects, **grounding, **verified, "img_h": size[0], "img_w": size[1]}
