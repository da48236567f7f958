"""Finding zeroed data in a HEIC file. Its decoder paints over that and says nothing."""

import io
import re
from collections.abc import Iterator

# HEVC never holds three zero bytes in a row, but for the length before each of its units.
_ZEROS = bytes(16)
_CODED_ITEM = re.compile(rb"infe\x02...(..)\0\0hvc1", re.DOTALL)


def require_no_zeroed_data(encoded: bytes) -> None:
    """Raise a ValueError if coded pixels were replaced by zeros, as in an unfinished download."""
    if any(encoded.find(_ZEROS, start, start + length) >= 0 for start, length in _coded_extents(encoded)):
        raise ValueError("a part of it is zeroed")


def _coded_extents(encoded: bytes) -> Iterator[tuple[int, int]]:
    """The start and length of each piece of HEVC, from the `iloc` box of ISO 14496-12."""
    start = int.from_bytes(encoded[:4])
    meta = encoded[start : start + int.from_bytes(encoded[start : start + 4])]
    if meta[4:8] != b"meta":
        return
    coded = {int.from_bytes(item) for item in _CODED_ITEM.findall(meta)}
    position = 12
    while (size := int.from_bytes(meta[position : position + 4])) and meta[position + 4 : position + 8] != b"iloc":
        position += size
    box = io.BytesIO(meta[position + 8 : position + size])

    def number(width: int) -> int:
        return int.from_bytes(box.read(width))

    version, _ = number(1), number(3)
    (offset_width, length_width), (base_width, index_width) = divmod(number(1), 16), divmod(number(1), 16)
    for _ in range(number(2) if version < 2 and length_width else 0):
        item, method, _, base = number(2), number(2 * version), number(2), number(base_width)
        for _ in range(number(2)):
            _, offset, length = number(index_width * version), number(offset_width), number(length_width)
            if item in coded and method == 0:
                yield base + offset, length
