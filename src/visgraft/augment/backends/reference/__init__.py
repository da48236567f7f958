"""The plain torch backend. It runs on any device, and it defines what every other backend must give."""

from collections.abc import Sequence

import numpy as np
import torch

from visgraft.augment.backends.reference.geometry import flip, reframe
from visgraft.augment.backends.reference.steps import apply_steps
from visgraft.augment.backends.reference.upload import upload
from visgraft.augment.inputs import Image
from visgraft.augment.params import Pass, Scaling

# On the CPU a few images at a time stay in cache; an accelerator does best with all at once.
_CPU_GROUP = 4


def render(images: Sequence[Image], passes: Sequence[Pass], scaling: Scaling, out: torch.Tensor) -> None:
    """Apply the passes in float32. Images that share their sizes throughout go through each step together."""
    channels = out.shape[1]
    scale, shift = upload(np.stack([scaling.scale, scaling.shift])[:, :channels, None, None], out.device, torch.float32)
    is_even = all((each.sizes == each.sizes[0]).all() for each in passes)
    together = 1 if not is_even else _CPU_GROUP if out.is_cpu else len(images)
    for first in range(0, len(images), together):
        part = slice(first, first + together)
        pixels = _channels_first(images[part])
        for whole_pass in passes:
            one_pass = whole_pass.select(part)
            batch = flip(_framed(pixels, one_pass), one_pass.flips)
            pixels = batch = apply_steps(batch, one_pass.steps, one_pass.arguments)
        height, width = batch.shape[2:]
        out[part, :, :height, :width] = (
            batch.clamp(0, 255).round() if out.dtype == torch.uint8 else batch * scale + shift
        )


def _channels_first(images: Sequence[Image]) -> list[torch.Tensor] | torch.Tensor:
    if isinstance(images, torch.Tensor):
        return images.permute(0, 3, 1, 2)
    # The copy is for NumPy arrays that are read-only or run backwards, which torch cannot share.
    sources = [torch.from_numpy(each.copy()) if isinstance(each, np.ndarray) else each for each in images]
    return [source.permute(2, 0, 1) for source in sources]


def _framed(pixels: list[torch.Tensor] | torch.Tensor, one_pass: Pass) -> torch.Tensor:
    """A float32 batch that shares no memory with the caller's uint8 images."""
    if isinstance(pixels, torch.Tensor) and one_pass.keeps_frame(np.full((len(pixels), 2), pixels.shape[2:])).all():
        return pixels.to(torch.float32, memory_format=torch.contiguous_format)
    images = [reframe(*each, one_pass.filter) for each in zip(pixels, one_pass.windows, strict=True)]
    if len({image.dtype for image in images}) > 1:
        images = [image.float() for image in images]
    return torch.stack(images).float()
