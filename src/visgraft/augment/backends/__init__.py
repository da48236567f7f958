"""Backends apply passes. Each has `render(images, passes, scaling, out)`.

`images` are uint8 HWC. `out` is NCHW in shape, with any strides; each image lands at the top left of its place there.
"""

from collections.abc import Callable, Sequence

import torch

from visgraft.augment.backends import reference
from visgraft.augment.inputs import Image
from visgraft.augment.params import Pass, Scaling
from visgraft.core.errors import PipelineError

BACKENDS = ("auto", "numba", "torch")

Render = Callable[[Sequence[Image], Sequence[Pass], Scaling, torch.Tensor], None]


def choose_backend(name: str, device: torch.device) -> Render:
    """The `render` function for images on `device`."""
    if name == "torch" or (name == "auto" and device.type != "cpu"):
        return reference.render
    if device.type != "cpu":
        raise PipelineError(f'the numba backend runs on the CPU, but the images are on {device}. Use backend="auto".')
    # Numba is slow to import, so only its users pay for it.
    from visgraft.augment.backends import fused

    return fused.render
