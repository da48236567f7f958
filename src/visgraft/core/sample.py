"""One image with whatever is known about it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Sample:
    """An item of a dataset. Fields that the dataset lacks are None.

    Attributes:
        key: Names the sample within its dataset, for example "daisy/001.jpg".
        image: Upright RGB, uint8, with shape (height, width, 3).
        label: An index into the dataset's `classes`.
        boxes: float32 (count, 4): x1, y1, x2, y2 in the pixels of `image`.
        box_labels: int64 (count,): indices into the dataset's `classes`.
        text: A caption.
        spans: For each box, the half-open character ranges of `text` that name it.
    """

    key: str
    image: Pixels
    label: int | None = None
    boxes: NDArray[np.float32] | None = None
    box_labels: NDArray[np.int64] | None = None
    text: str | None = None
    spans: list[list[tuple[int, int]]] | None = None
