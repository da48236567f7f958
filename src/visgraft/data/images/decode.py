"""From the bytes of any ordinary image file to upright RGB."""

import io
import os

import numpy as np
from PIL import Image, UnidentifiedImageError

from visgraft.core.errors import DataError
from visgraft.core.files import PathLike
from visgraft.core.sample import Pixels
from visgraft.data.archives.path import Place, locate
from visgraft.data.images.jpeg import ORIENTATION_TAG, decode_plain_jpeg, read_jpeg_header, reduction

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2**30

# Raster formats only: Pillow hands some others, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
# For each EXIF orientation: whether rows and columns swap, then the steps along the rows and the columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def read_image(path: PathLike, min_side: int | None = None) -> Pixels:
    """Read an image file as `decode_image` does."""
    return decode_image(read_encoded(path), os.fspath(path), min_side)


def read_encoded(path: PathLike) -> bytes:
    """The bytes of an image file, which may lie in an archive."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - making a Path costs as much as the read
            _check_file_size(os.fstat(file.fileno()).st_size, path)
            return file.readall()
    except OSError as error:
        if place := locate(path):
            return read_member(place, path)
        raise DataError(f"cannot read {path}: {error.strerror or error}. Check the path and permissions.") from error


def read_member(place: Place, path: PathLike) -> bytes:
    """The bytes of the image file at `path`, which is `place` in an archive."""
    try:
        _check_file_size(place.archive.member(place.name).size, path)
        return place.archive.read(place.name)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}. Check the path and the archive.") from error


def _check_file_size(size: int, path: PathLike) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(f"{path} is larger than 1 GiB, the limit for an image file. Downsize or remove it.")


def decode_image(encoded: bytes, location: str, min_side: int | None = None) -> Pixels:
    """Decode to upright RGB: uint8, C-contiguous, with shape (height, width, 3). Transparency becomes white.

    Args:
        encoded: An image file's bytes. They alone decide the format.
        location: What an error calls the image.
        min_side: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 of its size, but not below this shorter side.
    """
    return turn_upright(*decode_stored(encoded, location, min_side))


def decode_stored(encoded: bytes, location: str, min_side: int | None = None) -> tuple[Pixels, int]:
    """Like `decode_image`, but return the pixels as the file stores them, with their EXIF orientation."""
    header = read_jpeg_header(encoded)
    try:
        if header is None:
            return _decode_with_pillow(encoded, location, min_side)
        _check_size(header.width, header.height, location)
        pixels = decode_plain_jpeg(encoded, header, min_side)
        if pixels is None:
            pixels, _ = _decode_with_pillow(encoded, location, min_side)
        return pixels, header.orientation
    except (DataError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise DataError(f"{location} is past the limit of {limit:,} pixels. Downsize or remove it.") from error
    except UnidentifiedImageError as error:
        cause = "it is damaged, or not a JPEG, PNG, WebP, GIF, BMP, TIFF, PNM, JPEG 2000 or AVIF image"
        raise DataError(
            f"cannot decode {location}: {cause if encoded else 'the file is empty'}. Replace, convert or remove it."
        ) from error
    except Exception as error:  # On damaged files Pillow's readers raise errors of almost any type.
        raise DataError(f"cannot decode {location}: it is damaged ({error}). Replace or remove it.") from error


def turn_upright(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF orientation. Values other than 2 to 8 change nothing."""
    if orientation not in _TURNS:
        return pixels
    swap, row_step, column_step = _TURNS[orientation]
    # Moving whole pixels is several times quicker than moving their bytes one by one.
    whole = np.ascontiguousarray(pixels).view("V3")[..., 0]
    turned = (whole.T if swap else whole)[::row_step, ::column_step]
    return turned.copy()[..., None].view(np.uint8)


def rgb_pixels(image: Image.Image, location: str) -> Pixels:
    """The RGB pixels of a Pillow image of any mode, as they would look on a white page."""
    if image.mode.startswith(("I", "F")):
        return np.repeat(_narrow_grey(image, location)[..., None], 3, axis=2)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def pillow_orientation(image: Image.Image) -> int:
    """The orientation that a loaded Pillow image still needs."""
    try:
        return int(image.getexif().get(ORIENTATION_TAG, 1))
    except Exception:  # Broken metadata does not spoil the pixels.
        return 1


def _decode_with_pillow(encoded: bytes, location: str, min_side: int | None) -> tuple[Pixels, int]:
    Image.init()
    with Image.open(io.BytesIO(encoded), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
        _check_size(image.width, image.height, location)
        if (factor := reduction(image.height, image.width, min_side)) > 1:
            image.draft(None, (image.width // factor, image.height // factor))
        image.load()
        return rgb_pixels(image, location), pillow_orientation(image)


def _narrow_grey(image: Image.Image, location: str) -> Pixels:
    """Scale 16-bit or float grey to 8 bits. Pillow's own conversion clips it, so that nearly all turns white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise DataError(
            f"cannot decode {location}: its values run from {values.min()} to {values.max()}, outside 0 to {white}, "
            "so black and white are unknown. Save it with 8 or 16 bits."
        )
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return grey


def _check_size(width: int, height: int, location: str) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(
            f"{location} is {width} x {height}, past the limit of {MAX_PIXELS:,} pixels. Downsize or remove it."
        )
