"""From the bytes of any ordinary image file to upright RGB."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, EXTRASAMPLES

from visgraft.core.errors import DataError, VisgraftError
from visgraft.core.extras import require_extra
from visgraft.core.files import PathLike
from visgraft.core.pixel_rules import DEFAULT_RULES, PixelRules
from visgraft.core.sample import Pixels
from visgraft.data.archives.path import Place, locate
from visgraft.data.images.colour import is_alpha, profile_transform, to_srgb
from visgraft.data.images.depth import Deep, deep_colour, deep_grey, narrowed
from visgraft.data.images.heic import require_no_zeroed_data
from visgraft.data.images.jpeg import (
    ORIENTATION_TAG,
    JpegHeader,
    decode_plain_jpeg,
    read_jpeg_header,
    reduction,
    require_all_scans,
    require_whole_behind_quirks,
)
from visgraft.data.images.kinds import is_heic, is_raw, other_kind
from visgraft.data.images.tiff import first_page, is_for_tifffile, layout_in_words, tiff_values

if TYPE_CHECKING:
    from pi_heif import HeifFile

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2**30
IMPOSSIBLE_NAME = "No file can have that name"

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


def read_image(path: PathLike, min_side: int | None = None, rules: PixelRules = DEFAULT_RULES) -> Pixels:
    """Read an image file as `decode_image` does."""
    return decode_image(read_encoded(path), os.fspath(path), min_side, rules)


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
    except ValueError as error:
        raise DataError(f"cannot read {path}: {IMPOSSIBLE_NAME}. Correct it.") from error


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


def decode_image(
    encoded: bytes, location: str, min_side: int | None = None, rules: PixelRules = DEFAULT_RULES
) -> Pixels:
    """Decode to upright RGB: uint8, C-contiguous, with shape (height, width, 3).

    Args:
        encoded: An image file's bytes. They alone decide the format.
        location: What an error calls the image.
        min_side: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 of its size, but not below this shorter side.
        rules: For deep images, transparency and colour profiles.
    """
    return turn_upright(*decode_stored(encoded, location, min_side, rules))


def decode_stored(
    encoded: bytes, location: str, min_side: int | None = None, rules: PixelRules = DEFAULT_RULES
) -> tuple[Pixels, int]:
    """Like `decode_image`, but return the pixels as the file stores them, with their EXIF orientation."""
    header = read_jpeg_header(encoded)
    if header is None and rules.revision == 1 and is_heic(encoded):
        # A stopped run that has skipped such a photo must go on skipping it.
        raise DataError(f"cannot decode {location}: models of the first release read no HEIC. Convert it to JPEG.")
    try:
        if header is None:
            if rules.revision > 1 and (deep := deep_tiff(encoded, location)):
                return to_srgb(narrowed(deep, location, rules), deep.profile, rules), deep.orientation
            return _decode_with_pillow(encoded, location, min_side, rules)
        return _decode_jpeg(encoded, header, location, min_side, rules), header.orientation
    except DataError:
        raise
    except MemoryError as error:
        raise out_of_memory(location) from error
    except Exception as error:  # On damaged files Pillow's readers raise errors of almost any type.
        raise _refusal(encoded, location, error, rules) from error


def out_of_memory(location: str) -> VisgraftError:
    """No `DataError`: the file may be sound, and which images a run skips must not depend on the machine."""
    return VisgraftError(f"the machine ran out of memory for {location}. Downsize it, or use fewer --workers.")


def deep_tiff(encoded: bytes, location: str) -> Deep | None:
    """The values of a TIFF that is not for Pillow."""
    if (page := first_page(encoded)) is None:
        return None
    if is_raw(encoded, page):
        raise ValueError("only its preview can be read")
    if not is_for_tifffile(page):
        return None
    _check_size(page.imagewidth, page.imagelength, location)
    return tiff_values(page, MAX_PIXELS)


def open_heic(encoded: bytes, location: str) -> "HeifFile":
    """Only the header is read so far."""
    require_extra("heic", f"reading the HEIC photo {location}", "pi_heif", error=DataError)
    import pi_heif

    photo = pi_heif.open_heif(io.BytesIO(encoded))
    _check_size(photo.size[0], photo.size[1], location)
    return photo


@contextmanager
def opened(encoded: bytes, location: str) -> Iterator[Image.Image]:
    """The file as a Pillow image. But for HEIC, only its header is read so far."""
    if is_heic(encoded):
        photo = open_heic(encoded, location)
        require_no_zeroed_data(encoded)
        yield photo.to_pillow()
        return
    Image.init()
    with Image.open(io.BytesIO(encoded), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
        _check_size(image.width, image.height, location)
        yield image


def turn_upright(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF orientation. Values other than 2 to 8 change nothing."""
    if orientation not in _TURNS:
        return pixels
    # Moving whole pixels is several times quicker than moving their bytes one by one.
    whole = np.ascontiguousarray(pixels).view("V3")[..., 0]
    return turned(whole, orientation).copy()[..., None].view(np.uint8)


def turned(array: np.ndarray, orientation: int) -> np.ndarray:
    """A view of an array whose first axes are rows and columns, with an EXIF orientation applied."""
    swap, row_step, column_step = _TURNS.get(orientation, (False, 1, 1))
    return (array.swapaxes(0, 1) if swap else array)[::row_step, ::column_step]


def rgb_pixels(image: Image.Image, location: str, rules: PixelRules, deep: Deep | None = None) -> Pixels:
    """The RGB pixels of a Pillow image of any mode. `deep` are its values, if Pillow does not hold them whole."""
    profile = image.info.get("icc_profile")
    has_extra_band = rules.revision > 1 and has_undeclared_band(image)
    if deep := deep or deep_grey(image, rules):
        image = narrowed(deep, location, rules)
    return to_srgb(image.convert("RGB") if has_extra_band else image, profile, rules)


def has_undeclared_band(image: Image.Image) -> bool:
    """Whether Pillow has taken a TIFF's fourth band for transparency, though nothing says that it is."""
    tags = getattr(image, "tag_v2", {})
    is_undeclared = image.mode == "RGBA" and BITSPERSAMPLE in tags and not tags.get(EXTRASAMPLES)
    return is_undeclared and not is_alpha(np.asarray(image))


def pillow_orientation(image: Image.Image, rules: PixelRules) -> int:
    """The EXIF orientation that a loaded Pillow image still needs."""
    try:
        exif = image.getexif()
        # Pillow falls back on XMP. Browsers, and so labelling tools, do not.
        if rules.revision > 1 and ("xmp" in image.info or "XML:com.adobe.xmp" in image.info):
            (bare := Image.Image()).info = {name: value for name, value in image.info.items() if "xmp" not in str(name)}
            exif = bare.getexif()
        return int(exif.get(ORIENTATION_TAG, 1))
    except Exception:  # Broken metadata does not spoil the pixels.
        return 1


def _decode_jpeg(encoded: bytes, header: JpegHeader, location: str, min_side: int | None, rules: PixelRules) -> Pixels:
    _check_size(header.width, header.height, location)
    pixels = decode_plain_jpeg(encoded, header, min_side)
    if header.has_several_scans and rules.revision > 1:
        require_all_scans(encoded)
    if pixels is None:
        if rules.revision > 1:
            require_whole_behind_quirks(encoded)
        return _decode_with_pillow(encoded, location, min_side, rules)[0]
    if header.profile and profile_transform(header.profile, "L" if header.channels == 1 else "RGB", rules):
        return to_srgb(Image.fromarray(pixels[..., 0] if header.channels == 1 else pixels), header.profile, rules)
    return pixels


def _decode_with_pillow(encoded: bytes, location: str, min_side: int | None, rules: PixelRules) -> tuple[Pixels, int]:
    with opened(encoded, location) as image:
        if (factor := reduction(image.height, image.width, min_side)) > 1:
            image.draft(None, (image.width // factor, image.height // factor))
        deep = deep_colour(image, encoded) if rules.revision > 1 else None
        image.load()
        return rgb_pixels(image, location, rules, deep), pillow_orientation(image, rules)


def _refusal(encoded: bytes, location: str, error: Exception, rules: PixelRules) -> DataError:
    if isinstance(error, Image.DecompressionBombError):
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        return DataError(f"{location} is past the limit of {limit:,} pixels. Downsize or remove it.")
    if not encoded:
        cause = "the file is empty. Replace"
    elif kind := other_kind(encoded):
        cause = f"it is {kind},"
    elif isinstance(error, UnidentifiedImageError) and rules.revision == 1 and (page := first_page(encoded)):
        cause = f"models of the first release read no such TIFF ({layout_in_words(page)}). Convert it to PNG"
    elif isinstance(error, UnidentifiedImageError):
        known = "JPEG, PNG, WebP, GIF, BMP, TIFF, PNM, JPEG 2000, AVIF or HEIC"
        cause = f"it is damaged, or not a {known} image. Replace, convert"
    else:
        cause = f"it is damaged ({str(error).strip()}). Replace"
    return DataError(f"cannot decode {location}: {cause} or remove it.")


def _check_size(width: int, height: int, location: str) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(
            f"{location} is {width} x {height}, past the limit of {MAX_PIXELS:,} pixels. Downsize or remove it."
        )
