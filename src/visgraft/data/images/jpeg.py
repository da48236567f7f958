"""The quick way through a JPEG file: its header in a few lines of Python, its pixels in libjpeg-turbo."""

import math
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
_INTERVAL_MARKER = 0xDD
_PROGRESSIVE_MARKERS = (0xC2, 0xC6, 0xCA, 0xCE)
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKERS_WITHOUT_LENGTH = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xDA)})
_NEXT_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
# libjpeg's warnings that mean lost pixels. Pillow would paint those grey and say nothing.
_SIGNS_OF_DAMAGE = ("premature end of data", "bad Huffman code", "bad arithmetic code", "instead of RST")
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_HOLE, _MOST_PADDING = bytes(64), 16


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


def jpeg_bits(encoded: bytes) -> int | None:
    """The bits of a sample, or None for anything but a JPEG with a frame."""
    segments = _segments(encoded) if encoded.startswith(b"\xff\xd8\xff") else ()
    return next((body[0] for marker, body, _ in segments if marker in _FRAME_MARKERS and body), None)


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
    segments, is_progressive = [], False
    for marker, body, scan in _segments(encoded):
        is_progressive |= marker in _PROGRESSIVE_MARKERS
        if marker == _SCAN_MARKER and not is_progressive:
            body = body[:-3] + b"\0\x3f\0"  # Some phones leave these unused fields at zero.
        if marker < 0xE0:
            segments.append((marker, body, scan))
    if not _left_over(segments):
        return
    # Bytes that no block used are a camera's padding, or show that the decoder lost its place.
    _require_all_restarts(segments)
    unpadded = [(marker, body, _without_padding(scan)) for marker, body, scan in segments]
    left = _left_over(unpadded)
    is_inside_scan = left and left[2] != "d9" and int(left[1]) > _MOST_PADDING
    if is_inside_scan or (left and any(_HOLE in scan for _, _, scan in unpadded)):
        raise ValueError("a part of its data is overwritten")


def _left_over(segments: list[tuple[int, bytes, bytes]]) -> re.Match[str] | None:
    """Decode them. Raise a ValueError if pixels are lost, and return libjpeg's warning of unused bytes."""
    parts = [struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + scan for marker, body, scan in segments]
    try:
        simplejpeg.decode_jpeg(b"".join([b"\xff\xd8", *parts, _END_OF_IMAGE]), min_height=1, min_width=1)
    except ValueError as error:
        if any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
            raise
        return _LEFT_OVER.search(str(error))
    return None


def _without_padding(scan: bytes) -> bytes:
    """Zeros also decode, as pixels that never were. A few stay before each marker, since data can end in them."""
    pieces = [piece[: len(piece.rstrip(b"\0")) + 4] for piece in _RESTART.split(scan)]
    return b"".join(piece + marker for piece, marker in zip(pieces, [*_RESTART.findall(scan), b""], strict=True))


def _require_all_restarts(segments: list[tuple[int, bytes, bytes]]) -> None:
    """Raise a ValueError if a scan has fewer restart markers than its blocks call for."""
    interval = height = width = 0
    sampling: dict[int, tuple[int, int]] = {}
    for marker, body, scan in segments:
        if marker in _FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", body, 1)
            sampling = {name: divmod(both, 16) for name, both in zip(body[6::3], body[7::3], strict=True)}
        elif marker == _INTERVAL_MARKER:
            interval = int.from_bytes(body)
        elif marker == _SCAN_MARKER and interval:
            most_across, most_down = map(max, zip(*sampling.values(), strict=True))
            across, down = sampling.get(body[1], (1, 1)) if body[0] == 1 else (1, 1)
            units = math.ceil(width * across / (8 * most_across)) * math.ceil(height * down / (8 * most_down))
            if len(_RESTART.findall(scan)) < (units - 1) // interval:
                raise ValueError("some of its rows are lost")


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
