"""Telling what a file is that cannot be read, so that a sound one is not called damaged."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress

from PIL import TiffImagePlugin as Tiff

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
_DNG_VERSION, _MAKE, _SUBFILE_TYPE = 50706, 271, 254
_NUMBERS = {1: "integers", 2: "signed integers", 3: "floating-point numbers"}


def is_heic(encoded: bytes) -> bool:
    return _HEIC.match(encoded) is not None


def other_kind(encoded: bytes) -> str | None:
    """What the file is and what to do about it, if it is of a known kind that is not read."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, encoded, re.DOTALL):
            return kind
    with suppress(Exception):  # Then it is no TIFF, or a damaged one.
        tags = Tiff.ImageFileDirectory_v2(encoded[: 16 if encoded[2] == 43 else 8])
        (file := io.BytesIO(encoded)).seek(tags.next)
        tags.load(file)
        return raw_kind(encoded, tags) or _odd_tiff(tags)
    return None


def raw_kind(encoded: bytes, tags: Mapping[int, object]) -> str | None:
    """Most RAW files are TIFFs, whose first image is only a preview."""
    if not tags:
        return None
    has_preview = _MAKE in tags and Tiff.SUBIFD in tags and tags.get(_SUBFILE_TYPE) == 1
    return _RAW if has_preview or _DNG_VERSION in tags or encoded[8:11] == b"CR\2" else None


def _odd_tiff(tags: Tiff.ImageFileDirectory_v2) -> str | None:
    bits, bands = tags[Tiff.BITSPERSAMPLE][0], tags.get(Tiff.SAMPLESPERPIXEL, 1)
    number, photometric = tags.get(Tiff.SAMPLEFORMAT, (1,))[0], tags[Tiff.PHOTOMETRIC_INTERPRETATION]
    layout = (tags.prefix, photometric, (number,), 1, (bits,) * bands, tags.get(Tiff.EXTRASAMPLES, ()))
    has_extra_plane = tags.get(Tiff.PLANAR_CONFIGURATION) == 2 and tags.get(Tiff.EXTRASAMPLES) == (0,)
    if layout in Tiff.OPEN_INFO and not has_extra_plane:
        return None
    return (
        f"a TIFF with {bands} band{'s' * (bands > 1)} of {bits}-bit {_NUMBERS[number]}, in a layout that is not read. "
        "Save one or three bands as a PNG of 8 or 16 bits"
    )
