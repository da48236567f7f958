"""Where the values of a binary Parquet column lie in its file.

pyarrow unpacks a whole row group to give one row, and a shuffled epoch asks for each row alone. But the bytes of an
image lie in one piece, either as they are or in blocks of Snappy that each stand alone. So the pages of a row group are
walked once, and from then on an image costs one read. Pages of other codecs are first unpacked onto disk.
"""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from visgraft.data.archives.ranges import FileRanges
from visgraft.data.formats.shards.scratch import Scratch, ScratchFile

# Offset and size in the file, the size once unpacked or 0 if it is not packed, and the value's start and size in that.
Span = tuple[int, int, int, int, int]
NO_VALUE: Span = (0, 0, 0, 0, -1)

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_ENCODINGS = (_PLAIN, _PLAIN_DICTIONARY, _RLE_DICTIONARY)
_IN_PLACE, _STREAMED = ("UNCOMPRESSED", "SNAPPY"), ("ZSTD", "GZIP", "BROTLI")
_BLOCK_BYTES, _MOST_PACKED_BYTES = 2**16, 2**16 + 2**14
# For each Snappy tag but those of long literals: the bytes that it takes, and those that it makes.
_TAKEN = [((tag >> 2) + 2, 2, 3, 5)[tag & 3] for tag in range(256)]
_MADE = [(tag >> 2 & 7) + 4 if tag & 3 == 1 else (tag >> 2) + 1 for tag in range(256)]

_Fields = dict[int, int]
_Source = FileRanges | ScratchFile


def find_spans(
    ranges: FileRanges, offset: int, rows: int, top_level: int, codec: str, scratch: Scratch
) -> NDArray[np.int64] | None:
    """A `Span` for each row of the column chunk at `offset`, or None if it is stored in a rare way, or damaged.

    `top_level` is the definition level of a row that has a value. If `scratch` gets a file, the spans are in that.
    """
    if codec not in (*_IN_PLACE, *_STREAMED):
        return None

    def page(start: int, packed_size: int, size: int, *, is_packed: bool = True) -> _Page:
        _require(size >= 0 and packed_size >= 0)
        if codec in _IN_PLACE:
            return _Page(ranges, start, packed_size, size, is_packed and codec == "SNAPPY")
        pieces = _streamed(ranges.as_file(start, packed_size), size, codec if is_packed else None)
        return _Page(*scratch.store(pieces), size, size, False)

    try:
        return _walk(ranges, offset, rows, top_level, page)
    except (ValueError, LookupError, OSError, RecursionError):
        return None


def read_span(source: _Source, span: Span) -> bytes:
    offset, packed_size, unpacked_size, start, size = span
    content = source.read(offset, packed_size)
    return bytes(_unpack(content, unpacked_size)[start : start + size]) if unpacked_size else content


def _walk(
    ranges: FileRanges, offset: int, rows: int, top_level: int, open_page: Callable[..., "_Page"]
) -> NDArray[np.int64]:
    spans, row = np.tile(NO_VALUE, (rows, 1)), 0
    dictionary = spans[:0]
    headers = io.BufferedReader(ranges.as_file(), 2**12)
    while row < rows:
        headers.seek(offset)
        kind, size, packed_size, details = _page_header(headers)
        start = headers.tell()
        offset, count = start + packed_size, details[1]
        # A dictionary holds no more values than rows, unless it is shared with other row groups.
        _require(0 <= count <= (size // 4 if kind == _DICTIONARY_PAGE else rows - row) and offset <= ranges.size)
        if kind == _DICTIONARY_PAGE:
            _require(details[2] in (_PLAIN, _PLAIN_DICTIONARY))
            dictionary = open_page(start, packed_size, size).plain_values(0, count)
            continue
        if kind == _DATA_PAGE_V2:  # Its levels lie before the packed part.
            levels, encoding, at = ranges.read(start, details[5]), details[4], 0
            _require(encoding in _ENCODINGS)
            skip = len(levels)
            page = open_page(start + skip, packed_size - skip, size - skip, is_packed=details.get(7, 1) == 1)
        else:
            _require(details[2] in _ENCODINGS and (details[3] == _RLE or not top_level))
            page, encoding = open_page(start, packed_size, size), details[2]
            levels = page.read(4, int.from_bytes(page.read(0, 4), "little")) if top_level else b""
            at = 4 + len(levels) if top_level else 0
        filled = np.flatnonzero(_numbers(levels, top_level.bit_length(), count) == top_level)
        if encoding == _PLAIN:
            spans[row + filled] = page.plain_values(at, len(filled))
        elif len(filled):
            _require(page.size <= 2**10 + 8 * count)
            indices = page.read(at, page.size - at)
            spans[row + filled] = dictionary[_numbers(indices[1:], indices[0], len(filled))]
        row += count
    return spans


class _Page:
    """The bytes of a page as they are once unpacked. It holds one block of them at a time."""

    def __init__(self, ranges: _Source, offset: int, packed_size: int, size: int, is_packed: bool) -> None:
        _require(is_packed or size == packed_size)
        self.size, self._ranges, self._offset, self._is_packed = size, ranges, offset, is_packed
        if not (is_packed and size):
            return
        # Where each block starts, in the page and in the file.
        self._starts, self._offsets = [0], [offset + len(_varint_bytes(size))]
        while (left := size - self._starts[-1]) > 0:
            packed = ranges.read(self._offsets[-1], min(_MOST_PACKED_BYTES, offset + packed_size - self._offsets[-1]))
            taken = _block_length(packed, made := min(left, _BLOCK_BYTES))
            _unpack(packed[:taken], made)  # This fails if the block refers to an earlier one.
            self._starts.append(self._starts[-1] + made)
            self._offsets.append(self._offsets[-1] + taken)
        _require(self._offsets[-1] == offset + packed_size)
        self._held, self._content = (0, 0), memoryview(b"")

    def read(self, start: int, size: int) -> bytes:
        offset, packed_size, unpacked_size, start, size = self._span(start, size)
        if not unpacked_size:
            return self._ranges.read(offset, size)
        if self._held != (offset, packed_size):
            self._held = offset, packed_size
            self._content = _unpack(self._ranges.read(offset, packed_size), unpacked_size)
        return bytes(self._content[start : start + size])

    def plain_values(self, at: int, count: int) -> NDArray[np.int64]:
        """The spans of values that each follow their length."""
        spans = []
        for _ in range(count):
            size = int.from_bytes(self.read(at, 4), "little")
            spans.append(self._span(at + 4, size))
            at += 4 + size
        _require(at == self.size)
        return np.array(spans, np.int64).reshape(count, len(NO_VALUE))

    def _span(self, start: int, size: int) -> Span:
        _require(start + size <= self.size)
        if not (self._is_packed and size):
            return self._offset + start, size, 0, 0, size
        starts, offsets = self._starts, self._offsets
        first, stop = bisect_right(starts, start) - 1, bisect_left(starts, start + size)
        return offsets[first], offsets[stop] - offsets[first], starts[stop] - starts[first], start - starts[first], size


def _streamed(file: io.RawIOBase, size: int, codec: str | None) -> Iterator[bytes]:
    """A page piece by piece. It may hold a thousand photos."""
    import pyarrow

    with pyarrow.input_stream(file, codec and codec.lower()) as stream:
        while size:
            _require(bool(piece := stream.read(min(size, 2**20))))
            size -= len(piece)
            yield piece


def _block_length(packed: bytes, size: int) -> int:
    """How many bytes of Snappy's tags make exactly `size` bytes."""
    at = made = 0
    while made < size:
        if (tag := packed[at]) < 240 or tag & 3:
            at += _TAKEN[tag]
            made += _MADE[tag]
        else:
            first = at + (tag >> 2) - 58
            length = int.from_bytes(packed[at + 1 : first], "little") + 1
            at, made = first + length, made + length
    _require(made == size)
    return at


def _unpack(blocks: bytes, size: int) -> memoryview:
    import pyarrow

    return memoryview(pyarrow.decompress(_varint_bytes(size) + blocks, size, "snappy"))


def _numbers(content: bytes, width: int, count: int) -> NDArray[np.int64]:
    """Parquet's runs of numbers of `width` bits, which are either repeats or packed in groups of eight."""
    _require(width <= 32)
    numbers, done, file = np.zeros(count, np.int64), 0, io.BytesIO(content)
    while width and done < count:
        length, is_packed = divmod(_varint(file), 2)
        length = min(8 * length if is_packed else length, count - done)
        if is_packed:
            bits = np.unpackbits(np.frombuffer(file.read((length + 7) // 8 * width), np.uint8), bitorder="little")
            numbers[done : done + length] = bits[: length * width].reshape(length, width) @ (1 << np.arange(width))
        else:
            numbers[done : done + length] = int.from_bytes(file.read((width + 7) // 8), "little")
        done += length
    return numbers


def _page_header(file: BinaryIO) -> tuple[int, int, int, _Fields]:
    """A page's kind, its size unpacked and packed, and the fields that are particular to its kind."""
    numbers, parts = _thrift_struct(file)
    details = parts[{_DATA_PAGE: 5, _DICTIONARY_PAGE: 7, _DATA_PAGE_V2: 8}[numbers[1]]]
    return numbers[1], numbers[2], numbers[3], details


def _thrift_struct(file: BinaryIO) -> tuple[_Fields, dict[int, _Fields]]:
    """The numbers and flags of a struct in Thrift's compact form, and those of the structs in it, by field."""
    numbers, parts, field = {}, {}, 0
    while head := file.read(1)[0]:
        step, kind = divmod(head, 16)
        field = field + step if step else _varint(file) >> 1
        if kind in (1, 2):  # True and false.
            numbers[field] = 2 - kind
        elif kind in (4, 5, 6):
            numbers[field] = ((number := _varint(file)) >> 1) ^ -(number & 1)
        elif kind == 8:  # Bytes, which only statistics have.
            file.seek(_varint(file) % 2**32, io.SEEK_CUR)
        else:
            _require(kind == 12)
            parts[field] = _thrift_struct(file)[0]
    return numbers, parts


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := file.read(1)[0]) & 127) << shift
        if byte < 128:
            return number
    raise ValueError


def _varint_bytes(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint_bytes(number >> 7)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
