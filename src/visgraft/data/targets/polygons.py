"""Class maps that are painted from the outlines of objects."""

from collections.abc import Iterator, Sequence
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError, first_few
from visgraft.core.figures import counted
from visgraft.core.sample import UNLABELLED
from visgraft.data.images.decode import MAX_PIXELS, turned
from visgraft.data.images.header import Size, stored_shape, turned_size
from visgraft.data.images.images import Images
from visgraft.data.targets.annotation import Annotation, AnnotationTable
from visgraft.data.targets.class_maps import ClassMap, ClassMaps, MapSource
from visgraft.data.targets.outlines import Outlines, Runs, box_outline, edge_length, outline_runs, stated_size
from visgraft.data.targets.targets import new_numbers

BACKGROUND = "background"
# pycocotools takes 80 bytes for each pixel of a polygon's edge.
MAX_EDGE_PIXELS = 10_000_000


def is_background(name: str) -> bool:
    """labelme writes `_background_`, and torchvision `__background__`."""
    return name.strip("_ ").casefold() == BACKGROUND


def outlines_note(source: object) -> str:
    return f"{source} has outlines of objects, and only their boxes are used. For masks, pass --task {ClassMaps.task}."


def map_classes(classes: Sequence[str], known: Sequence[str]) -> list[str]:
    """The objects' `classes` after the background, which is spelt as a model has `known` it."""
    return [next(filter(is_background, known), BACKGROUND), *(name for name in classes if not is_background(name))]


def require_outlines(splits: Sequence[Outlines], source: object, remedy: str) -> None:
    if not any(each.are_drawn().any() for each in splits):
        raise DataError(
            f"{source} has no outline of any object, so it gives no masks. {remedy} To train on its boxes, leave "
            "--task out."
        )


class OutlineMaps(MapSource):
    """Smaller objects lie on larger ones. Crowds, and the boxes of objects without an outline, are unlabelled.

    Args:
        outlines: One for each box of `table`.
        labels: The class of each box, where 0 is the background.
    """

    def __init__(self, images: Images, table: AnnotationTable, outlines: Outlines, labels: NDArray[np.int64]) -> None:
        self._images, self._table, self._outlines = images, table, outlines
        self._labels = np.where(outlines.are_drawn() & ~outlines.are_crowds(), labels, UNLABELLED)
        self._starts = table.owners().searchsorted(np.arange(len(table) + 1))

    def __len__(self) -> int:
        return len(self._table)

    def classes(self, index: int) -> NDArray[np.int64]:
        return np.append(0, self._labels[self._starts[index] : self._starts[index + 1]])

    def digest(self, index: int) -> bytes:
        annotation = self._table.annotation(index, self._labels)
        digest = sha256(repr((annotation.size, annotation.in_shares)).encode())
        for outline in self._own(index, annotation):
            digest.update(sha256(outline).digest())
        return digest.digest()

    def read(self, index: int) -> ClassMap:
        annotation, location = self._table.annotation(index, self._labels), self._images.location(index)
        outlines = list(self._own(index, annotation))
        size, orientation = self._canvas(index, [annotation.size, *map(stated_size, outlines)])
        scale = size[::-1] if annotation.in_shares else (1, 1)
        if sum(edge_length(outline, scale) for outline in outlines) > MAX_EDGE_PIXELS:
            raise DataError(
                f"the polygons that {self._images.source} gives for {location} have edges of over "
                f"{MAX_EDGE_PIXELS:,} pixels in all, which is the limit. Correct their points, or tile the image."
            )
        shapes = [outline_runs(outline, size, scale) for outline in outlines]
        areas = np.array([sum(int(runs[1::2].sum()) for runs in parts) for parts in shapes])
        columns = np.zeros(size[0] * size[1], np.int16)
        for number in np.argsort(-areas, kind="stable").tolist():
            for runs in shapes[number]:
                _paint(columns, runs, int(annotation.box_labels[number]))
        return np.ascontiguousarray(turned(columns.reshape(size[::-1]).T, orientation))

    def notes(self) -> list[str]:
        """What is unlabelled, and why."""
        are_drawn, owners, lines = self._outlines.are_drawn(), self._table.owners(), []
        for chosen, noun, what in (
            (~are_drawn, "object", " with a box but no outline, unlabelled within that box"),
            (are_drawn & self._outlines.are_crowds(), "crowd", ", unlabelled in the masks"),
        ):
            if chosen.any():
                keys = first_few(self._images.key_list(np.unique(owners[chosen])), 3)
                lines.append(f"{self._images.source}: {counted(int(chosen.sum()), noun)}{what} (in {keys}).")
        return lines

    def _own(self, index: int, annotation: Annotation) -> Iterator[bytes]:
        for number, box in enumerate(annotation.boxes.tolist(), int(self._starts[index])):
            yield self._outlines[number] or box_outline(box)

    def _canvas(self, index: int, stated: Sequence[Size | None]) -> tuple[Size, int]:
        """The size of the pixels that the outlines were drawn on, and the orientation that turns those upright."""
        location = self._images.location(index)
        stored, orientation = stored_shape(self._images.encoded(index), location)
        upright, sizes = turned_size(stored, orientation), set(filter(None, stated))
        if stored[0] * stored[1] > MAX_PIXELS:
            raise DataError(f"{location} is past the limit of {MAX_PIXELS:,} pixels. Downsize or remove it.")
        if sizes <= {upright}:
            return upright, 1
        if sizes == {stored}:
            return stored, orientation
        actual, *others = (f"{width} x {height}" for height, width in (upright, *sorted(sizes - {upright})))
        raise DataError(
            f"{location} is {actual} pixels, but {self._images.source} states {first_few(others)} for it or its masks, "
            "so they would land in the wrong place. Use the image that was annotated, or correct the annotations."
        )


def painted(
    images: Images, table: AnnotationTable, outlines: Outlines, classes: list[str], known: Sequence[str], origin: str
) -> tuple[ClassMaps, list[str]]:
    """The maps of one split, and notes. `classes` are those of the objects, which messages say come from `origin`."""
    if not table.in_shares and outlines.are_drawn().any() and outlines.look_normalised():
        raise DataError(
            f"all outlines in {images.source} end before pixel 2, so they look normalised. "
            "Multiply them by the image's size."
        )
    names = map_classes(classes, known)
    numbers = new_numbers(classes, names).clip(0)  # Other spellings of the background are not among the names.
    source = OutlineMaps(images, table, outlines, numbers[table.names.numbered(classes, origin)])
    return ClassMaps.of(source, names), source.notes()


def _paint(columns: ClassMap, runs: Runs, label: int) -> None:
    """Only the columns that the object reaches are visited, since an image may have thousands of objects."""
    inner = runs[1 : len(runs) // 2 * 2]
    is_inside = (np.arange(len(inner)) % 2 == 0).repeat(inner)
    np.copyto(columns[runs[0] : runs[0] + len(is_inside)], label, where=is_inside)
