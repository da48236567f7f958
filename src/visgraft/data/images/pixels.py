"""Images that a program holds, in whatever form, as pixels; and pixels as a file."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image

from visgraft.core.errors import DataError
from visgraft.core.sample import Pixels
from visgraft.data.images.decode import decode_image, pillow_orientation, read_image, rgb_pixels, turn_upright


def as_pixels(image: Any, location: str, min_side: int | None = None) -> Pixels:
    """Upright RGB from a path, a file's bytes, a Pillow image, an array or a tensor."""
    if isinstance(image, bytes):
        return decode_image(image, location, min_side)
    if isinstance(image, str | os.PathLike):
        return read_image(image, min_side)
    if isinstance(image, Image.Image):
        try:
            image.load()
        except (OSError, ValueError, SyntaxError) as error:
            raise DataError(f"cannot decode {location}: it is damaged ({error}). Replace or remove it.") from error
        return turn_upright(rgb_pixels(image, location), pillow_orientation(image))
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
    if array.dtype != np.uint8:
        raise DataError(
            f"{location} has {array.dtype} pixels that are neither uint8 nor floats from 0 to 1. "
            "Take normalisation out of the dataset's transform: the model's own is applied later."
        )
    if array.shape[2] == 4:
        return rgb_pixels(Image.fromarray(array), location)
    return np.array(np.broadcast_to(array, (*array.shape[:2], 3)), order="C")


def encode_png(pixels: Pixels) -> bytes:
    """A file for pixels that came without one."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
