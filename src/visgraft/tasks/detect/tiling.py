"""The tiles that a detector of small objects trains on. Most of a large image is background, and is left out."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visgraft.core.rng import text_digests, uniform
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.data.targets.annotation import AnnotationTable
from visgraft.data.targets.boxes import Boxes
from visgraft.tasks.detect.verdicts import upright_truth

Floats = NDArray[np.float64]

_AROUND_OBJECTS, _ANYWHERE = 4, 2
# In pixels: less of a box than this shows nothing of its object.
_LEAST_SIDE = 3


class Tiles(Dataset):
    """Of each image, framed at `size`: some tiles around its objects, some anywhere, and the whole shrunk to a tile.

    They have their image's key, so that a fold holds out all of them or none.
    """

    def __init__(self, photos: Dataset, size: Sequence[int], tile: Sequence[int]) -> None:
        self.source, self.classes, self.survey = photos.source, photos.classes, photos.survey
        self._photos, self._tile, self._least_side = photos, (tile[0], tile[1]), max(size)
        self._owners: list[int] = []
        frames, table, extent = [], AnnotationTable(), np.divide(tile, size)[::-1]
        for index, digest in enumerate(text_digests(photos.key_list()).tolist()):
            truth = upright_truth(photos, index)
            truth = truth.in_pixels(size_of := truth.size or photos.image_size(index))
            boxes, labels = (truth.boxes / np.tile(size_of[::-1], 2))[~truth.crowd], truth.box_labels[~truth.crowd]
            for frame in _frames(boxes, extent, digest):
                self._owners.append(index)
                frames.append(frame)
                table.add_image(self.source, *self._tile)
                for box, label in zip(_cut(boxes, frame) * np.tile(tile[::-1], 2), labels.tolist(), strict=True):
                    if min(box[2:] - box[:2]) >= _LEAST_SIDE:
                        table.add_box(self.source, self.classes[label], box.tolist())
        self._frames = np.array(frames)
        self.truth = Boxes.from_table(table, self.classes, self.source)

    def __len__(self) -> int:
        return len(self._owners)

    def key(self, index: int) -> str:
        return self._photos.key(self._owners[index])

    def location(self, index: int) -> str:
        return self._photos.location(self._owners[index])

    def stamp(self, index: int) -> int | None:
        return self._photos.stamp(self._owners[index])

    def encoded(self, index: int) -> bytes:
        """A tile has no file."""
        return b""

    def image_size(self, index: int) -> tuple[int, int]:
        return self._tile

    def image(self, index: int, min_side: int | None = None) -> Pixels:
        photo = Image.fromarray(self._photos.image(self._owners[index], self._least_side))
        frame = tuple((self._frames[index] * np.tile(photo.size, 2)).clip(0, np.tile(photo.size, 2)).tolist())
        return np.array(photo.resize(self._tile[::-1], Image.Resampling.BILINEAR, frame))


def _frames(boxes: Floats, extent: Floats, key: int) -> Iterator[Floats]:
    """All in shares of the image. `extent` is a tile's width and height."""
    numbers = uniform(key, 0, range(_AROUND_OBJECTS + _ANYWHERE), "tiles", 3)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for position, (choice, *offset) in enumerate(numbers.tolist()):
        if position >= _AROUND_OBJECTS:
            corner = np.array(offset) * (1 - extent)
        elif len(centres):
            corner = (centres[int(choice * len(centres))] - np.array(offset) * extent).clip(0, 1 - extent)
            centres = centres[((centres < corner) | (centres > corner + extent)).any(axis=1)]
        else:
            continue
        yield np.concatenate([corner, corner + extent])
    yield np.array([0.0, 0.0, 1.0, 1.0])


def _cut(boxes: Floats, frame: Floats) -> Floats:
    """In shares of the frame."""
    return ((boxes - np.tile(frame[:2], 2)) / np.tile(frame[2:] - frame[:2], 2)).clip(0, 1)
