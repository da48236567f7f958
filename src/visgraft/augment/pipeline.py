"""A list of ops, run as one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from visgraft.augment.backends import BACKENDS
from visgraft.augment.engine import Engine, common_size
from visgraft.augment.inputs import Images, checked_images
from visgraft.augment.mixing import mix_images, mix_labels
from visgraft.augment.ops.compose import as_ops
from visgraft.core.batch import Batch
from visgraft.core.checks import one_of, whole_number
from visgraft.core.errors import PipelineError
from visgraft.core.sample import Sample

_LAYOUTS = ("nchw", "nhwc", "channels_last")
_DTYPES = ("float32", "float16", "bfloat16", "uint8")

Indices = Sequence[int] | None


class Pipeline:
    """Turns uint8 images of 1, 3 or 4 channels into one batch tensor. Each sample has its own draws.

    Args:
        ops: Applied in order. Without Rescale or Normalize, values stay on 0..255.
        backend: "numba" (fused CPU kernels), "torch" (any device), or "auto": numba for images on the CPU.
        layout: "nchw", "nhwc", or "channels_last", which is NCHW in shape and NHWC in memory.
        dtype: float32, float16, bfloat16 or uint8, as a torch dtype or its name.
    """

    def __init__(
        self,
        ops: Iterable[Any],
        backend: str = "auto",
        *,
        layout: str = "nchw",
        dtype: torch.dtype | str = torch.float32,
    ) -> None:
        self.ops = as_ops(ops)
        self.backend = one_of("backend", backend, BACKENDS, PipelineError)
        self.layout = one_of("layout", layout, _LAYOUTS, PipelineError)
        dtype_name = one_of("dtype", str(dtype).removeprefix("torch."), _DTYPES, PipelineError)
        self.dtype: torch.dtype = getattr(torch, dtype_name)
        self._engine = Engine(self.ops, self.backend, self.layout, self.dtype)
        # The dry run also finds a wrong op order now, not at the first batch.
        if self._engine.outline().rescaled and self.dtype == torch.uint8:
            raise PipelineError("uint8 output cannot hold the result of Rescale or Normalize. Use a float dtype.")

    @overload
    def __call__(self, images: Images, seed: int = 0, *, epoch: int = 0, indices: Indices = None) -> Tensor: ...
    @overload
    def __call__(
        self, images: Images, seed: int = 0, *, epoch: int = 0, indices: Indices = None, labels: Any
    ) -> tuple[Tensor, Tensor]: ...
    def __call__(
        self, images: Images, seed: int = 0, *, epoch: int = 0, indices: Indices = None, labels: Any = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Augment a uint8 NHWC array or tensor, or a list of HWC images. The result is on the images' device.

        The draws are a function of (seed, epoch, index), so the same call gives the same batch. `indices` are the
        images' places in their dataset, 0, 1, 2... by default; with them, any sample of a `Loader` can be rebuilt.
        With `labels` it returns (images, labels), and MixUp and CutMix make those soft.
        """
        engine, pixels = self._engine, checked_images(images)
        params = engine.draw(pixels, seed, epoch, _checked_key(seed, epoch, indices, len(pixels)))
        size = common_size(params, lambda position: f"image {position}")
        if labels is not None and (labels := torch.as_tensor(labels)).shape[:1] != (len(pixels),):
            raise PipelineError(f"there are {len(pixels)} images, but the labels have the shape {tuple(labels.shape)}.")
        if params.mixes:
            labels = mix_labels(labels, params.mixes, size[0] * size[1], None)
        out = engine.allocate(len(pixels), pixels[0].shape[2], size, torch.device(pixels[0].device))
        engine.render(pixels, params.passes, params.scaling, out)
        mix_images(out, params.mixes)
        return engine.laid_out(out) if labels is None else (engine.laid_out(out), labels)

    def batch(
        self, samples: Sequence[Any], seed: int = 0, *, epoch: int = 0, indices: Indices = None, pad_multiple: int = 1
    ) -> Batch:
        """Augment Samples or images of any sizes on the CPU into a padded `Batch`. Boxes, masks and captions follow."""
        given = [each if isinstance(each, Sample) else Sample(str(at), each) for at, each in enumerate(samples)]
        images = checked_images([sample.image for sample in given])
        if not isinstance(images[0], np.ndarray):
            raise PipelineError(f"padded batches are made on the CPU, but the images are on {images[0].device}.")
        return self._engine.padded_batch(
            [replace(sample, image=np.asarray(image)) for sample, image in zip(given, images, strict=True)],
            seed,
            epoch,
            _checked_key(seed, epoch, indices, len(given)),
            whole_number("pad_multiple", pad_multiple, 1, PipelineError),
        )

    def __repr__(self) -> str:
        return f"Pipeline({list(self.ops)}, backend={self.backend!r}, layout={self.layout!r}, dtype={self.dtype})"


def _checked_key(seed: int, epoch: int, indices: Indices, count: int) -> list[int]:
    whole_number("seed", seed, 0, PipelineError)
    whole_number("epoch", epoch, 0, PipelineError)
    places = np.arange(count) if indices is None else np.asarray(indices)
    if places.shape != (count,) or places.dtype.kind not in "iu":
        raise PipelineError(f"indices must be {count} whole numbers, one for each image, not {indices!r}.")
    return places.tolist()
