"""A user's own map-style dataset whose items are Samples or (image, mask), seen as one of ours."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from visgraft.core.console import progress
from visgraft.core.errors import DataError
from visgraft.core.item_draws import drawing
from visgraft.core.pixel_rules import DEFAULT_RULES, PixelRules
from visgraft.core.sample import Pixels, Sample, box_count
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.in_memory.given import Given, as_given, as_tag_numbers, numbered_classes
from visgraft.data.formats.in_memory.maps import GivenMaps, as_map_sample, map_values
from visgraft.data.formats.in_memory.pairs import AdaptedDataset, own_class_names, read_item
from visgraft.data.images.pixels import as_pixels
from visgraft.data.targets.annotation import AnnotationTable
from visgraft.data.targets.boxes import Boxes, trainable_boxes
from visgraft.data.targets.class_maps import ClassMap, ClassMaps

# The field of a Sample that holds the targets of each task.
_FIELDS = {"detect": "boxes", "classify": "label", "multilabel": "tags", "regress": "values", "segment": "class_map"}


def adapt(items: Any, options: DataOptions) -> AdaptedDataset:
    """Wrap a map-style dataset, whichever kind of item it has."""
    with drawing():
        has_samples = len(items) and isinstance(as_map_sample(read_item(items, 0), 0), Sample)
    return (AdaptedSamples if has_samples else AdaptedDataset)(items, options)


class AdaptedSamples(AdaptedDataset):
    """Every item is read once on opening, for its key, size and target. Its pixels are never cached."""

    def _open(self, options: DataOptions) -> None:
        self._keys: list[str] = []
        self._sizes = np.zeros((len(self), 2), np.int64)
        self._table, self._maps = AnnotationTable(), GivenMaps(self._map_values, self.location)
        first_fields = _filled_fields(self._read(0, DEFAULT_RULES))
        self._field = self._choose_field(first_fields, options.task)
        given, box_labels = [], []
        with progress("Reading labels", len(self)) as advance:
            for index in range(len(self)):
                sample = self._read(index, DEFAULT_RULES)
                self._require_same(_filled_fields(sample), first_fields, index)
                self._keys.append(str(sample.key))
                self._sizes[index] = sample.image.shape[:2]
                if self._field == "boxes":
                    box_labels.append(np.asarray(sample.box_labels))
                    self._add_boxes(sample, sample.boxes, self.location(index))
                elif self._field == "class_map" and sample.class_map is not None:
                    self._maps.add(sample.class_map)
                elif self._field:
                    given.append(self._target(sample, index))
                advance()
        self.classes = []
        if box_labels:
            extremes = [(each.min(initial=0), each.max(initial=0)) for each in box_labels]
            self.classes = numbered_classes(extremes, self, own_class_names(self._items))
            self.truth = Boxes([(self._table, np.concatenate(box_labels))], self.classes)
            self.notes = self.truth.notes(self)
        elif self._field == "class_map":
            self.classes = self._maps.settle(own_class_names(self._items), options)
            self.truth = ClassMaps.of(self._maps, self.classes)
        elif given:
            # A label may turn out to be of any kind, as in a pair.
            task = next(task for task, field in _FIELDS.items() if field == self._field)
            self._set_targets(given, options if self._field == "label" else replace(options, task=task))

    def _choose_field(self, fields: list[str], task: str | None) -> str | None:
        if _FIELDS.get(task or "") in fields:
            return _FIELDS[task or ""]
        if len(fields) > 1 and "boxes" not in fields:
            tasks = " or ".join(f"task={task!r}" for task, field in _FIELDS.items() if field in fields)
            raise DataError(f"the Samples of {self.source} have {' and '.join(fields)}. Choose with {tasks}.")
        return fields[0] if fields else None

    def _target(self, sample: Sample, index: int) -> Given:
        given = as_given(getattr(sample, self._field or ""), self.location(index))
        return as_tag_numbers(given) if self._field == "tags" else given

    def key(self, index: int) -> str:
        return self._keys[index]

    def original(self, index: int) -> object:
        return as_map_sample(read_item(self._items, index), index).image

    def image(self, index: int, min_side: int | None = None) -> Pixels:
        return self[index].image

    def fetch(self, index: int, min_side: int | None) -> Callable[[], Pixels]:
        return self.image(index).view

    def image_size(self, index: int) -> tuple[int, int]:
        height, width = self._sizes[index].tolist()
        return height, width

    def sample(self, index: int, image: Pixels) -> Sample:
        return replace(self[index], image=image)

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        sample = self._read(index, self.pixel_rules)
        if self._field == "class_map" and sample.class_map is not None:
            class_map = self._maps.numbered(sample.class_map, index)
            return Sample(sample.key, sample.image, extras=sample.extras, class_map=class_map)
        sample = replace(sample, class_map=None)
        if self._field == "boxes":
            return trainable_boxes(sample)
        if self.truth is None:
            return sample
        self._check_label(index, self._target(sample, index))
        return self.truth.attach(index, replace(sample, label=None, tags=None, values=None), self)

    def _map_values(self, index: int) -> ClassMap:
        if (values := self._read(index, self.pixel_rules).class_map) is None:
            raise DataError(f"{self.location(index)} has no mask, but had one when the dataset was opened.")
        return values

    def _read(self, index: int, rules: PixelRules) -> Sample:
        """The item, with the types that `Sample` promises."""
        item, place = as_map_sample(read_item(self._items, index), index), self.location(index)
        if not isinstance(item, Sample):
            raise DataError(
                f"{place} is a {type(item).__name__}, but item 0 is a Sample or has a mask. Return Samples throughout."
            )
        sample = replace(item, key=str(item.key), image=as_pixels(item.image, place, rules=rules))
        if sample.boxes is not None:
            sample = _with_box_arrays(sample, place)
        if sample.class_map is not None:
            sample = replace(sample, class_map=map_values(sample.class_map, sample.image.shape[:2], place))
        box_count(sample)
        return sample

    def _require_same(self, fields: list[str], first_fields: list[str], index: int) -> None:
        for name in sorted(set(fields) ^ set(first_fields)):
            raise DataError(
                f"of items 0 and {index} of {self.source}, only one has {'a label' if name == 'label' else name}. Give "
                "every item the same fields; an image without objects has boxes of shape (0, 4), or the tags []."
            )

    def _add_boxes(self, sample: Sample, boxes: Any, place: str) -> None:
        height, width, _ = sample.image.shape
        self._table.add_image(place, height, width, sample.text)
        for position, box in enumerate(boxes.tolist()):
            # The table's own class names are not used: the labels are numbers already.
            self._table.add_box(place, "object", box, spans=sample.spans[position] if sample.spans else None)


def _filled_fields(sample: Sample) -> list[str]:
    return [field for field in _FIELDS.values() if getattr(sample, field) is not None]


def _with_box_arrays(sample: Sample, place: str) -> Sample:
    try:
        boxes = np.asarray(sample.boxes, np.float32)
        labels = np.zeros(len(boxes), np.int64) if sample.box_labels is None else np.asarray(sample.box_labels)
        masks = None if sample.masks is None else np.asarray(sample.masks, bool)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"the boxes, box_labels or masks of {place} are not arrays of numbers: {error}") from error
    if boxes.size and boxes.shape[1:] != (4,):
        raise DataError(f"{place} has boxes of shape {boxes.shape}. Give (count, 4): x1, y1, x2, y2 in pixels.")
    if labels.size and (labels.ndim != 1 or labels.dtype.kind not in "iu"):
        raise DataError(f"{place} has the box_labels {sample.box_labels!r:.80}. Give one class number a box.")
    size = sample.image.shape[:2]
    if masks is not None and masks.size and masks.shape[1:] != size:
        raise DataError(
            f"{place} has masks of shape {masks.shape} for an image of {size}. Give (count, height, width)."
        )
    masks = None if masks is None else masks.reshape(-1, *size)
    return replace(sample, boxes=boxes.reshape(-1, 4), box_labels=labels.astype(np.int64).reshape(-1), masks=masks)
