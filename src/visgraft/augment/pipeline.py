"""A list of ops, run as one."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from visgraft.augment.backends import BACKENDS, choose_backend
from visgraft.augment.buffers import BufferPool
from visgraft.augment.inputs import Image, Images, as_image_list
from visgraft.augment.ops.base import Op
from visgraft.augment.params import Params
from visgraft.core.checks import one_of, whole_number
from visgraft.core.errors import PipelineError
from visgraft.core.rng import uniform

_LAYOUTS = ("nchw", "nhwc", "channels_last")
_DTYPES = ("float32", "float16", "bfloat16", "uint8")


class Pipeline:
    """Turns uint8 RGB images into one batch tensor. Each sample has its own draws.

    Args:
        ops: Applied in order. Without Rescale or Normalize, values stay on 0..255.
        backend: "numba" (fused CPU kernels), "torch" (any device), or "auto": numba for images on the CPU.
        layout: "nchw", "nhwc", or "channels_last", which is NCHW in shape and NHWC in memory.
        dtype: float32, float16, bfloat16 or uint8, as a torch dtype or its name.
    """

    def __init__(
        self,
        ops: Iterable[Op],
        backend: str = "auto",
        *,
        layout: str = "nchw",
        dtype: torch.dtype | str = torch.float32,
    ) -> None:
        self.ops = tuple(ops) if isinstance(ops, Iterable) else (ops,)
        self.backend = one_of("backend", backend, BACKENDS, PipelineError)
        self.layout = one_of("layout", layout, _LAYOUTS, PipelineError)
        dtype_name = one_of("dtype", str(dtype).removeprefix("torch."), _DTYPES, PipelineError)
        self.dtype: torch.dtype = getattr(torch, dtype_name)
        self._buffers = BufferPool()

        # An op's draws are keyed on its kind, not its position, so adding another op does not change them.
        seen: Counter[str] = Counter()
        self._purposes = []
        for op in self.ops:
            if not isinstance(op, Op):
                raise PipelineError(f"{op!r} is not an op. Use those of visgraft.augment, such as HorizontalFlip().")
            kind = type(op).__name__
            self._purposes.append(f"augment/{kind}/{seen[kind]}")
            seen[kind] += 1

        # A dry run finds a wrong op order now, not at the first batch.
        if self._draw([np.zeros((1, 1, 3), np.uint8)], 0, 0, [0]).rescaled and self.dtype == torch.uint8:
            raise PipelineError("uint8 output cannot hold the result of Rescale or Normalize. Use a float dtype.")

    def __call__(
        self, images: Images, seed: int = 0, *, epoch: int = 0, indices: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Augment a uint8 NHWC array or tensor, or a list of HWC images. The result is on the images' device.

        The draws are a function of (seed, epoch, index), so the same call gives the same batch. `indices` are the
        images' places in their dataset, 0, 1, 2... by default; with them, any sample of a `Loader` can be rebuilt.
        """
        pixels = as_image_list(images)
        places = range(len(pixels)) if indices is None else indices
        if np.shape(places) != (len(pixels),) or np.asarray(places).dtype.kind not in "iu":
            raise PipelineError(f"indices must be {len(pixels)} whole numbers, one for each image, not {indices!r}.")
        whole_number("seed", seed, 0, PipelineError)
        whole_number("epoch", epoch, 0, PipelineError)
        params = self._draw(pixels, seed, epoch, places)
        size = params.common_size(lambda position: f"image {position}")
        out = self._allocate(len(pixels), size, torch.device(pixels[0].device))
        self._render(pixels, params, out)
        return out

    def __repr__(self) -> str:
        return f"Pipeline({list(self.ops)}, backend={self.backend!r}, layout={self.layout!r}, dtype={self.dtype})"

    # The loader calls the rest on its own, to fill one batch from several threads.

    def _source_side(self) -> float:
        return next((side for op in self.ops if (side := op.source_side()) is not None), math.inf)

    def _draw(self, images: Sequence[Image], seed: int, epoch: int, indices: ArrayLike) -> Params:
        params = Params(np.array([image.shape[:2] for image in images], np.int64))
        for op, purpose in zip(self.ops, self._purposes, strict=True):
            draws = uniform(seed, epoch, indices, purpose, op.draw_count) if op.draw_count else np.empty((0, 0))
            op.write(params, draws)
        return params

    def _allocate(self, count: int, size: tuple[int, int], device: torch.device, pinned: bool = False) -> torch.Tensor:
        shape = (count, 3, *size) if self.layout == "nchw" else (count, *size, 3)
        if device.type == "cpu" and not pinned:
            memory = self._buffers.empty(shape, self.dtype)
        else:
            memory = torch.empty(shape, dtype=self.dtype, device=device, pin_memory=pinned)
        return memory.permute(0, 3, 1, 2) if self.layout == "channels_last" else memory

    def _render(self, images: Sequence[Image], params: Params, out: torch.Tensor) -> None:
        render = choose_backend(self.backend, out.device)
        render(images, params, out.permute(0, 3, 1, 2) if self.layout == "nhwc" else out)
