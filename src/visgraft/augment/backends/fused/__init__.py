"""The Numba backend: serial, vectorised kernels that release the GIL and write straight into the batch.

Numba's own `parallel=True` is not used: it kills forked workers, aborts when two threads call it, and changes
torch's thread count.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.augment.backends.fused.kernel import run_pass, run_plain_pass
from visgraft.augment.inputs import Image, sizes_of
from visgraft.augment.params import Integers, Pass, Scaling
from visgraft.augment.steps import Step

# An output of more pixels than this would not stay in the caches anyway.
_STREAMED_PIXELS = 500_000


def render(images: Sequence[Image], passes: Sequence[Pass], scaling: Scaling, out: torch.Tensor) -> None:
    """Apply the passes and write the results into `out`, whose memory is NCHW or NHWC."""
    if out.dtype not in (torch.float32, torch.uint8):
        floats = torch.zeros_like(out, dtype=torch.float32)
        render(images, passes, scaling, floats)
        out.copy_(floats)
        return
    targets = np.empty((len(out), 3), np.int64)
    targets[:, 0] = out.data_ptr() + np.arange(len(out)) * (out.stride(0) * out.element_size())
    targets[:, 1:] = out.stride(2), out.stride(1) if out.shape[1] > 1 else 0
    sources: Any = (
        np.ascontiguousarray(images) if isinstance(images, np.ndarray) else list(map(np.ascontiguousarray, images))
    )
    if len(passes) == 1:
        _run(sources, passes[0], scaling, targets, out.dtype == torch.uint8)
        return
    # Images between passes are float32. Taking one at a time through them all keeps memory at one image's worth.
    for sample, pixels in enumerate(sources):
        part = slice(sample, sample + 1)
        *earlier, last = (one_pass.select(part) for one_pass in passes)
        for one_pass in earlier:
            if not _is_idle(one_pass, pixels):
                between = np.empty((*one_pass.sizes[0], pixels.shape[2]), np.float32)
                target = np.array([[between.ctypes.data, between[0].size, 1]], np.int64)
                _run([pixels], one_pass, Scaling(), target, False)
                pixels = between
        _run([pixels], last, scaling, targets[part], out.dtype == torch.uint8)


def _is_idle(one_pass: Pass, pixels: NDArray[Any]) -> bool:
    """As it is for an image that a RandomApply passed over."""
    is_still = one_pass.keeps_frame(np.array([pixels.shape[:2]])).all() and not one_pass.flips.any()
    return bool(is_still and (one_pass.steps == Step.NONE).all())


def _run(sources: Any, one_pass: Pass, scaling: Scaling, targets: Integers, to_bytes: bool) -> None:
    """`sources` is a contiguous batch, or a list of contiguous images."""
    if isinstance(sources, np.ndarray):
        addresses = sources.ctypes.data + np.arange(len(sources)) * sources[0].nbytes
    else:
        addresses = np.array([source.ctypes.data for source in sources], np.int64)
    kernel = run_pass if one_pass.steps.size else run_plain_pass
    kernel(
        addresses,
        sources[0].dtype == np.uint8,
        sizes_of(sources),
        sources[0].shape[2],
        one_pass.windows,
        one_pass.flips,
        int(one_pass.filter),
        np.ascontiguousarray(one_pass.steps),
        np.ascontiguousarray(one_pass.arguments),
        targets,
        to_bytes,
        not to_bytes and int(one_pass.sizes.prod(axis=1).sum()) > _STREAMED_PIXELS,
        np.concatenate([scaling.scale, scaling.shift], dtype=np.float32),
    )
