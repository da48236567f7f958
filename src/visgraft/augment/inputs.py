"""Checks what a pipeline is called with, so that no backend can read out of bounds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image as Pillow

from visgraft.core.errors import PipelineError
from visgraft.core.sample import Pixels

Image = Pixels | torch.Tensor
Images = Image | Sequence[Image]


def as_image_list(images: Images) -> list[Image]:
    """Split a batch into uint8 (height, width, 3) images. Those on the CPU become NumPy arrays, without a copy."""
    if isinstance(images, np.ndarray | torch.Tensor):
        if images.ndim != 4:
            raise PipelineError(
                f"a batch of images has the shape (count, height, width, 3), not {tuple(images.shape)}. "
                "Pass a single image as a list, [image]."
            )
        images = list(_numpy_if_on_cpu(images, "the batch"))
    elif not isinstance(images, Sequence) or isinstance(images, str):
        raise PipelineError(f"a pipeline takes a uint8 NHWC batch or a list of images, not a {type(images).__name__}.")
    if not images:
        raise PipelineError("the batch holds no images. Pass at least one.")
    return [checked_image(image, f"image {position}") for position, image in enumerate(images)]


def checked_image(image: Any, name: str) -> Image:
    """Return `image` if it is uint8 (height, width, 3), or raise an error that calls it `name`."""
    if isinstance(image, Pillow.Image) and image.mode == "RGB":
        image = np.asarray(image)
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise PipelineError(f"{name} is a {type(image).__name__}. Pass a uint8 array or tensor, or an RGB image.")
    image = _numpy_if_on_cpu(image, name)
    shape = tuple(image.shape)
    if len(shape) != 3 or shape[2] != 3 or 0 in shape:
        fix = "Move the channels last." if len(shape) == 3 and shape[0] == 3 else "Convert it to RGB."
        raise PipelineError(f"{name} has the shape {shape}, where (height, width, 3) is due. {fix}")
    return image


def _numpy_if_on_cpu(pixels: Image, name: str) -> Image:
    if pixels.dtype != (np.uint8 if isinstance(pixels, np.ndarray) else torch.uint8):
        raise PipelineError(f"{name} holds {pixels.dtype} values. Pass uint8 pixels in 0..255.")
    return pixels.numpy() if isinstance(pixels, torch.Tensor) and pixels.is_cpu else pixels
