"""Backends apply passes. Each has `render(images, passes, scaling, out)`.

`images` are uint8 HWC. `out` is NCHW in shape, with any strides; each image lands at the top left of its place there.
"""

import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch

from visgraft.augment.backends import reference
from visgraft.augment.inputs import Image
from visgraft.augment.params import Pass, Scaling
from visgraft.core.errors import PipelineError

BACKENDS = ("auto", "numba", "torch", "triton")
# The Triton kernel has yet to pass on a real GPU. Make this "triton" once benchmarks/gpu.py has passed on one.
AUTO_ON_CUDA = "torch"

Render = Callable[[Sequence[Image], Sequence[Pass], Scaling, torch.Tensor], None]


def choose_backend(name: str, device: torch.device) -> Render:
    """The `render` function for images on `device`."""
    if name == "auto" and device.type != "cpu":
        name = AUTO_ON_CUDA if device.type == "cuda" and find_spec("triton") else "torch"
    if name == "torch":
        return reference.render
    # Without its interpreter, Triton leaves the CPU's part of an offloaded pipeline to Numba.
    if name == "triton" and (device.type != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"):
        if device.type not in ("cpu", "cuda"):
            raise PipelineError(f'the triton backend needs CUDA, but the images are on {device}. Use backend="auto".')
        if not find_spec("triton"):
            raise PipelineError('the triton backend needs Triton. Run: pip install triton, or use backend="auto".')
        from visgraft.augment.backends import triton_pass

        return triton_pass.render
    if device.type != "cpu":
        raise PipelineError(f'the numba backend runs on the CPU, but the images are on {device}. Use backend="auto".')
    # Numba is slow to import, so only its users pay for it.
    from visgraft.augment.backends import fused

    return fused.render
