"""Checks what a pipeline is called with, so that no backend can read out of bounds."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image as Pillow

from visgraft.core.errors import PipelineError
from visgraft.core.sample import Pixels

CHANNELS = (1, 3, 4)
# Pillow's weights, in 65536ths. Whole numbers give the same levels on every device.
_GREY_WEIGHTS = (19595, 38470, 7471)

Image = Pixels | torch.Tensor
Images = Image | Sequence[Image]


def checked_images(images: Images) -> Sequence[Image]:
    """A sequence of uint8 (height, width, channels) images. Those on the CPU become NumPy arrays, without a copy."""
    if isinstance(images, np.ndarray | torch.Tensor):
        if images.ndim != 4:
            raise PipelineError(
                f"a batch of images has the shape (count, height, width, channels), not {tuple(images.shape)}. "
                "Pass a single image as a list, [image]."
            )
    elif not isinstance(images, Sequence) or isinstance(images, str):
        raise PipelineError(f"a pipeline takes a uint8 NHWC batch or a list of images, not a {type(images).__name__}.")
    if not len(images):
        raise PipelineError("the batch holds no images. Pass at least one.")
    if not isinstance(images, Sequence):
        batch = _numpy_if_on_cpu(images, "the batch")
        _checked_image(batch[0], "each image of the batch")
        return cast(Sequence[Image], batch)
    checked = [_checked_image(image, f"image {position}") for position, image in enumerate(images)]
    for position, image in enumerate(checked):
        if (image.shape[2], image.device) != (checked[0].shape[2], checked[0].device):
            raise PipelineError(
                f"image {position} has {image.shape[2]} channels on {image.device}, but image 0 has "
                f"{checked[0].shape[2]} on {checked[0].device}. Convert them all to RGB, on one device."
            )
    return checked


def sizes_of(images: Sequence[Image]) -> NDArray[np.int64]:
    """(count, 2): each image's height and width."""
    if isinstance(images, np.ndarray | torch.Tensor):
        return np.full((len(images), 2), images.shape[1:3], np.int64)
    return np.array([image.shape[:2] for image in images], np.int64)


def as_grey(images: Sequence[Image]) -> Sequence[Image]:
    """The images with one channel. A fourth is dropped."""
    if images[0].shape[2] == 1:
        return images
    if isinstance(images, torch.Tensor):
        return cast(Sequence[Image], _grey(images))
    return [_grey(image) for image in images]


def _grey(pixels: Image) -> Image:
    if isinstance(pixels, np.ndarray):
        return np.asarray(Pillow.fromarray(pixels).convert("L"))[..., None]
    red, green, blue = (pixels[..., at : at + 1].int() * weight for at, weight in enumerate(_GREY_WEIGHTS))
    return ((red + green + blue + 2**15) >> 16).to(torch.uint8)


def _checked_image(image: Any, name: str) -> Image:
    if isinstance(image, Pillow.Image) and image.mode in ("L", "RGB", "RGBA"):
        image = np.atleast_3d(np.asarray(image))
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise PipelineError(f"{name} is a {type(image).__name__}. Pass a uint8 array or tensor, or an RGB image.")
    image = _numpy_if_on_cpu(image, name)
    shape = tuple(image.shape)
    if len(shape) != 3 or shape[2] not in CHANNELS or 0 in shape:
        is_channels_first = len(shape) == 3 and shape[0] in CHANNELS
        fix = "Move the channels last: NHWC, not NCHW." if is_channels_first else "Convert it to RGB."
        raise PipelineError(f"{name} has the shape {shape}, where (height, width, 1, 3 or 4) is due. {fix}")
    return image


def _numpy_if_on_cpu(pixels: Image, name: str) -> Image:
    if pixels.dtype != (np.uint8 if isinstance(pixels, np.ndarray) else torch.uint8):
        raise PipelineError(f"{name} holds {pixels.dtype} values. Pass uint8 pixels in 0..255.")
    return pixels.numpy() if isinstance(pixels, torch.Tensor) and pixels.is_cpu else pixels
