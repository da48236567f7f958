"""Images of more than 8 bits a channel: their values, and those as 8 bits."""

import io
import sys
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION

from visgraft.core.console import log
from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import PixelRules

_WHITE_IS_ZERO = 0
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_warned: set[tuple[int, int]] = set()


class Deep(NamedTuple):
    """`values` is (height, width, 1 or 3), and brighter where higher. `top` is white as the file declares it."""

    values: np.ndarray
    top: int = 65535
    alpha: np.ndarray | None = None


def deep_grey(image: Image.Image, rules: PixelRules) -> Deep | None:
    """The values of a grey image of integers or floats, or None for one of 8 bits."""
    if not image.mode.startswith(("I", "F")):
        return None
    values, top, alpha = np.asarray(image), 1 if image.mode == "F" else 65535, None
    if "transparency" in image.info:
        alpha = np.where(values == image.info["transparency"], 0, 255).astype(np.uint8)
    if rules.revision > 1 and (tags := getattr(image, "tag_v2", None)):
        top = min(top, 2 ** tags.get(BITSPERSAMPLE, (16,))[0] - 1)
        if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
            values = top - values
    return Deep(values[..., None], top, alpha)


def is_deep_colour(image: Image.Image) -> bool:
    """Whether this is a file with several 16-bit channels, not yet loaded. Loading keeps only their high bytes."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.mode not in ("RGB", "RGBA"):
        return False
    if tags := getattr(image, "tag_v2", None):
        return bool(tags.get(BITSPERSAMPLE, (8,))[0] == 16)
    if image.tile[0].codec_name == "ppm":
        return _ppm_top(image) > 255
    return image.format == "PNG" and str(image.tile[0].args).endswith(";16B")


def has_planes(image: Image.Image) -> bool:
    """Whether a TIFF stores its bands one after another. Pillow takes those for 8 bits unless they are compressed."""
    return bool(getattr(image, "tag_v2", {}).get(PLANAR_CONFIGURATION) == 2)


def deep_colour(encoded: bytes, location: str, rules: PixelRules) -> Deep:
    """The values of a file that `is_deep_colour`. Told that the byte order is the other, Pillow gives the low bytes."""
    halves = []
    for is_low in (False, True):
        with Image.open(io.BytesIO(encoded), formats=("PNG", "TIFF", "PPM")) as image:
            if image.format == "PPM":
                stored = np.frombuffer(encoded, ">u2", image.height * image.width * 3, image.tile[0].offset)
                scaled = np.rint(stored * (65535 / _ppm_top(image))).clip(0, 65535)  # As Pillow scales grey.
                return Deep(scaled.astype(np.uint16).reshape(image.height, image.width, 3))
            if image.tile[0].args == "LA;16B":  # Its four bytes fit one pixel, and it has no other order.
                image.tile = [image.tile[0]._replace(args="RGBA")]
                pairs = np.asarray(image).view(">u2")
                return Deep(pairs[..., :1], alpha=(pairs[..., 1] >> 8).astype(np.uint8))
            if is_low and has_planes(image) and image.tile[0].codec_name == "libtiff" and rules.levels:
                raise DataError(
                    f"cannot decode {location}: it is a compressed 16-bit TIFF with its bands in separate planes, of "
                    "which only the high 8 bits can be read. Save it uncompressed, or with its bands interleaved."
                )
            order = "B" if encoded.startswith(b"MM") else "L"
            image.tile = [tile._replace(args=_unpacking(tile.args, order, is_low=is_low)) for tile in image.tile]
            halves.append(np.asarray(image))
            key = image.info.get("transparency")
    high, low = halves
    values = high[..., :3].astype(np.uint16) << 8 | low[..., :3]
    if key is not None:
        return Deep(values, alpha=np.where((values == key).all(axis=2), 0, 255).astype(np.uint8))
    return Deep(values, alpha=high[..., 3] if high.shape[2] == 4 else None)


def narrowed(deep: Deep, location: str, rules: PixelRules) -> Image.Image:
    """The image with 8 bits a channel. Pillow's own conversion clips, so that nearly all turns white."""
    values, are_floats = deep.values, deep.values.dtype.kind == "f"
    if rules.levels and not are_floats:
        black, white = rules.levels
        values = (values.astype(np.float64 if values.itemsize > 2 else np.float32) - black).clip(0, white - black)
    else:
        black, white = 0, deep.top
        if not 0 <= values.min() <= values.max() <= white:
            raise DataError(
                f"cannot decode {location}: its {'floating-point ' * are_floats}values run from {values.min()} to "
                f"{values.max()}, outside 0 to {white}, so black and white are unknown. Save it with 8 or 16 bits."
            )
    pixels = np.rint(values * np.float32(255 / (white - black))).astype(np.uint8)
    if location and rules.revision > 1 and not are_floats and (black, white) not in _warned:
        _warn_if_lost(deep.values, black, white, location)
    # Beside colours of 10 to 14 bits, a band that stays as low is light, or opaque at their depth. It would hide all.
    if deep.alpha is not None and not (rules.levels and deep.alpha.max() < 64):
        pixels = np.dstack([pixels, deep.alpha])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _warn_if_lost(values: np.ndarray, black: int, white: int, location: str) -> None:
    """Say once that images are on another scale than a model's or a set's."""
    thinned = values[::4, ::4]
    low, high = int(thinned.min()), int(thinned.max())
    is_clipped = ((thinned < black) | (thinned > white)).mean() > 0.5
    is_dark = black == 0 and 255 < high <= white // 16
    if (is_clipped or is_dark) and low < high:
        _warned.add((black, white))
        log.warning(
            "%s has values from about %d to %d, but black is %d and white is %d here, so little of it shows. "
            "Save it, and others like it, on the scale of the training images.", location, low, high, black, white,
        )  # fmt: skip


def _ppm_top(image: ImageFile.ImageFile) -> int:
    args = image.tile[0].args
    return int(args[-1]) if isinstance(args, tuple) else 255


def _unpacking(args: tuple | str | None, order: str, *, is_low: bool) -> tuple | str:
    """A tile's arguments, whose first is a raw mode such as "RGB;16B", or the letter of one band."""
    if isinstance(args, tuple):
        return (_unpacking(args[0], order, is_low=is_low), *args[1:])
    bands, _, depth = str(args).partition(";")
    order = depth[-1] if depth else order
    return f"{bands};16{_OTHER_BYTE[order] if is_low else order}"
