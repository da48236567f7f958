"""The rows of YOLO label files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from visgraft.core.errors import DataError
from visgraft.data.formats.split_files import first_bytes, read_lines
from visgraft.data.targets.annotation import SHARE_SLACK

MAX_CLASSES = 100_000
POLYGONS, KEYPOINTS = "polygons", "keypoints"

_FIRST_ROW = re.compile(
    rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(?:#.*\n\s*)*"
    # Rows that start with a name are boxes too, though not YOLO's. They must not pass for notes beside class folders.
    rb"(?:[0-9][0-9.e+]*|[A-Za-z\x80-\xff][\w\x80-\xff-]*(?: [A-Za-z][\w-]*){0,2})"
    rb"(?:[ \t,;]+[-+.0-9][-+.0-9eE]*){4}"
)
_FORM = "Write `class cx cy w h`, or a class and the points of a polygon"
# A few keypoints are always placed outside their box.
_FITTING_SHARE = 0.9


class Row(NamedTuple):
    """`box` is x1, y1, x2, y2 in shares of the image. `polygon` is its x, y, x, y, or empty for a row without one."""

    place: str
    number: int
    box: list[float]
    has_confidence: bool
    polygon: Sequence[float] = ()


def starts_with_a_box(path: Path) -> bool:
    return _FIRST_ROW.match(first_bytes(path, 1024).replace(b"\0", b"")) is not None


class RowReader:
    """Reads every row of a dataset as a box.

    Args:
        long_rows: What rows of more than five numbers are: POLYGONS, KEYPOINTS, or "" if nothing says so.
        keypoint_values: How many numbers follow the box, if a `kpt_shape` gives that.
        for_masks: Whether polygons are asked for.
    """

    def __init__(self, long_rows: str, keypoint_values: int, *, for_masks: bool = False) -> None:
        self._long_rows, self._keypoint_values, self._for_masks = long_rows, keypoint_values, for_masks
        self._lengths: set[int] = set()
        self._polygons = self._fitting = 0
        self._doubtful: str | None = None

    def read(self, path: Path) -> Iterator[Row]:
        for line_number, line in read_lines(path):
            if text := line.partition("#")[0]:
                yield self._row(text, f"{path}, line {line_number}")

    def require_polygons(self) -> None:
        """Raise if the rows that were taken for polygons all look like a box with keypoints in it."""
        if self._doubtful and len(self._lengths) == 1 and self._fitting >= _FITTING_SHARE * self._polygons:
            raise DataError(
                f"{self._doubtful} could be a polygon, or a box and its keypoints, and so could the other rows. "
                f"Pass --format yolo:{POLYGONS} or --format yolo:{KEYPOINTS}."
            )

    def _row(self, text: str, place: str) -> Row:
        number, values = _numbers(text, place)
        if len(values) > 5:
            self._drop_keypoints(values, place)
        # Objects may reach past the image, but not by its whole size.
        if not all(-1 < value < 2 for value in values[: len(values) // 2 * 2]):
            hint = f" If these are keypoints, pass --format yolo:{KEYPOINTS}." if len(values) > 5 else ""
            raise DataError(
                f"{place}: {text[:80]!r} is not in shares of the image, from 0 to 1. "
                f"Divide pixels by the image's width and height.{hint}"
            )
        has_confidence = len(values) % 2 == 1
        if has_confidence and not 0 <= (last := values.pop()) <= 1:
            raise DataError(
                f"{place} ends in {last:g}, which is no confidence from 0 to 1. "
                "Remove it if it is a track's id. Write a turned box as its four corners."
            )
        if len(values) == 4:
            return Row(place, number, _corners(values), has_confidence)
        if not self._long_rows:
            self._weigh(values, place)
        box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
        return Row(place, number, box, has_confidence, values)

    def _drop_keypoints(self, values: list[float], place: str) -> None:
        if count := self._keypoint_values:
            if len(values) - count not in (4, 5):
                raise DataError(
                    f"{place} has {len(values) + 1} numbers, and kpt_shape asks for {count + 5}. Correct one of them."
                )
            del values[4 : 4 + count]
        elif self._long_rows == KEYPOINTS or (_has_visibilities(values) and not self._is_edge_polygon(values)):
            del values[4:]

    def _is_edge_polygon(self, values: list[float]) -> bool:
        """A polygon along the image's edge may have 0 and 1 where keypoints have their visibility, but never 2."""
        return self._for_masks and len(values) % 2 == 0 and 2 not in values[6::3]

    def _weigh(self, values: list[float], place: str) -> None:
        left, top, right, bottom = box = _corners(values)

        def holds(x: float, y: float) -> bool:
            return left - SHARE_SLACK <= x <= right + SHARE_SLACK and top - SHARE_SLACK <= y <= bottom + SHARE_SLACK

        points = (point for point in zip(values[4::2], values[5::2], strict=True) if any(point))
        self._lengths.add(len(values))
        self._polygons += 1
        if min(box) >= -SHARE_SLACK and max(box) <= 1 + SHARE_SLACK and all(holds(*point) for point in points):
            self._fitting += 1
            # A polygon's second point lies near the others, and a width and a height need not.
            if not holds(*values[2:4]):
                self._doubtful = self._doubtful or place


def _numbers(text: str, place: str) -> tuple[int, list[float]]:
    cells = text.split(";") if ";" in text else text.split() if len(text.split(None, 1)) > 1 else text.split(",")
    try:
        number, *values = (float(cell.strip(",").replace(",", ".")) for cell in cells)
    except ValueError:
        if text[0].isalpha():
            raise DataError(
                f"{place}: {text[:80]!r} starts with a name, where YOLO has the number of a class. {_FORM}, in shares "
                "of the image, and list the names in classes.txt. A table of boxes takes names and pixels."
            ) from None
        raise DataError(f"{place}: {text[:80]!r} is not a row of numbers. {_FORM}.") from None
    if not (number.is_integer() and 0 <= number < MAX_CLASSES):
        raise DataError(f"{place}: the class is {cells[0][:20]}. Write a whole number from 0 to {MAX_CLASSES - 1}.")
    if len(values) < 4:
        raise DataError(f"{place} has {len(cells)} numbers, and a box needs 5. {_FORM}.")
    return int(number), values


def _has_visibilities(values: list[float]) -> bool:
    """Whether a box is followed by keypoints that each end in 0, 1 or 2."""
    is_a_box = all(0 < value < 1 for value in values[:2]) and min(values[2:4]) > 0
    return is_a_box and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _corners(values: list[float]) -> list[float]:
    x, y, width, height = values[:4]
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
