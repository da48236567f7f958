"""Datasets whose images have boxes, and how boxes are placed on the upright pixels."""

import os
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError, first_few
from visgraft.core.sample import Pixels, Sample
from visgraft.data.dataset import Dataset
from visgraft.data.formats.tsv.lineidx_check import file_state
from visgraft.data.images.decode import decode_stored, read_encoded, turn_upright
from visgraft.data.images.header import jpeg_file_size, stored_shape, turned_size
from visgraft.data.targets.annotation import Annotation, AnnotationTable, Size

_NOTES = {
    "zero_area": "zero-area {boxes}, left out of the samples",
    "inverted": "{boxes} of negative width or height, left out of the samples; check the order of the coordinates",
    "out_of_range": "out-of-range {boxes}, clipped to the image",
    "crowd": "crowd {boxes}, left out of the samples",
    "normalised": "{boxes} and none past pixel 2, so they look normalised; boxes must be in pixels",
}


class BoxDataset(Dataset):
    """Images with boxes. A sample has the boxes to train on: upright, clipped, and without crowds or empty ones."""

    def __init__(self, source: str, table: AnnotationTable, classes: list[str], classes_origin: str) -> None:
        self.source = source
        self.classes = classes
        self._table = table
        self._box_labels = table.names.numbered(classes, classes_origin)
        self.notes = describe_oddities(self, self.oddities)

    def __len__(self) -> int:
        return len(self._table)

    def annotation(self, index: int) -> Annotation:
        """What the file says about a sample. The image is not read."""
        return self._table.annotation(range(len(self))[index], self._box_labels)

    @cached_property
    def oddities(self) -> dict[str, NDArray[np.intp]]:
        """For zero_area, inverted, out_of_range, crowd and normalised: the sample index of each such box."""
        return self._table.oddities()

    def image_size(self, index: int) -> Size:
        # Where images are rows of a larger file, the header costs as much as the whole row.
        return self._table.size(range(len(self))[index]) or super().image_size(index)

    def sample(self, index: int, image: Pixels) -> Sample:
        annotation = self.annotation(index)
        if annotation.size not in (None, image.shape[:2]):
            # Only the file can tell whether its pixels were turned, and which way.
            annotation = upright_annotation(self, index, *stored_shape(self.encoded(index), self.location(index)))
            if annotation.size != image.shape[:2]:
                raise DataError(f"the pixels given for {self.location(index)} are not its own. Decode it at full size.")
        return self._sample(index, image, annotation)

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        stored, orientation = decode_stored(self.encoded(index), self.location(index))
        annotation = upright_annotation(self, index, (stored.shape[0], stored.shape[1]), orientation)
        return self._sample(index, turn_upright(stored, orientation), annotation)

    def _sample(self, index: int, image: Pixels, annotation: Annotation) -> Sample:
        sample = Sample(
            self.key(index),
            image,
            boxes=annotation.boxes,
            box_labels=annotation.box_labels,
            text=annotation.text,
            spans=annotation.spans,
            extras=annotation.extras,
            box_extras=annotation.box_extras,
        )
        return trainable_boxes(sample, ignored=annotation.crowd)


class BoxFileDataset(BoxDataset):
    """A box dataset with one file an image. Subclasses set `_folder` and `_files`, relative to it, first."""

    _folder: str
    _files: list[str]

    def key(self, index: int) -> str:
        return self._files[index]

    def location(self, index: int) -> str:
        return os.path.join(self._folder, self._files[index])  # noqa: PTH118 - a Path costs as much as the read

    def encoded(self, index: int) -> bytes:
        try:
            return read_encoded(self.location(index))
        except DataError as error:
            raise DataError(f"{self.source}, image {index + 1}: {error}") from error

    def image_size(self, index: int) -> Size:
        return jpeg_file_size(self.location(index)) or Dataset.image_size(self, index)

    def stamp(self, index: int) -> int | None:
        try:
            status = os.stat(self.location(index))  # noqa: PTH116
        except OSError:
            return None
        return hash(file_state(status)) & (2**63 - 1)


def trainable_boxes(sample: Sample, ignored: NDArray[np.bool_] | None = None) -> Sample:
    """The sample with its boxes clipped to the image, and without those that are then empty or `ignored`."""
    assert sample.boxes is not None
    boxes = sample.boxes.clip(0, np.array(sample.image.shape[1::-1] * 2, np.float32))
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return replace(sample, boxes=boxes).keep_boxes(kept if ignored is None else kept & ~ignored)


def describe_oddities(dataset: Dataset, oddities: dict[str, NDArray[np.intp]]) -> list[str]:
    """A line for each kind of oddity that the dataset has, with its count and the first samples."""
    lines = []
    for kind, indices in oddities.items():
        if len(indices):
            samples = np.unique(indices)
            keys = first_few(dataset.key(int(index)) for index in samples[:3])
            more = f" and {len(samples) - 3} more" if len(samples) > 3 else ""
            what = _NOTES[kind].format(boxes="box" if len(indices) == 1 else "boxes")
            lines.append(f"{dataset.source}: {len(indices)} {what} (in {keys}{more}).")
    return lines


def upright_annotation(dataset: Dataset, index: int, stored_size: Size, orientation: int) -> Annotation:
    """A sample's annotation on the upright image, given the (height, width) and EXIF orientation in its file.

    The stated size tells whether the boxes were drawn on the upright photo or on the pixels as stored.
    Where it fits both, or is not stated, they are taken as upright. Where it fits neither, this raises.
    """
    annotation = dataset.annotation(index)
    upright_size = turned_size(stored_size, orientation)
    if annotation.size in (None, upright_size):
        return replace(annotation, size=upright_size)
    if annotation.size == stored_size:
        return replace(annotation, size=upright_size, boxes=_turn_boxes(annotation.boxes, stored_size, orientation))
    stated, actual = (f"{width} x {height}" for height, width in (annotation.size, upright_size))
    raise DataError(
        f"{dataset.location(index)} is {actual} pixels, but {dataset.source} states {stated}, so its boxes would land "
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
