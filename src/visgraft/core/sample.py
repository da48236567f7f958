"""One image with whatever is known about it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import DataError

Pixels = NDArray[np.uint8]
UNLABELLED = -1

# The names in a target that an extra cannot take.
TARGET_FIELDS = ("boxes", "labels", "masks", "text", "spans", "index", "original_size")
# The extras that hold character ranges of the caption, under MDETR's names.
EVAL_SPANS = "tokens_positive_eval"
SPAN_EXTRAS = ("tokens_positive", EVAL_SPANS, "tokens_negative")
_ONE_ENTRY_A_BOX = ("boxes", "box_labels", "spans", "masks")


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
        masks: bool (count, height, width): the pixels of each box's object.
        extras: Further fields of the whole sample, such as ids, `answer` or `tokens_positive_eval`.
        box_extras: Further fields with one entry a box, which go when their box goes.
        tags: Indices into the dataset's `classes`, ascending, where an image may have any number of them.
        values: A number for each of the dataset's `classes`, which then name its target columns.
        class_map: int16 (height, width): each pixel's index into the dataset's `classes`, or -1 where it is unlabelled.
    """

    key: str
    image: Pixels
    label: int | None = None
    boxes: NDArray[np.float32] | None = None
    box_labels: NDArray[np.int64] | None = None
    text: str | None = None
    spans: list[list[tuple[int, int]]] | None = None
    masks: NDArray[np.bool_] | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    box_extras: dict[str, Any] = field(default_factory=dict)
    tags: list[int] | None = None
    values: list[float] | None = None
    class_map: NDArray[np.int16] | None = None

    def keep_boxes(self, indices: ArrayLike) -> "Sample":
        """The sample with only the boxes at `indices`, or where a boolean mask is True, and what belongs to them."""
        chosen = np.asarray(indices)
        kept = np.arange(box_count(self))[chosen if chosen.size else []].tolist()

        def keep(values: Any) -> Any:
            if isinstance(values, list | tuple):
                return [values[position] for position in kept]
            return None if values is None else values[kept]

        return replace(
            self,
            **{name: keep(getattr(self, name)) for name in _ONE_ENTRY_A_BOX},
            box_extras={name: keep(values) for name, values in self.box_extras.items()},
        )


def box_count(sample: Sample) -> int:
    """The number of boxes. Raises if a field that has one entry a box has another length."""
    count = 0 if sample.boxes is None else len(sample.boxes)
    named = [(name, getattr(sample, name)) for name in _ONE_ENTRY_A_BOX]
    for name, values in [*named, *sample.box_extras.items()]:
        if values is not None and (length := _length(values)) != count:
            raise DataError(
                f"the sample {sample.key} has {count} boxes, but its {name} "
                f"{'is a single value' if length is None else f'has {length} entries'}. Give one entry a box."
            )
    return count


def _length(values: Any) -> int | None:
    return len(values) if isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0 else None
