"""The outline of an object, as polygons or as COCO's run lengths, in a few bytes.

Polygons are "P" and then float64: for each part, its count of numbers and its x, y, x, y. Run lengths are "R" and then
uint32: the height, the width and the runs. An object without an outline has no bytes. Runs hold digests of these.
"""

import reprlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from visgraft.data.images.decode import MAX_PIXELS
from visgraft.data.images.header import Size

# The lengths of the stretches outside and inside an object by turns, down each column from the left.
Runs = NDArray[np.int64]

_POLYGONS, _RUNS = b"P", b"R"
# pycocotools multiplies coordinates by 5, and subtracts them, in 32 bits.
_FARTHEST = 1e8
# Of five bits each, which is enough for the difference of two runs.
_MOST_DIGITS = 7


class Outlines:
    """The outlines of many objects, without a Python object for each."""

    def __init__(self) -> None:
        self._bytes, self._ends, self._crowds = array("B"), array("q", [0]), array("b")

    def __getitem__(self, number: int) -> bytes:
        return self._bytes[self._ends[number] : self._ends[number + 1]].tobytes()

    def add(self, outline: bytes, *, crowd: bool = False) -> None:
        self._bytes.frombytes(outline)
        self._ends.append(len(self._bytes))
        self._crowds.append(crowd)

    def are_drawn(self) -> NDArray[np.bool_]:
        return np.diff(self._ends) > 0

    def are_crowds(self) -> NDArray[np.bool_]:
        return np.array(self._crowds, bool)

    def forget_crowds(self) -> None:
        self._crowds = array("b", bytes(len(self._crowds)))

    def look_normalised(self) -> bool:
        """Whether all are polygons that end before pixel 2."""
        outlines = map(self.__getitem__, range(len(self._crowds)))
        return all(not stated_size(each) and all(part.max() <= 2 for part in _parts(each)) for each in outlines)

    def stored(self) -> dict[str, np.ndarray]:
        return {f"outline{name}": np.frombuffer(values, np.uint8) for name, values in vars(self).items()}

    @classmethod
    def restored(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        outlines = cls()
        for name, values in vars(outlines).items():
            values[:] = array(values.typecode, arrays[f"outline{name}"].tobytes())
        return outlines


def polygon_outline(parts: Iterable[object]) -> bytes:
    """From each part's x, y, x, y. One of fewer than three points covers nothing. A `ValueError` says what is wrong."""
    pieces = []
    for part in parts:
        try:
            values = np.asarray(part, "<f8").ravel()
        except (TypeError, ValueError, OverflowError):
            values = np.array([np.nan])
        if len(values) % 2 or not np.abs(values).max(initial=0) < _FARTHEST:
            raise ValueError(f"has the polygon {reprlib.repr(part)}, which is not an x and a y for each point")
        if len(values) >= 6:
            pieces += [np.array(len(values), "<f8").tobytes(), values.tobytes()]
    return b"".join([_POLYGONS, *pieces]) if pieces else b""


def box_outline(box: Sequence[float]) -> bytes:
    left, top, right, bottom = (min(max(value, 0), _FARTHEST - 1) for value in box)
    is_filled = left < right and top < bottom
    return polygon_outline([[left, top, right, top, right, bottom, left, bottom]] if is_filled else [])


def runs_outline(counts: object, size: object) -> bytes:
    """From COCO's `counts`, as a list or compressed into text. A `ValueError` says what is wrong.

    pycocotools trusts both: it would read past text that is cut short, and leave pixels unset after too few runs.
    """
    if not counts:
        return b""
    sides = _whole_numbers(size)
    if sides is None or len(sides) != 2 or not 0 < (pixels := int(sides[0]) * int(sides[1])) <= MAX_PIXELS:
        raise ValueError(f"has the size {reprlib.repr(size)}, not a height and width of up to {MAX_PIXELS:,} pixels")
    runs = _whole_numbers(_uncompressed(counts.encode(errors="replace")) if isinstance(counts, str) else counts)
    if runs is None:
        raise ValueError(f"has the counts {reprlib.repr(counts)}, which are not COCO's run lengths")
    if runs.sum() != pixels:
        raise ValueError(f"has runs of {runs.sum():,} pixels in all, and a size of {pixels:,} pixels")
    return _RUNS + np.concatenate([sides, runs]).astype("<u4").tobytes() if runs[1::2].any() else b""


def stated_size(outline: bytes) -> Size | None:
    """The (height, width) that run lengths are for. Polygons state none."""
    return tuple(np.frombuffer(outline, "<u4", 2, 1).tolist()) if outline.startswith(_RUNS) else None


def edge_length(outline: bytes, scale: tuple[int, int]) -> float:
    """In pixels, where x and y are multiplied by `scale`."""
    rings = (np.concatenate([part, part[:1]]) * scale for part in _parts(outline))
    return sum(float(np.abs(ring[1:] - ring[:-1]).max(axis=1).sum()) for ring in rings)


def outline_runs(outline: bytes, size: Size, scale: tuple[int, int]) -> list[Runs]:
    """The runs of each part in an image of `size`, where x and y are multiplied by `scale`."""
    from pycocotools.mask import frPyObjects

    if outline.startswith(_RUNS):
        return [np.frombuffer(outline, "<u4", offset=1)[2:].astype(np.int64)]
    parts = [(part * scale).ravel().tolist() for part in _parts(outline)]
    found = (_uncompressed(each["counts"]) for each in (frPyObjects(parts, *size) if parts else ()))
    return [runs for runs in found if runs is not None]


def _parts(outline: bytes) -> Iterator[NDArray[np.float64]]:
    """The points of each polygon, as rows."""
    values = np.frombuffer(outline[1:] if outline.startswith(_POLYGONS) else b"", "<f8")
    while len(values):
        stop = 1 + int(values[0])
        yield values[1:stop].reshape(-1, 2)
        values = values[stop:]


def _whole_numbers(value: object) -> Runs | None:
    try:
        numbers = np.asarray(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    fits = numbers.ndim == 1 and ((numbers >= 0) & (numbers <= MAX_PIXELS) & (numbers == numbers.round())).all()
    return numbers.astype(np.int64) if fits else None


def _uncompressed(text: bytes) -> Runs | None:
    """The runs in COCO's text, or None if it is not such text. pycocotools gives them only as a whole image.

    A character from "0" on holds five bits of a signed number, the lowest first, and a sixth if more follow. From the
    fourth on, a number is the difference from the run two before.
    """
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if digits.min() < 0 or digits.max() > 63 or digits[-1] > 31:
        return None
    lasts = np.flatnonzero(digits < 32)
    lengths = np.diff(lasts, prepend=-1)
    if lengths.max() > _MOST_DIGITS:
        return None
    firsts, digits = lasts + 1 - lengths, digits & 31
    digits[lasts] -= 2 * (digits[lasts] & 16)
    runs = np.add.reduceat(digits * 32 ** (np.arange(len(digits)) - firsts.repeat(lengths)), firsts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
