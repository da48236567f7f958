"""Backends apply `Params`. Each has `render(images, params, out)`, where `out` is NCHW in shape."""

from collections.abc import Callable, Sequence

import torch

from visgraft.augment.backends import reference
from visgraft.augment.inputs import Image
from visgraft.augment.params import Params
from visgraft.core.errors import PipelineError

BACKENDS = ("auto", "numba", "torch")


def choose_backend(name: str, device: torch.device) -> Callable[[Sequence[Image], Params, torch.Tensor], None]:
    """The `render` function for images on `device`."""
    if name == "torch" or (name == "auto" and device.type != "cpu"):
        return reference.render
    if device.type != "cpu":
        raise PipelineError(f'the numba backend runs on the CPU, but the images are on {device}. Use backend="auto".')
    # Numba is slow to import, so only its users pay for it.
    from visgraft.augment.backends import fused

    return fused.render
