"""The Numba backend: serial, vectorised kernels that release the GIL and write straight into the batch.

Numba's own `parallel=True` is not used: it kills forked workers, aborts when two threads call it, and changes
torch's thread count.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.augment.backends.fused.kernel import run_pass
from visgraft.augment.inputs import Image
from visgraft.augment.params import SIZE, Integers, Params, Pass

_UNCHANGED = (1.0, 1.0, 1.0, 0.0, 0.0, 0.0)


def render(images: Sequence[Image], params: Params, out: torch.Tensor) -> None:
    """Apply `params` to each image and write the results into `out`, whose memory is NCHW or NHWC."""
    if out.dtype != torch.float32:
        floats = torch.empty_like(out, dtype=torch.float32)
        render(images, params, floats)
        out.copy_(floats.round_() if out.dtype == torch.uint8 else floats)
        return
    affine = (*params.scale, *params.shift)
    targets = out.data_ptr() + np.arange(len(out), dtype=np.int64) * out.stride(0) * out.element_size()
    # Images between passes are float32. Taking one at a time through them all keeps memory at one image's worth.
    together = len(images) if len(params.passes) == 1 else 1
    for first in range(0, len(images), together):
        part = slice(first, first + together)
        sources: list[NDArray[Any]] = [np.ascontiguousarray(image) for image in images[part]]
        for one_pass in params.passes[:-1]:
            between = [np.empty((*size, 3), np.float32) for size in one_pass.windows[part, :, SIZE]]
            _run(sources, one_pass, part, _addresses(between), False, _UNCHANGED)
            sources = between
        _run(sources, params.passes[-1], part, targets[part], out.is_contiguous(), affine)


def _run(
    sources: list[NDArray[Any]], one_pass: Pass, part: slice, targets: Integers, planar: bool, affine: Sequence[float]
) -> None:
    run_pass(
        _addresses(sources),
        np.empty(0, sources[0].dtype),
        np.array([source.shape[:2] for source in sources], np.int64),
        one_pass.windows[part],
        one_pass.flips[part],
        one_pass.interpolation == "bicubic",
        np.ascontiguousarray(one_pass.steps[part]),
        np.ascontiguousarray(one_pass.amounts[part]),
        targets,
        planar,
        tuple(np.array(affine, np.float32)),
    )


def _addresses(arrays: list[NDArray[Any]]) -> Integers:
    return np.array([array.ctypes.data for array in arrays], np.int64)
