"""Boxes around the objects of each image, and how they are placed on the upright pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import DataError, first_few
from visgraft.core.sample import Sample
from visgraft.data.images.header import Size, stored_shape, turned_size
from visgraft.data.images.images import Images
from visgraft.data.splits import held_out
from visgraft.data.targets.annotation import Annotation, AnnotationTable
from visgraft.data.targets.box_checks import require_usable_boxes
from visgraft.data.targets.targets import Indices, Targets, named_counts, new_numbers

# Stored runs hold digests of exactly these, in this order.
_DIGESTED = ("boxes", "box_labels", "crowd", "difficult", "areas", "size", "text", "spans", "extras", "box_extras")
_NOTES = {
    "zero_area": "zero-area {boxes}, left out of the samples",
    "inverted": "{boxes} of negative width or height, left out of the samples; check the order of the coordinates",
    "out_of_range": "out-of-range {boxes}, clipped to the image",
    "crowd": "crowd {boxes}, left out of the samples",
    "normalised": "{boxes} and none past pixel 2, so they look normalised; boxes must be in pixels",
}


class Boxes(Targets):
    """A sample has the boxes to train on: upright, clipped, and without crowds or empty ones.

    Args:
        tables: Annotations, each table with the index into `names` of every box in it.
        chosen: The images, numbered straight through the tables. By default all.
    """

    task = "detect"
    noun = "boxes"

    def __init__(
        self,
        tables: Sequence[tuple[AnnotationTable, NDArray[np.int64]]],
        names: Sequence[str],
        chosen: Indices | None = None,
    ) -> None:
        self.names, self._tables = list(names), list(tables)
        self._firsts = np.cumsum([0, *(len(table) for table, _ in tables)])
        self._chosen = np.arange(self._firsts[-1]) if chosen is None else chosen

    @classmethod
    def from_table(cls, table: AnnotationTable, names: list[str], origin: str) -> Self:
        """From a table whose boxes name their classes. Messages say that `names` come from `origin`."""
        return cls([(table, table.names.numbered(names, origin))], names)

    def __len__(self) -> int:
        return len(self._chosen)

    def annotation(self, index: int) -> Annotation:
        """What the file says about an image, which is not read."""
        table, box_labels, row = self._locate(index)
        return table.annotation(row, box_labels)

    def stated_size(self, index: int) -> Size | None:
        """The (height, width) that the file gives for an image."""
        table, _, row = self._locate(index)
        return table.size(row)

    def keep_version(self, version: int) -> None:
        """Hold out and score as runs of this version do."""
        for table, _ in self._tables:
            table.version = version

    def as_scored(self, index: int, upright: Annotation) -> Annotation:
        """Version 1 clipped the truth, and a continued run compares its new scores with those that it has stored."""
        return upright.clipped() if self._locate(index)[0].version == 1 else upright

    def oddities(self) -> dict[str, Indices]:
        """For zero_area, inverted, out_of_range, crowd and normalised: the image index of each such box."""
        found = [(table.oddities(), len(table)) for table, _ in self._tables]
        counts = {kind: [np.bincount(each[kind], minlength=length) for each, length in found] for kind in _NOTES}
        return {kind: np.arange(len(self)).repeat(np.concatenate(counts[kind])[self._chosen]) for kind in _NOTES}

    def rows(self, indices: ArrayLike | None = None) -> None:
        return None

    def attach(self, index: int, sample: Sample, images: Images) -> Sample:
        annotation, size = self.annotation(index), sample.image.shape[:2]
        if annotation.size not in (None, size):
            # Only the file can tell whether its pixels were turned, and which way.
            location = images.location(index)
            shape = stored_shape(images.encoded(index), location, images.pixel_rules)
            annotation = _upright(annotation, *shape, location, images.source)
            if annotation.size != size:
                raise DataError(f"the pixels given for {location} are not its own. Decode it at full size.")
        annotation = annotation.in_pixels(size)
        sample = replace(
            sample, boxes=annotation.boxes, box_labels=annotation.box_labels, text=annotation.text,
            spans=annotation.spans, extras=annotation.extras, box_extras=annotation.box_extras,
        )  # fmt: skip
        return trainable_boxes(sample, ignored=annotation.crowd)

    def reattach(self, index: int, sample: Sample, images: Images, old_names: Sequence[str]) -> Sample:
        # A user's dataset may give other boxes with each reading, so those of the sample stay.
        assert sample.box_labels is not None
        return replace(sample, box_labels=new_numbers([old_names[label] for label in sample.box_labels], self.names))

    def select(self, indices: Indices) -> Self:
        return type(self)(self._tables, self.names, self._chosen[indices])

    def renamed(self, names: Sequence[str]) -> Self:
        numbers = new_numbers(self.names, names)
        return type(self)([(table, numbers[box_labels]) for table, box_labels in self._tables], names, self._chosen)

    def join(self, others: Sequence[Self]) -> Self:
        parts = [self, *others]
        firsts = np.cumsum([0, *(part._firsts[-1] for part in parts[:-1])])
        chosen = np.concatenate([part._chosen + first for part, first in zip(parts, firsts, strict=True)])
        return type(self)([table for part in parts for table in part._tables], self.names, chosen)

    def counts(self) -> dict[str, int]:
        """The number of boxes of each class that has any."""
        found = [box_labels[chosen] for (_, box_labels), chosen in zip(self._tables, self._boxes(), strict=True)]
        return named_counts(np.concatenate(found), self.names)

    def memberships(self) -> tuple[Indices, NDArray[np.int64]]:
        with_boxes = np.flatnonzero(list(map(self._has_a_box, range(len(self)))))
        return with_boxes, np.zeros(len(with_boxes), np.int64)

    def held_out(self, keys: Iterable[str], fraction: float) -> NDArray[np.bool_]:
        """The captions of a photo, whose keys are PHOTO#ID, all go by the first of those keys."""
        keys = list(keys)
        photos = {}
        for index in (index for index, key in enumerate(keys) if "#" in key):
            table, _, row = self._locate(index)
            if table.version > 1 and table.has_caption(row):
                photos[keys[index]] = keys[index].rpartition("#")[0]
        firsts = {photos[key]: key for key in sorted(photos, reverse=True)}
        keys = [firsts[photos[key]] if key in photos else key for key in keys]
        held = super().held_out(keys, fraction)
        if all(any(map(self._has_a_box, np.flatnonzero(side).tolist())) for side in (held, ~held)):
            return held
        # Where few images have any, chance can put them all on one side.
        return held_out(keys, list(map(self._has_a_box, range(len(self)))), fraction)

    def _has_a_box(self, index: int) -> bool:
        return len(self.annotation(index).boxes) > 0

    def training_notes(self, images: Images) -> list[str]:
        if not any(table.has_caption(row) for table, _, row in map(self._locate, range(len(self)))):
            return []
        return [
            f"{images.source} is grounding data, and a detector cannot use its captions. It would take all that a "
            "caption does not name for background. Train a model that reads text in a loop of your own."
        ]

    def image_digest(self, index: int) -> bytes:
        annotation = self.annotation(index)
        values = [getattr(annotation, name) for name in _DIGESTED]
        return repr([value.tolist() if isinstance(value, np.ndarray) else value for value in values]).encode()

    def image_stamps(self) -> NDArray[np.uint64]:
        return np.concatenate([table.stamps(box_labels) for table, box_labels in self._tables])[self._chosen]

    def notes(self, images: Images) -> list[str]:
        lines = []
        for kind, indices in self.oddities().items():
            if len(indices):
                samples = np.unique(indices)
                keys = first_few(images.key(int(index)) for index in samples[:3])
                more = f" and {len(samples) - 3} more" if len(samples) > 3 else ""
                what = _NOTES[kind].format(boxes="box" if len(indices) == 1 else "boxes")
                lines.append(f"{images.source}: {len(indices)} {what} (in {keys}{more}).")
        return lines

    def check(self, images: Images) -> None:
        require_usable_boxes(
            zip((table for table, _ in self._tables), self._boxes(), strict=True), len(self), images.source
        )

    def _boxes(self) -> list[Indices]:
        """For each table, which of its boxes are in these images."""
        times = np.split(np.bincount(self._chosen, minlength=self._firsts[-1]), self._firsts[1:-1])
        return [
            np.arange(len(labels)).repeat(each[table.owners()])
            for (table, labels), each in zip(self._tables, times, strict=True)
        ]

    def _locate(self, index: int) -> tuple[AnnotationTable, NDArray[np.int64], int]:
        row = self._chosen.item(index)
        part = int(self._firsts.searchsorted(row, "right")) - 1
        return *self._tables[part], row - self._firsts.item(part)


class _Annotated(Protocol):
    source: str

    def location(self, index: int) -> str: ...

    def annotation(self, index: int) -> Annotation: ...


def trainable_boxes(sample: Sample, ignored: NDArray[np.bool_] | None = None) -> Sample:
    """The sample with its boxes clipped to the image, and without those that are then empty or `ignored`."""
    assert sample.boxes is not None
    boxes = sample.boxes.clip(0, np.array(sample.image.shape[1::-1] * 2, np.float32))
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return replace(sample, boxes=boxes).keep_boxes(kept if ignored is None else kept & ~ignored)


def upright_annotation(dataset: _Annotated, index: int, stored_size: Size, orientation: int) -> Annotation:
    """A sample's annotation on the upright image, given the (height, width) and EXIF orientation in its file.

    The stated size tells whether the boxes were drawn on the upright photo or on the pixels as stored.
    Where it fits both, or is not stated, they are taken as upright. Where it fits neither, this raises.
    """
    return _upright(dataset.annotation(index), stored_size, orientation, dataset.location(index), dataset.source)


def _upright(annotation: Annotation, stored_size: Size, orientation: int, location: str, source: str) -> Annotation:
    upright_size = turned_size(stored_size, orientation)
    if annotation.size in (None, upright_size):
        return annotation.in_pixels(upright_size)
    if annotation.size == stored_size:
        return replace(annotation, size=upright_size, boxes=_turn_boxes(annotation.boxes, stored_size, orientation))
    stated, actual = (f"{width} x {height}" for height, width in (annotation.size, upright_size))
    raise DataError(
        f"{location} is {actual} pixels, but {source} states {stated}, so its boxes would land "
        "in the wrong place. Use the image that was annotated, or correct the stated size and the boxes."
    )


def _turn_boxes(boxes: NDArray[np.float32], stored_size: Size, orientation: int) -> NDArray[np.float32]:
    """Move boxes as the EXIF orientations 5 to 8 move pixels: a transposition, then flips."""
    width, height = stored_size
    turned = boxes[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        turned[:, [0, 2]] = width - turned[:, [2, 0]]
    if orientation in (7, 8):
        turned[:, [1, 3]] = height - turned[:, [3, 1]]
    return turned
