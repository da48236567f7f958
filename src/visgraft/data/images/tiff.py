"""The TIFF files of instruments and maps, which Pillow refuses or misreads. tifffile reads them."""

import io
import logging
import math
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from visgraft.data.images.colour import is_alpha
from visgraft.data.images.depth import Deep
from visgraft.data.images.jpeg import ORIENTATION_TAG

if TYPE_CHECKING:
    from tifffile import TiffPage

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2
_PROFILE_TAG, _NO_DATA_TAG = 34675, 42113
_NUMBERS = {1: "integers", 2: "signed integers", 3: "floating-point numbers"}
# None, LZW, two of JPEG, two of Deflate, and PackBits.
_EVERYDAY_COMPRESSIONS = (1, 5, 6, 7, 8, 32946, 32773)

# They would remark on an odd tag at every decode, and name no file.
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def first_page(encoded: bytes) -> "TiffPage | None":
    """The header of a TIFF's first image. None for other files, and for a damaged header."""
    if encoded.startswith(_SIGNATURES):
        import tifffile

        with suppress(Exception):
            return tifffile.TiffFile(io.BytesIO(encoded)).pages.first
    return None


def is_for_tifffile(page: "TiffPage") -> bool:
    """Whether it is grey or RGB, but not an everyday picture of up to 8 bits."""
    bits, bands = page.bitspersample, page.samplesperpixel
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or not isinstance(bits, int) or bits < 8:
        return False
    if bands > 4 or page.imagedepth > 1 or page.dtype is None or page.dtype.kind not in "uif":
        return False
    has_extra_bands = bands > (3 if page.photometric == _RGB else 1)
    return page.dtype != np.uint8 or has_extra_bands or page.compression not in _EVERYDAY_COMPRESSIONS


def layout_in_words(page: "TiffPage") -> str:
    bands, numbers = page.samplesperpixel, _NUMBERS.get(page.sampleformat, "complex numbers")
    return f"{bands} band{'s' * (bands > 1)} of {page.bitspersample}-bit {numbers}"


def tiff_values(page: "TiffPage", max_pixels: int) -> Deep:
    """The values of a page that `is_for_tifffile`. Raises errors of any type for a damaged one."""
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise ValueError("the file is truncated")
    if len(page.dataoffsets) < math.prod(page.chunked) or page.tilewidth * page.tilelength > max_pixels:
        raise ValueError("its strips or tiles do not fit its size")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    bands = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    bands = bands.astype(np.int16) if bands.dtype == np.int8 else bands
    top = 1 if bands.dtype.kind == "f" else min(2**page.bitspersample - 1, 65535)
    values, alpha = _colours_and_alpha(bands, page)
    holes = np.isnan(values).any(axis=2) if top == 1 else np.zeros(values.shape[:2], bool)
    # In 8 bits, the value for no data is also an everyday colour, and sets no scale.
    if bands.dtype != np.uint8 and (no_data := page.tags.valueof(_NO_DATA_TAG)):
        with suppress(ValueError), np.errstate(over="ignore"):
            holes |= (values == float(no_data.replace(",", "."))).all(axis=2)
    if page.photometric == _WHITE_IS_ZERO:
        values = top - (values.astype(np.int64) if values.dtype.kind == "i" or values.dtype == np.uint32 else values)
    orientation = page.tags.valueof(ORIENTATION_TAG)
    return Deep(
        values, top, alpha, holes if holes.any() else None, page.tags.valueof(_PROFILE_TAG),
        int(orientation) if isinstance(orientation, int) else 1,
    )  # fmt: skip


def encode_tiff(deep: Deep) -> bytes:
    """A file from which `tiff_values` gives these integers back. Their holes must all hold one value."""
    import tifffile

    bands, bits = deep.values, deep.top.bit_length()
    if deep.alpha is not None:
        bands = np.dstack([bands, np.rint(deep.alpha * (_opaque(bands, bits) / 255)).astype(bands.dtype)])
    no_data = [] if deep.holes is None else [(_NO_DATA_TAG, "s", 0, str(deep.values[deep.holes][0, 0]), True)]
    is_packed = bands.dtype == np.uint16 and bits < 16
    tifffile.imwrite(
        file := io.BytesIO(),
        bands[..., 0] if bands.shape[2] == 1 else bands,
        photometric=_RGB if deep.values.shape[2] == 3 else _BLACK_IS_ZERO,
        extrasamples=None if deep.alpha is None else [_ALPHA],
        bitspersample=bits if is_packed else None,
        compression=None if is_packed else "zlib",
        iccprofile=deep.profile,
        extratags=no_data,
        metadata=None,
    )
    return file.getvalue()


def _colours_and_alpha(bands: np.ndarray, page: "TiffPage") -> tuple[np.ndarray, np.ndarray | None]:
    """GDAL calls the first band grey and the others unspecified, also when they are red, green and blue."""
    kinds = [0] * (bands.shape[2] - len(page.extrasamples)) + list(page.extrasamples)
    if not page.extrasamples and bands.shape[2] == 4 and bands.dtype.kind == "u" and is_alpha(bands):
        kinds[3] = _ALPHA  # OpenCV writes no ExtraSamples.
    place = next((place for place, kind in enumerate(kinds) if kind in (_PREMULTIPLIED, _ALPHA)), None)
    values = bands[..., : 3 if (place or len(kinds)) >= 3 else 1]
    if place is None:
        return values, None
    share = np.nan_to_num(bands[..., place] / np.float32(_opaque(bands, page.bitspersample))).clip(0, 1)
    if kinds[place] == _PREMULTIPLIED:
        straight = values / np.where(share > 0, share, 1)[..., None]
        straight = straight.clip(max=_opaque(bands, page.bitspersample))
        values = (straight if bands.dtype.kind == "f" else np.rint(straight)).astype(bands.dtype)
    return values, np.rint(share * 255).astype(np.uint8)


def _opaque(bands: np.ndarray, bits: int) -> int:
    if bands.dtype.kind == "f":
        return 1
    return 2**bits - 1 if bands.dtype == np.uint16 else int(np.iinfo(bands.dtype).max)
