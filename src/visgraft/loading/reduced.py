"""Samples whose photos were decoded at a reduced size, with their boxes brought to that size. Class maps stay whole."""

from dataclasses import replace

import numpy as np

from visgraft.core.sample import Pixels, Sample
from visgraft.data.dataset import Dataset
from visgraft.data.images.header import Size, stored_shape, turned_size

_JPEG_START = b"\xff\xd8"


class ReducedSamples:
    """For pixels that `dataset.image(index, min_side)` gave."""

    def __init__(self, dataset: Dataset, min_side: int | None) -> None:
        self._dataset, self._min_side = dataset, min_side
        # By index and stamp, so that cached pixels cost no second reading of their file.
        self._whole_sizes: dict[tuple[int, int | None], Size] = {}

    def around(self, index: int, pixels: Pixels) -> tuple[Sample, Size]:
        """The sample, and the (height, width) of its whole photo."""
        size = (pixels.shape[0], pixels.shape[1])
        whole = size if self._min_side is None or min(size) < self._min_side else self._whole_size(index, size)
        if whole == size:
            return self._dataset.sample(index, pixels), size
        # The dataset places its boxes on a photo of the full size, which this one is without taking any memory.
        sample = self._dataset.sample(index, np.broadcast_to(np.uint8(0), (*whole, 3)))
        scale = np.tile(np.divide(size, whole)[::-1], 2)
        boxes = None if sample.boxes is None else (sample.boxes * scale).astype(np.float32)
        return replace(sample, image=pixels, boxes=boxes), whole

    def _whole_size(self, index: int, size: Size) -> Size:
        key = (index, self._dataset.stamp(index))
        if key not in self._whole_sizes:
            if (encoded := self._dataset.encoded(index)).startswith(_JPEG_START):
                size = turned_size(*stored_shape(encoded, self._dataset.location(index), self._dataset.pixel_rules))
            self._whole_sizes[key] = size
        return self._whole_sizes[key]
