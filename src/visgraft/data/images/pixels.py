"""Images that a program holds, in whatever form, as pixels; and pixels as a file."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image

from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import DEFAULT_RULES, PixelRules
from visgraft.core.sample import Pixels
from visgraft.data.images.colour import to_srgb
from visgraft.data.images.decode import (
    decode_image,
    has_undeclared_band,
    needs_both_bytes,
    opened,
    pillow_orientation,
    read_encoded,
    read_image,
    rgb_pixels,
    turn_upright,
)
from visgraft.data.images.depth import Deep, deep_colour, deep_grey, is_deep_colour, narrowed
from visgraft.data.images.kinds import is_heic


def as_pixels(image: Any, location: str, min_side: int | None = None, rules: PixelRules = DEFAULT_RULES) -> Pixels:
    """Upright RGB from a path, a file's bytes, a Pillow image, an array or a tensor."""
    if isinstance(image, bytes):
        return decode_image(image, location, min_side, rules)
    if isinstance(image, str | os.PathLike):
        return read_image(image, min_side, rules)
    if isinstance(image, Image.Image):
        if needs_both_bytes(image, rules) and (encoded := _file_of(image)):
            return decode_image(encoded, location, min_side, rules)
        try:
            image.load()
        except (OSError, ValueError, SyntaxError) as error:
            raise DataError(f"cannot decode {location}: it is damaged ({error}). Replace or remove it.") from error
        return turn_upright(rgb_pixels(image, location, rules), pillow_orientation(image, rules))
    array = _channels_last(image, location)
    if deep := _deep_array(array):
        return to_srgb(narrowed(deep, location, rules), None, rules)
    if array.shape[2] == 4 and (rules.revision == 1 or _is_alpha(array[..., 3])):
        return to_srgb(Image.fromarray(array), None, rules)
    return np.array(np.broadcast_to(array[..., :3], (*array.shape[:2], 3)), order="C")


def unsettled(image: Any) -> Deep | Image.Image | None:
    """What a set's rules depend on: a deep image's values, or a transparent one as RGBA. Others are not decoded."""
    try:
        if isinstance(image, str | os.PathLike):
            image = read_encoded(image)
        if isinstance(image, Image.Image):
            return _unsettled(image, _file_of(image) if is_deep_colour(image) else None)
        if not isinstance(image, bytes):
            array = _channels_last(image, "")
            return _deep_array(array) or (
                Image.fromarray(array) if array.shape[2] == 4 and _is_alpha(array[..., 3]) else None
            )
        if image.startswith(b"\xff\xd8") or is_heic(image):
            return None
        with opened(image, "") as file:
            return _unsettled(file, image)
    except MemoryError:
        raise
    except Exception:  # Decoding it will say what is wrong.
        return None


def _unsettled(image: Image.Image, encoded: bytes | None) -> Deep | Image.Image | None:
    deep = deep_colour(encoded, "", DEFAULT_RULES) if encoded and is_deep_colour(image) else None
    if deep := deep or deep_grey(image, DEFAULT_RULES):
        return deep._replace(alpha=None) if has_undeclared_band(image) else deep
    return image.convert("RGBA") if image.has_transparency_data and not has_undeclared_band(image) else None


def _file_of(image: Image.Image) -> bytes | None:
    """The bytes behind an image that is open at its first frame."""
    if (file := getattr(image, "fp", None)) is None or file.closed or image.tell():
        return None
    file.seek(0)
    return bytes(file.read())


def _deep_array(array: np.ndarray) -> Deep | None:
    if array.dtype == np.uint8:
        return None
    alpha = (array[..., 3] >> 8).astype(np.uint8) if array.shape[2] == 4 and _is_alpha(array[..., 3]) else None
    return Deep(array[..., :3], alpha=alpha)


def _is_alpha(band: np.ndarray) -> bool:
    """An array cannot say what its fourth channel is. Transparency is mostly all or nothing, and light is not."""
    return bool(((band == 0) | (band == np.iinfo(band.dtype).max)).mean() >= 0.5)


def _channels_last(image: Any, location: str) -> np.ndarray:
    """An array or tensor as uint8 or uint16, with 1, 3 or 4 channels."""
    is_tensor = hasattr(image, "detach")
    array = np.asarray(image.detach().cpu() if is_tensor else image)
    if array.ndim == 2:
        array = array[..., None]
    # Where the shape leaves a doubt, a tensor has its channels first and an array has them last.
    elif array.ndim == 3 and array.shape[0] in (1, 3, 4) and (is_tensor or array.shape[2] not in (1, 3, 4)):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise DataError(f"{location} has an image of shape {array.shape}. Give one image with 1, 3 or 4 channels.")
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise DataError(
            f"{location} has {array.dtype} pixels that are neither uint8, uint16 nor floats from 0 to 1. "
            "Take normalisation out of the dataset's transform: the model's own is applied later."
        )
    return array


def encode_png(pixels: Pixels) -> bytes:
    """A file for pixels that came without one."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
