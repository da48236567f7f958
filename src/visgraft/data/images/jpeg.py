"""The quick way through a JPEG file: its header in a few lines of Python, its pixels in libjpeg-turbo."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg

from visgraft.core.sample import Pixels

ORIENTATION_TAG = 0x0112

_END_OF_IMAGE = b"\xff\xd9"
_EXIF_MARKER = 0xE1
_PROFILE_MARKER = 0xE2
_SCAN_MARKER = 0xDA
_PROGRESSIVE_MARKERS = (0xC2, 0xC6, 0xCA, 0xCE)
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKERS_WITHOUT_LENGTH = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xDA)})
_NEXT_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
# libjpeg's warnings that mean lost pixels. Pillow would paint those grey and say nothing.
_SIGNS_OF_DAMAGE = ("premature end of data", "bad Huffman code", "bad arithmetic code", "instead of RST")


class JpegHeader(NamedTuple):
    """The size is that of the stored pixels, before `orientation` is applied."""

    height: int
    width: int
    channels: int
    orientation: int
    profile: bytes
    has_several_scans: bool


def read_jpeg_header(encoded: bytes) -> JpegHeader | None:
    """Walk the segments before the first scan. Return None for anything but a JPEG with a whole header."""
    if not encoded.startswith(b"\xff\xd8\xff"):
        return None
    frame = orientation = None
    profile, is_progressive, position = b"", False, 2
    try:
        while True:
            position = encoded.index(0xFF, position)
            marker = encoded[position + 1]
            if marker == _SCAN_MARKER:
                if frame is None:
                    return None
                height, width, channels = frame
                has_several_scans = is_progressive or encoded[position + 4] < channels
                return JpegHeader(height, width, channels, orientation or 1, profile, has_several_scans)
            if marker in _MARKERS_WITHOUT_LENGTH:
                position += 1
                continue
            end = position + 2 + (encoded[position + 2] << 8 | encoded[position + 3])
            if marker in _FRAME_MARKERS and frame is None:
                frame = struct.unpack_from(">HHB", encoded, position + 5)
                is_progressive = marker in _PROGRESSIVE_MARKERS
            elif marker == _EXIF_MARKER and orientation is None and encoded.startswith(b"Exif\0", position + 4):
                orientation = _find_orientation(encoded[position + 10 : end])
            elif marker == _PROFILE_MARKER and encoded.startswith(b"ICC_PROFILE\0", position + 4):
                profile += encoded[position + 18 : end]
            position = end
    except (ValueError, IndexError, struct.error):
        return None


def reduction(height: int, width: int, min_side: int | None) -> int:
    """The largest of 8, 4, 2 and 1 by which an image can be divided and keep a shorter side of `min_side`."""
    if min_side:
        for factor in (8, 4, 2):
            if min(height, width) >= factor * min_side:
                return factor
    return 1


def decode_plain_jpeg(encoded: bytes, header: JpegHeader, min_side: int | None) -> Pixels | None:
    """Return the stored pixels as RGB, or None for an unusual file that is Pillow's to judge.

    Raises:
        ValueError: Some of the pixels are lost.
    """
    factor = reduction(header.height, header.width, min_side)
    # simplejpeg takes a size and picks the scale itself; 0 stands for the full size.
    height, width = (-(-header.height // factor), -(-header.width // factor)) if factor > 1 else (0, 0)
    try:
        pixels = simplejpeg.decode_jpeg(encoded, min_height=height, min_width=width)
    except ValueError as error:
        if "Premature end of JPEG file" in str(error):
            pixels = _decode_without_end_marker(encoded, height, width)
        elif any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
            raise
        else:
            return None
    # simplejpeg only approximates the colours of inks, but it has shown that the file is whole.
    return None if header.channels == 4 else pixels


def require_all_scans(encoded: bytes) -> None:
    """Raise a ValueError unless the scans reach the last bit of every coefficient. libjpeg takes any number of them."""
    missing: dict[int, int] = {}  # For each component, a bit for each coefficient.
    is_progressive = False
    for marker, body, _ in _segments(encoded):
        if marker in _FRAME_MARKERS and not missing:
            missing, is_progressive = dict.fromkeys(body[6::3], 2**64 - 1), marker in _PROGRESSIVE_MARKERS
        elif marker == _SCAN_MARKER:
            first, last, bits = body[-3:] if is_progressive else (0, 63, 0)
            for component in body[1:-3:2] if bits & 15 == 0 else ():
                missing[component] = missing.get(component, 0) & ~((2 << last) - (1 << first))
    if any(missing.values()):
        raise ValueError("the file is truncated")


def require_whole_behind_quirks(encoded: bytes) -> None:
    """Raise a ValueError if pixels are lost. libjpeg tells only its first warning, so it gets a file without quirks."""
    parts, is_progressive = [encoded[:2]], False
    for marker, body, scan in _segments(encoded):
        is_progressive |= marker in _PROGRESSIVE_MARKERS
        if marker == _SCAN_MARKER and not is_progressive:
            body = body[:-3] + b"\0\x3f\0"  # Some phones leave these unused fields at zero.
        if marker < 0xE0:
            parts += [struct.pack(">BBH", 0xFF, marker, len(body) + 2), body, scan]
    try:
        simplejpeg.decode_jpeg(b"".join([*parts, _END_OF_IMAGE]), min_height=1, min_width=1)
    except ValueError as error:
        if any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
            raise


def _segments(encoded: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """The marker and body of each segment of the first image, and the compressed data that follows a scan's."""
    found = _NEXT_SEGMENT.search(encoded, 2)
    while found and found[0] != _END_OF_IMAGE:
        marker, start = found[0][1], found.end()
        end = start + int.from_bytes(encoded[start : start + 2])
        found = _NEXT_SEGMENT.search(encoded, end)
        scan = encoded[end : found.start() if found else None] if marker == _SCAN_MARKER else b""
        yield marker, encoded[start + 2 : end], scan


def _decode_without_end_marker(encoded: bytes, height: int, width: int) -> Pixels:
    """Some cameras leave out the last two bytes. If nothing else is missing, the file decodes once they are back."""
    try:
        return simplejpeg.decode_jpeg(encoded + _END_OF_IMAGE, min_height=height, min_width=width)
    except ValueError:
        raise ValueError("the file is truncated") from None


def _find_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block's first directory. Viewers show a photo with a broken block as it is stored."""
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == ORIENTATION_TAG:
                # The standard asks for a 16-bit value; some writers use 32 bits.
                return int(struct.unpack_from(order + ("I" if kind in (4, 9) else "H"), exif, entry + 8)[0])
    except struct.error:
        pass
    return 1
