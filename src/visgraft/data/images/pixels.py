"""Images that a program holds, in whatever form, as pixels; and pixels as a file."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, COMPRESSION, IMAGEWIDTH

from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import DEFAULT_RULES, PixelRules
from visgraft.core.sample import Pixels
from visgraft.data.images.colour import has_unused_alpha, is_alpha, is_opaque, to_srgb
from visgraft.data.images.decode import (
    decode_image,
    deep_tiff,
    has_undeclared_band,
    open_heic,
    opened,
    pillow_orientation,
    read_encoded,
    read_image,
    rgb_pixels,
    turn_upright,
)
from visgraft.data.images.depth import Deep, deep_colour, deep_grey, narrowed
from visgraft.data.images.jpeg import ORIENTATION_TAG
from visgraft.data.images.kinds import is_heic
from visgraft.data.images.tiff import first_page


def as_pixels(image: Any, location: str, min_side: int | None = None, rules: PixelRules = DEFAULT_RULES) -> Pixels:
    """Upright RGB from a path, a file's bytes, a Pillow image, an array or a tensor."""
    if isinstance(image, bytes):
        return decode_image(image, location, min_side, rules)
    if isinstance(image, str | os.PathLike):
        return read_image(image, min_side, rules)
    if isinstance(image, Image.Image):
        if rules.revision > 1 and (encoded := _file_of(image)):
            return decode_image(encoded, location, min_side, rules)
        try:
            image.load()
        except (OSError, ValueError, SyntaxError) as error:
            raise DataError(f"cannot decode {location}: it is damaged ({error}). Replace or remove it.") from error
        if rules.revision > 1 and _is_misread_tiff(image, rules):
            raise DataError(f"{location} is a TIFF that Pillow does not load rightly. Give its path or its bytes.")
        return turn_upright(rgb_pixels(image, location, rules), pillow_orientation(image, rules))
    array = _channels_last(image, location)
    if deep := _deep_array(array):
        return to_srgb(narrowed(deep, location, rules), None, rules)
    if array.shape[2] == 4 and (rules.revision == 1 or is_alpha(array)):
        return to_srgb(Image.fromarray(array), None, rules)
    return np.array(np.broadcast_to(array[..., :3], (*array.shape[:2], 3)), order="C")


def unsettled(image: Any) -> Deep | Image.Image | None:
    """What a set's rules depend on: a deep image's values, or a transparent one as RGBA. Others are not decoded."""
    try:
        if isinstance(image, str | os.PathLike):
            image = read_encoded(image)
        if isinstance(image, Image.Image) and not (encoded := _file_of(image)):
            return deep_grey(image, DEFAULT_RULES) or _transparent(image)
        image = encoded if isinstance(image, Image.Image) else image
        if not isinstance(image, bytes):
            array = _channels_last(image, "")
            return _deep_array(array) or (
                _transparent(Image.fromarray(array)) if array.shape[2] == 4 and is_alpha(array) else None
            )
        if image.startswith(b"\xff\xd8") or (is_heic(image) and not open_heic(image, "").has_alpha):
            return None
        if deep := deep_tiff(image, ""):
            if deep.takes_levels:
                return deep
            (file := narrowed(deep, "", DEFAULT_RULES)).info["icc_profile"] = deep.profile
            return _transparent(file)
        with opened(image, "") as file:
            return deep_colour(file, image) or deep_grey(file, DEFAULT_RULES) or _transparent(file)
    except MemoryError:
        raise
    except Exception:  # Decoding it will say what is wrong.
        return None


def _transparent(image: Image.Image) -> Image.Image | None:
    if not image.has_transparency_data or has_undeclared_band(image):
        return None
    if is_opaque(image) or has_unused_alpha(image):
        return None
    return image if image.mode == "RGBA" else image.convert("RGBA")


def _file_of(image: Image.Image) -> bytes | None:
    """The bytes behind a Pillow image that is not yet loaded, if loading may lose or spoil its values."""
    if image.format not in ("TIFF", "PNG", "PPM", "JPEG2000") or not getattr(image, "tile", None) or image.tell():
        return None
    if (file := getattr(image, "fp", None)) is None or getattr(file, "closed", False):
        return None
    file.seek(0)
    return bytes(file.read())


def _is_misread_tiff(image: Image.Image, rules: PixelRules) -> bool:
    if not (tags := getattr(image, "tag_v2", None)):
        return False
    is_swapped = image.mode in ("I", "F") and tags.prefix == b"MM" and tags.get(COMPRESSION, 1) != 1
    is_halved = rules.levels and image.mode in ("RGB", "RGBA") and tags.get(BITSPERSAMPLE, (8,))[0] > 8
    # Where Pillow maps a file that is to be turned, it cuts the rows at the length that they have once turned.
    page = first_page(mapped[:]) if (mapped := getattr(image, "map", None)) else None
    is_turned = page is not None and page.tags.valueof(ORIENTATION_TAG) in (5, 6, 7, 8)
    is_sheared = is_turned and tags[IMAGEWIDTH] == image.width != image.height
    return bool(is_swapped or is_halved or is_sheared)


def _deep_array(array: np.ndarray) -> Deep | None:
    if array.dtype == np.uint8:
        return None
    alpha = (array[..., 3] >> 8).astype(np.uint8) if array.shape[2] == 4 and is_alpha(array) else None
    return Deep(array[..., :3], alpha=alpha)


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
