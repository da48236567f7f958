"""A pipeline as a layer in front of a model."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from visgraft.augment.inputs import Images
from visgraft.augment.ops import affine, color, compose, crop, erase, mix, policy, resize
from visgraft.augment.ops.base import Draws, Op
from visgraft.augment.params import Params
from visgraft.augment.pipeline import Pipeline
from visgraft.core.checks import whole_number
from visgraft.core.errors import PipelineError
from visgraft.core.rng import derive_seed

_SIZING = (resize.Resize, crop.CenterCrop)
# With p=1 these do the same to every image, so they are preprocessing.
_SWITCHED = (
    crop.HorizontalFlip, crop.VerticalFlip, color.Grayscale, color.AutoContrast, color.Equalize, color.Solarize,
    color.Posterize,
)  # fmt: skip
_AUGMENTING = (
    *_SWITCHED, color.ColorJitter, color.Sharpness, color.GaussianBlur, crop.RandomSizeCrop, affine.RandomAffine,
    affine.RandomRotation, policy.RandAugment, policy.TrivialAugment, erase.RandomErasing, erase.CutOut, mix.MixUp,
    mix.CutMix, mix.Mosaic,
)  # fmt: skip


class Module(torch.nn.Module):
    """Turns uint8 NHWC images into a model's input: with new draws at each call in `train()`, and none in `eval()`.

    The state dict holds the number of training calls, so a resumed run gets the same draws. Each rank has its own.

    Args:
        pipeline: What `train()` does.
        evaluation: What `eval()` does. By default `pipeline` with central crops for its random ones, and without
            its other random ops.
    """

    def __init__(self, pipeline: Pipeline, *, evaluation: Pipeline | None = None, seed: int = 0) -> None:
        super().__init__()
        for given in (pipeline, pipeline if evaluation is None else evaluation):
            if not isinstance(given, Pipeline):
                raise PipelineError(f"Module got a {type(given).__name__}. Pass a visgraft.augment.Pipeline of ops.")
        if evaluation is None:
            evaluation = Pipeline(_fixed(pipeline.ops), pipeline.backend, layout=pipeline.layout, dtype=pipeline.dtype)
        self.pipeline, self.evaluation = pipeline, evaluation
        self.seed = whole_number("seed", seed, 0, PipelineError)
        # Not a buffer: that would move to the device with the model, and reading it would wait for the device.
        self.calls = 0

    def forward(self, images: Images, labels: Any = None) -> Any:
        """The batch, on the images' device. With `labels`, which MixUp and CutMix need, it is (batch, labels)."""
        # Tracing would bake one call's draws into the graph.
        augment = torch.compiler.disable(self._augment) if torch.compiler.is_compiling() else self._augment
        return augment(images, labels)

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.calls, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.calls = int(state)

    def extra_repr(self) -> str:
        return f"{self.pipeline}, seed={self.seed}"

    def _augment(self, images: Images, labels: Any) -> Any:
        if not self.training:
            return self.evaluation(images, self.seed, labels=labels)
        if getattr(self, "_is_replica", False):
            raise PipelineError(
                "DataParallel copies Module anew at each step, so it would repeat its draws. "
                "Call Module before the wrapped model, or use DistributedDataParallel."
            )
        result = self.pipeline(images, seed_of_step(self.seed, 0, self.calls, "module"), labels=labels)
        self.calls += 1
        return result


def seed_of_step(seed: int, epoch: int, step: int, purpose: str) -> int:
    """The seed of a batch whose samples have no known index. No two steps or ranks share one."""
    is_in_group = dist.is_available() and dist.is_initialized()
    rank = dist.get_rank() if is_in_group else os.environ.get("RANK") or 0
    return derive_seed(seed, epoch, f"{purpose}/{rank}/{step}")


class _CentralResizedCrop(resize.RandomResizedCrop):
    """The largest central part that has the shape of `size`, resampled to it."""

    def write(self, params: Params, draws: Draws) -> None:
        fit = (params.sizes / self.size).min(axis=1, keepdims=True)
        sizes = np.clip(np.rint(fit * self.size), 1, params.sizes).astype(np.int64)
        params.crop((params.sizes - sizes) // 2, sizes)
        self._resize(params, self.size)


def _fixed(ops: Sequence[Op]) -> Iterator[Op]:
    """Ops that give the same size and scale as `ops`, and draw nothing."""
    for op in ops:
        if isinstance(op, resize.RandomResizedCrop):
            yield _CentralResizedCrop(op.size, interpolation=op.interpolation, antialias=op.antialias)
        elif isinstance(op, resize.RandomResize):
            yield resize.Resize(max(op.sizes), op.interpolation, max_size=op.max_size, antialias=op.antialias)
        elif isinstance(op, crop.RandomCrop):
            yield crop.CenterCrop(op.size)
        elif isinstance(op, compose.RandomApply):
            yield from _fixed(op.ops if op.p == 1 else ())
        elif isinstance(op, compose.RandomChoice):
            yield from (each for each in _fixed(op.choices[0]) if isinstance(each, (*_SIZING, _CentralResizedCrop)))
        elif isinstance(op, (*_SIZING, color.SingleChannel)) or op.scales or _is_constant(op):
            yield op
        elif not isinstance(op, _AUGMENTING):
            raise PipelineError(
                f"Module cannot tell whether {op!r} belongs in eval(). Say what does, with evaluation=Pipeline([...])."
            )


def _is_constant(op: Op) -> bool:
    if isinstance(op, color.GaussianBlur):
        return op.p == 1 and op.sigma[0] == op.sigma[1]
    return isinstance(op, _SWITCHED) and op.p == 1
