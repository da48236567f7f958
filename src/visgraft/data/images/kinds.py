"""Telling what a file is that cannot be read, so that a sound one is not called damaged."""

import re
from typing import TYPE_CHECKING

from visgraft.data.images.jpeg import jpeg_bits
from visgraft.data.images.tiff import first_page, is_for_tifffile, layout_in_words

if TYPE_CHECKING:
    from tifffile import TiffPage

_RAW = "a camera's RAW file. Develop it to JPEG or TIFF"
_VIDEO = "a video. Save its frames as images"
_CONVERT = "Convert it to PNG"
_HEIC = re.compile(rb"....ftyp(?:he[iv][cxms]|m[is]f1(?!.{0,40}avi[fs]))", re.DOTALL)
_SIGNATURES = {
    rb"....ftypcrx |II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|II\x1a\0\0\0HEAPCCDR": _RAW,
    rb"....(?:ftyp(?!avi[fs]|he[iv]|m[is]f1)|moov|mdat)": _VIDEO,
    rb"RIFF....AVI |\x1aE\xdf\xa3|FLV\x01|\0\0\x01[\xba\xb3]|0&\xb2u": _VIDEO,
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL image. {_CONVERT}",
    rb".{128}DICM": f"a DICOM file. {_CONVERT} with 16 bits",
    rb"%PDF|%!PS": f"a PDF or PostScript document. {_CONVERT}",
    rb"8BPS": f"a Photoshop document. {_CONVERT}",
    rb"v/1\x01|#\?RADIANCE": f"a floating-point HDR image. {_CONVERT}",
    rb"\x93NUMPY": f"a NumPy array. {_CONVERT}",
    rb"(?i:.{0,400}<(?:!doctype html|html))": "a web page. Download the image again",
    rb".{0,400}<svg": f"an SVG drawing. {_CONVERT}",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
_DNG_VERSION, _MAKE, _SUB_IMAGES = 50706, 271, 330


def is_heic(encoded: bytes) -> bool:
    return _HEIC.match(encoded) is not None


def other_kind(encoded: bytes) -> str | None:
    """What the file is and what to do about it, if it is of a known kind that is not read."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, encoded, re.DOTALL):
            return kind
    if (bits := jpeg_bits(encoded)) in range(9, 17):
        return f"a JPEG of {bits} bits. {_CONVERT} with 16 bits"
    if (page := first_page(encoded)) is None:
        return None
    if is_raw(encoded, page):
        return _RAW
    if is_for_tifffile(page) or (page.bitspersample in (1, 2, 4, 8) and page.samplesperpixel <= 4):
        return None
    return (
        f"a TIFF with {layout_in_words(page)}, in a layout that is not read. "
        "Save one or three bands as a PNG of 8 or 16 bits"
    )


def is_raw(encoded: bytes, page: "TiffPage") -> bool:
    """Most RAW files are TIFFs, whose first image is only a preview."""
    has_preview = _MAKE in page.tags and _SUB_IMAGES in page.tags and page.subfiletype == 1
    return has_preview or _DNG_VERSION in page.tags or encoded[8:11] == b"CR\2"
