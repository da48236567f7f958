"""What a file says about the objects in an image, and a compact table of that for a whole dataset."""

import json
import math
import reprlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.core.rng import scramble, text_digests
from visgraft.core.sample import EVAL_SPANS
from visgraft.data.images.header import Size
from visgraft.data.targets.class_column import ClassColumn

Spans = list[tuple[int, int]]

_LARGEST_NUMBER = 2**31
# Sizes and boxes are rounded apart, and some tools count pixels from 1.
_EDGE_SLACK = 1.0
SHARE_SLACK = 0.01


class Verified(NamedTuple):
    """LVIS's record of an image: the classes known to be `absent`, and those whose boxes are `incomplete`."""

    absent: tuple[str, ...]
    incomplete: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Annotation:
    """Every box that a file gives for one image, unclipped, crowds and zero-area boxes included.

    Attributes:
        boxes: float32 (count, 4): x1, y1, x2, y2 in an image of `size`, or in shares if `in_shares`.
        box_labels: int64 (count,): indices into the dataset's `classes`.
        crowd: bool (count,): COCO's `iscrowd`.
        difficult: bool (count,): VOC's `difficult`.
        areas: float64 (count,): the stated area, which COCO takes from the mask, or else the box's.
        size: The stated (height, width), or None.
        text: A caption, or None.
        spans: For each box, the half-open character ranges of `text` that name it. None without a caption.
        extras: The further fields of a caption, such as its ids and its answer.
        box_extras: Further fields with one entry a box.
        in_shares: Whether boxes and areas are shares of the upright image, as in YOLO. `size` is then None.
        verified: None if the image was searched for every class.
    """

    boxes: NDArray[np.float32]
    box_labels: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    areas: NDArray[np.float64]
    size: Size | None
    text: str | None
    spans: list[Spans] | None
    extras: dict[str, Any] = field(default_factory=dict)
    box_extras: dict[str, Any] = field(default_factory=dict)
    in_shares: bool = False
    verified: Verified | None = None

    def clipped(self) -> Self:
        """Only the boxes that have an area within the image, whose size must be known, and only those parts."""
        assert self.size is not None
        boxes = self.boxes.clip(0, np.array(self.size[::-1] * 2, np.float32))
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        flags = {name: getattr(self, name)[kept] for name in ("box_labels", "crowd", "difficult")}
        return replace(self, boxes=boxes[kept], areas=np.ones(kept.sum()), verified=None, **flags)

    def in_pixels(self, size: Size) -> Self:
        """The annotation in the pixels of an image of this (height, width), which any stated size must equal."""
        if not self.in_shares:
            return replace(self, size=size)
        boxes = self.boxes * np.array(size[::-1] * 2, np.float32)
        return replace(self, size=size, boxes=boxes, areas=self.areas * size[0] * size[1], in_shares=False)


class AnnotationTable:
    """Annotations in flat arrays, so that a million of them cost no Python objects but their captions.

    Call `add_image`, then `add_box` for each of its boxes. Values come straight from a file and are checked here;
    `place` is what an error calls them.

    Attributes:
        verified: By the image's index, for those that have such a record.
        version: That of the run whose data this is. Version 1 held out and scored by rules of its own.
    """

    def __init__(self, *, in_shares: bool = False) -> None:
        self.names, self.in_shares = ClassColumn(), in_shares
        self.verified: dict[int, Verified] = {}
        self.version = 2
        self._box_starts = array("q", [0])
        self._sizes = array("q")
        self._texts: list[str | None] = []
        # As JSON, which is small and gives each reader a copy of its own.
        self._extras: list[str] = []
        self._box_extras: dict[int, str] = {}
        self._corners = array("f")
        self._areas = array("d")
        self._crowd = array("b")
        self._difficult = array("b")
        self._span_starts = array("q", [0])
        self._span_ends = array("q")
        self._stamped: tuple[NDArray[np.int64], NDArray[np.uint64]] | None = None

    def __len__(self) -> int:
        return len(self._texts)

    def add_image(
        self,
        place: str,
        height: Any = None,
        width: Any = None,
        text: Any = None,
        extras: dict[str, Any] | None = None,
        box_extras: dict[str, Any] | None = None,
    ) -> None:
        """Start the next image. A missing or zero size, as some labelling tools write, counts as not stated."""
        if text is not None and not isinstance(text, str):
            raise DataError(f"{place}: the caption is {reprlib.repr(text)}. It must be text.")
        size = [round(read_number(height or 0, "height", place)), round(read_number(width or 0, "width", place))]
        self._sizes.extend(size if min(size) > 0 else (0, 0))
        if box_extras:
            self._box_extras[len(self)] = json.dumps(box_extras)
        self._texts.append(text)
        self._extras.append(
            json.dumps(_checked_extras(extras, text or "", place), separators=(",", ":")) if extras else ""
        )
        self._box_starts.append(self._box_starts[-1])

    def add_box(
        self,
        place: str,
        name: str,
        box: Any,
        *,
        xywh: bool = False,
        degrees: Any = None,
        crowd: bool = False,
        difficult: bool = False,
        area: Any = None,
        spans: Any = None,
    ) -> None:
        """Add a box, as x1, y1, x2, y2 or else as `xywh`, to the latest image.

        Of a box that is turned about its centre by `degrees`, the upright box around it is kept.
        """
        if not isinstance(box, list) or len(box) != 4:
            raise DataError(f"{place}: the box is {reprlib.repr(box)}. It must be a list of four numbers.")
        left, top, right, bottom = (read_number(value, "box coordinate", place) for value in box)
        if xywh:
            right, bottom = left + right, top + bottom
        if degrees and (angle := _angle(degrees)) and left <= right and top <= bottom:
            width, height, cos, sin = right - left, bottom - top, abs(math.cos(angle)), math.sin(angle)
            wider, taller = (width * cos + height * sin - width) / 2, (width * sin + height * cos - height) / 2
            left, top, right, bottom = left - wider, top - taller, right + wider, bottom + taller
        self._corners.extend((left, top, right, bottom))
        self._areas.append((right - left) * (bottom - top) if area is None else read_number(area, "area", place))
        self._crowd.append(crowd)
        self._difficult.append(difficult)
        if spans and (text := self._texts[-1]) is not None:
            self._span_ends.extend(_span_ends(spans, text, place))
        self._span_starts.append(len(self._span_ends))
        self.names.codes.append(self.names.code(name, place))
        self._box_starts[-1] += 1

    def rename(self, new_names: Mapping[str, str]) -> None:
        """Change the names of classes. Several may become one."""
        old, self.names = self.names, ClassColumn()
        codes = [self.names.code(new_names.get(name, name), place) for name, place in old.first_places.items()]
        self.names.codes.frombytes(np.array(codes, np.intc)[np.frombuffer(old.codes, np.intc)].tobytes())
        for index, lists in self.verified.items():
            self.verified[index] = Verified(*(tuple(new_names.get(name, name) for name in each) for each in lists))

    def stored(self) -> tuple[dict[str, np.ndarray], list[Any]]:
        """Its arrays by name, and the rest as JSON can hold it."""
        arrays = {name: np.frombuffer(values, np.uint8) for name, values in self._arrays().items()}
        by_image = (list(each.items()) for each in (self.verified, self._box_extras))
        return arrays, [self.in_shares, self.names.first_places, self._texts, self._extras, *by_image]

    @classmethod
    def restored(cls, arrays: Mapping[str, np.ndarray], rest: list[Any]) -> Self:
        table = cls()
        table.in_shares, first_places, table._texts, table._extras, verified, box_extras = rest
        table.verified = {index: Verified(*map(tuple, lists)) for index, lists in verified}
        table._box_extras = dict(box_extras)
        for name, place in first_places.items():
            table.names.code(name, place)
        for name, values in table._arrays().items():
            values[:] = array(values.typecode, arrays[name].tobytes())
        return table

    def _arrays(self) -> "dict[str, array[Any]]":
        return {"codes": self.names.codes} | {
            name: each for name, each in vars(self).items() if isinstance(each, array)
        }

    def placed_boxes(self) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The corners of every box, and the stated (width, height) of its image, or zeros."""
        sizes = np.frombuffer(self._sizes, np.int64).reshape(-1, 2)[self.owners(), ::-1]
        return np.frombuffer(self._corners, np.float32).reshape(-1, 4), sizes

    def has_caption(self, index: int) -> bool:
        return self._texts[index] is not None

    def annotation(self, index: int, box_labels: NDArray[np.int64]) -> Annotation:
        """A copy of one image's entries. `box_labels` is `names`, numbered."""
        first, stop = self._box_starts[index : index + 2]
        text = self._texts[index]
        return Annotation(
            boxes=np.array(self._corners[4 * first : 4 * stop], np.float32).reshape(-1, 4),
            box_labels=box_labels[first:stop].copy(),
            crowd=np.array(self._crowd[first:stop], bool),
            difficult=np.array(self._difficult[first:stop], bool),
            areas=np.array(self._areas[first:stop], np.float64),
            size=self.size(index),
            text=text,
            spans=None if text is None else [self._spans(box) for box in range(first, stop)],
            extras=json.loads(extras) if (extras := self._extras[index]) else {},
            box_extras=json.loads(box_extras) if (box_extras := self._box_extras.get(index)) else {},
            in_shares=self.in_shares,
            verified=self.verified.get(index),
        )

    def size(self, index: int) -> Size | None:
        """The stated (height, width)."""
        height, width = self._sizes[2 * index : 2 * index + 2]
        return (height, width) if height else None

    def owners(self) -> NDArray[np.intp]:
        """The image index of each box."""
        return np.repeat(np.arange(len(self)), np.diff(self._box_starts))

    def stamps(self, box_labels: NDArray[np.int64]) -> NDArray[np.uint64]:
        """For each image, a number that changes with anything that `annotation` gives but `verified`."""
        if self._stamped is None or self._stamped[0] is not box_labels:  # Each split of the table asks.
            self._stamped = box_labels, self._stamps(box_labels)
        return self._stamped[1]

    def _stamps(self, box_labels: NDArray[np.int64]) -> NDArray[np.uint64]:
        starts, span_starts = np.array(self._box_starts), np.array(self._span_starts)
        spans = _sums(np.array(self._span_ends).view(np.uint64), span_starts)
        columns = [*np.frombuffer(self._corners, np.uint64).reshape(-1, 2).T, np.frombuffer(self._areas, np.uint64)]
        boxes = _mixed([*columns, box_labels, np.array(self._crowd), np.array(self._difficult), spans])
        texts = [
            repr(each)
            for each in zip(self._texts, self._extras, map(self._box_extras.get, range(len(self))), strict=True)
        ]
        return _mixed([_sums(boxes, starts), *np.array(self._sizes).reshape(-1, 2).T, text_digests(texts)])

    def oddities(self) -> dict[str, NDArray[np.intp]]:
        """For each kind of box that is not trained on as written, the image index of every such box."""
        (corners, limits), images = self.placed_boxes(), self.owners()
        near, far = corners[:, :2], corners[:, 2:]
        limits, slack = (np.ones_like(limits), SHARE_SLACK) if self.in_shares else (limits, _EDGE_SLACK)
        outside = (near < -slack) | ((limits > 0) & (far > limits + slack))
        flat = (far <= near).any(axis=1)
        kinds = {
            "zero_area": flat & (far >= near).all(axis=1),
            "inverted": (far < near).any(axis=1),
            "out_of_range": outside.any(axis=1),
            "crowd": np.frombuffer(self._crowd, np.bool_),
            "normalised": ~flat & (far <= 2).all() & (not self.in_shares),
        }
        return {kind: images[chosen] for kind, chosen in kinds.items()}

    def _spans(self, box: int) -> Spans:
        ends = self._span_ends[self._span_starts[box] : self._span_starts[box + 1]]
        return list(zip(ends[::2], ends[1::2], strict=True))


def _mixed(columns: list[np.ndarray]) -> NDArray[np.uint64]:
    mixed = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        mixed = scramble(mixed ^ column.astype(np.uint64)) + np.uint64(1)
    return mixed


def _sums(words: NDArray[np.uint64], starts: NDArray[np.int64]) -> NDArray[np.uint64]:
    """A digest of each stretch of `words`, in which their order counts."""
    places = np.arange(len(words)) - starts[:-1].repeat(np.diff(starts))
    return np.diff(np.append(np.uint64(0), _mixed([words, places]).cumsum())[starts])


def is_set(flag: object) -> bool:
    """Read a flag that files write as 1, "1", true or "True"."""
    return str(flag).strip().casefold() in ("1", "1.0", "true")


def read_number(value: Any, what: str, place: str) -> float:
    """A finite number from a file. Errors call it `what`."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < _LARGEST_NUMBER:
        raise DataError(f"{place}: the {what} is {reprlib.repr(value)}. It must be a number.")
    return number


def _angle(degrees: Any) -> float:
    """In radians, up to half a turn. An attribute of the user's own may share the name, and hold words."""
    try:
        return math.radians(read_number(degrees, "rotation", "") % 180)
    except DataError:
        return 0.0


def _checked_extras(extras: dict[str, Any], text: str, place: str) -> dict[str, Any]:
    """The spans that a loss or a score will use are checked as those of boxes are."""
    if EVAL_SPANS not in extras:
        return extras
    phrases = extras[EVAL_SPANS]
    if not isinstance(phrases, list):
        raise DataError(f"{place}: {EVAL_SPANS} is {reprlib.repr(phrases)}. It must list the spans of each phrase.")
    ends = [_span_ends(spans, text, place, EVAL_SPANS) if spans else [] for spans in phrases]
    return {**extras, EVAL_SPANS: [list(zip(each[::2], each[1::2], strict=True)) for each in ends]}


def _span_ends(spans: Any, text: str, place: str, name: str = "tokens_positive") -> list[int]:
    try:
        pairs = [(int(start), int(stop)) for start, stop in spans]
    except (TypeError, ValueError, OverflowError):
        pairs = []
    # A span that runs past the end of the caption still names its last words.
    if not pairs or not all(0 <= start <= min(stop, len(text)) for start, stop in pairs):
        raise DataError(
            f"{place}: {name} is {reprlib.repr(spans)}. "
            f"It must list [start, end] character ranges of the caption, which has {len(text)} characters."
        )
    return [end for start, stop in pairs for end in (start, min(stop, len(text)))]
