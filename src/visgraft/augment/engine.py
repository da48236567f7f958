"""The stages of running a pipeline, apart, so that a loader can fill one batch from several threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from visgraft.augment.backends import choose_backend
from visgraft.augment.buffers import BufferPool
from visgraft.augment.follow import follow
from visgraft.augment.inputs import Image, as_grey, sizes_of
from visgraft.augment.ops.base import Draws, Op, source_side, write_ops
from visgraft.augment.ops.color import SingleChannel
from visgraft.augment.params import Params, Pass, Scaling
from visgraft.core.batch import Batch
from visgraft.core.errors import PipelineError
from visgraft.core.padding import padded_maps, padded_size, padding_mask, target_of
from visgraft.core.sample import Sample

Size = tuple[int, int]
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Engine:
    """Draws, allocates and renders. Its inputs must have been checked."""

    ops: tuple[Op, ...]
    backend: str
    layout: str
    dtype: torch.dtype
    buffers: BufferPool = field(default_factory=BufferPool)

    @cached_property
    def is_grey(self) -> bool:
        """Whether images are read as one channel, however many they have."""
        return any(isinstance(op, SingleChannel) for op in self.ops)

    def draw(self, images: Sequence[Image], seed: int, epoch: int, indices: ArrayLike) -> Params:
        params = Params(sizes_of(images), images[0].shape[2])
        write_ops(self.ops, params, Draws(seed, epoch, np.asarray(indices)))
        return params

    def outline(self) -> Params:
        """A dry run. Which passes there are, and which ops are in them, is the same for every image."""
        params = Params(np.ones((1, 2), np.int64), None)
        write_ops(self.ops, params, Draws(0, 0, [0]))
        return params

    def source_side(self) -> float:
        """The shorter side past which a larger source adds no detail."""
        return source_side(self.ops) or math.inf

    def allocate(self, count: int, channels: int, size: Size, device: torch.device, pinned: bool = False) -> Tensor:
        """Uninitialised memory for a batch made from images of `channels`, NCHW in shape whatever the layout."""
        channels = 1 if self.is_grey else channels
        shape = (count, channels, *size) if self.layout == "nchw" else (count, *size, channels)
        if device.type == "cpu" and not pinned:
            memory = self.buffers.empty(shape, self.dtype)
        else:
            memory = torch.empty(shape, dtype=self.dtype, device=device, pin_memory=pinned)
        return memory if self.layout == "nchw" else memory.permute(0, 3, 1, 2)

    def laid_out(self, out: Tensor) -> Tensor:
        """What `allocate` gave, in the shape that the user asked for."""
        return out.permute(0, 2, 3, 1) if self.layout == "nhwc" else out

    def render(self, images: Sequence[Image], passes: Sequence[Pass], scaling: Scaling, out: Tensor) -> None:
        """Apply the passes. Where one ends in Python, the images come out as uint8 and go in again."""
        render, begin = choose_backend(self.backend, out.device), 0
        if self.is_grey:
            images = as_grey(images)
        for end, one_pass in enumerate(passes, 1):
            if one_pass.call is not None:
                sizes = one_pass.sizes.tolist()
                between = out.new_zeros(len(out), *padded_size(sizes, 1), out.shape[1], dtype=torch.uint8)
                render(images, passes[begin:end], Scaling(), between.permute(0, 3, 1, 2))
                arrays = (
                    each[:height, :width].copy()
                    for each, (height, width) in zip(between.cpu().numpy(), sizes, strict=True)
                )
                images = [one_pass.call(sample, pixels) for sample, pixels in enumerate(arrays)]
                images = images if out.is_cpu else [torch.tensor(np.array(each), device=out.device) for each in images]
                begin = end
        render(images, passes[begin:], scaling, out)

    def padded_batch(
        self,
        samples: Sequence[Sample],
        seed: int,
        epoch: int,
        indices: Sequence[int],
        multiple: int,
        pinned: bool = False,
    ) -> Batch:
        """Images of any sizes at the top left of one tensor, with their targets following them."""
        images = [sample.image for sample in samples]
        params = self.draw(images, seed, epoch, indices)
        require_no_mixes(params)
        sizes = params.sizes.tolist()
        size = padded_size(sizes, multiple)
        out = self.allocate(len(images), images[0].shape[2], size, CPU, pinned)
        self.render(images, params.passes, params.scaling, out)
        render = choose_backend(self.backend, CPU)
        for position, (height, width) in enumerate(sizes):
            out[position, :, height:] = out[position, :, :height, width:] = 0
        moved = [follow(sample, params.passes, position, render) for position, sample in enumerate(samples)]
        targets = [target_of(sample) | {"index": index} for sample, index in zip(moved, indices, strict=True)]
        keys = [sample.key for sample in samples]
        labels: list[Any] = [sample.label for sample in samples]
        return Batch(
            self.laid_out(out), None if None in labels else torch.tensor(labels), keys, torch.tensor(sizes), targets,
            padding_mask(sizes, size), class_maps=padded_maps([sample.class_map for sample in moved], keys, size),
        )  # fmt: skip

    def for_bytes(self) -> "Engine":
        """The engine of the CPU's part of an offloaded pipeline, which ends in uint8 NHWC."""
        return replace(self, layout="nhwc", dtype=torch.uint8)


def require_no_mixes(params: Params) -> None:
    if params.mixes:
        raise PipelineError("MixUp and CutMix need labelled images of one size, not a padded batch. Leave them out.")


def can_offload(outline: Params) -> bool:
    """An erased box may hold values that uint8 cannot, so none may come before the cut."""
    return not any({"RandomErasing", "CutOut"} & {*one_pass.ops} for one_pass in outline.passes[:-1])


def split_for_offload(passes: Sequence[Pass]) -> tuple[list[Pass], Pass]:
    """The passes up to the last resampling and flip, which stay on the CPU, and the steps after it."""
    *earlier, last = passes
    frame = replace(last, steps=last.steps[:, :0], arguments=last.arguments[:, :0])
    return [*earlier, frame], replace(Pass.identity(last.sizes), steps=last.steps, arguments=last.arguments)


def common_size(params: Params, name_of: Callable[[int], str]) -> Size:
    """The one (height, width) that all images end with. `name_of` a position is for the error if they do not."""
    first, *others = ((height, width) for height, width in params.sizes.tolist())
    for position, size in enumerate(others, 1):
        if size != first:
            raise mixed_sizes(name_of(0), first, name_of(position), size)
    return first


def mixed_sizes(name: str, size: Size, other_name: str, other_size: Size) -> PipelineError:
    """The error for two images that cannot share a batch."""
    return PipelineError(
        f"the images of a batch must end with one size, but {name} comes out as {size} and {other_name} as "
        f"{other_size}. Add RandomResizedCrop, CenterCrop or Resize((height, width)), or pad the batch, with "
        "Loader(pad=True) or pipeline.batch(images)."
    )
