"""An image's size and orientation, from the header of its file."""

import io
from contextlib import suppress

from PIL import Image

from visgraft.core.pixel_rules import DEFAULT_RULES, PixelRules
from visgraft.data.images.decode import decode_stored, pillow_orientation
from visgraft.data.images.jpeg import read_jpeg_header

Size = tuple[int, int]

# Enough for the header of most JPEG files. Those with a large thumbnail are read whole.
_FIRST_BYTES = 16 << 10


def stored_shape(encoded: bytes, location: str, rules: PixelRules = DEFAULT_RULES) -> tuple[Size, int]:
    """The (height, width) of the pixels that `decode_stored` gives, and their EXIF orientation."""
    if (header := read_jpeg_header(encoded)) and header.height and header.width:
        return (header.height, header.width), header.orientation
    # The decoder judges a damaged file, and the rare formats, some of which turn their own pixels.
    with suppress(Exception), Image.open(io.BytesIO(encoded), formats=("PNG", "WEBP", "BMP", "GIF", "PPM")) as image:
        # Asked for its EXIF data, a PNG decodes its pixels in case the data comes after them.
        plain = image.format == "PNG" and not any(mark in encoded for mark in (b"eXIf", b"type exif", b"adobe.xmp"))
        return (image.height, image.width), 1 if plain else pillow_orientation(image, rules)
    pixels, orientation = decode_stored(encoded, location, rules=rules)
    return (pixels.shape[0], pixels.shape[1]), orientation


def turned_size(size: Size, orientation: int) -> Size:
    """The size after an EXIF orientation is applied, or undone."""
    return size[::-1] if 5 <= orientation <= 8 else size


def jpeg_file_size(path: str) -> Size | None:
    """The upright (height, width), if the first bytes of the file are a whole JPEG header."""
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path is slow
        if (header := read_jpeg_header(file.read(_FIRST_BYTES))) and header.height and header.width:
            return turned_size((header.height, header.width), header.orientation)
    return None
