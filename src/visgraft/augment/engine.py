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
from visgraft.augment.inputs import Image, as_grey, sizes_of
from visgraft.augment.mixing import Mixing
from visgraft.augment.one_size import one_size
from visgraft.augment.ops.base import Draws, Op, source_side, write_ops
from visgraft.augment.ops.color import SingleChannel
from visgraft.augment.params import Params, Pass, Scaling
from visgraft.augment.targets import Drawn, Target, targets_of
from visgraft.core.batch import Batch
from visgraft.core.errors import PipelineError
from visgraft.core.padding import padded_maps, padded_size, padding_mask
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
    map_buffers: BufferPool = field(default_factory=BufferPool)

    @cached_property
    def is_grey(self) -> bool:
        """Whether images are read as one channel, however many they have."""
        return any(isinstance(op, SingleChannel) for op in self.ops)

    @cached_property
    def size(self) -> Size | None:
        """The (height, width) that every image ends with, or None if that varies."""
        return one_size(self.ops)

    def fills(self, multiple: int) -> bool:
        """Whether every image ends with one size, which needs no padding to divide by `multiple`."""
        return self.size is not None and padded_size([self.size], multiple) == self.size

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
        drawn = [Drawn.of(sample, params.passes, position) for position, sample in enumerate(samples)]
        mixing, sizes = Mixing.of(params), params.sizes.tolist()
        if mixing.mixing_ops:
            self.require_mixable(mixing, drawn, multiple)
        size = padded_size(sizes, multiple)
        out = self.allocate(len(images), images[0].shape[2], size, CPU, pinned)
        self.render(images, params.passes, params.scaling, out)
        for position, (height, width) in enumerate(sizes):
            out[position, :, height:] = out[position, :, :height, width:] = 0
        mixing.apply(out)
        if (class_maps := self.class_maps(drawn, size, torch.int64, pinned)) is not None:
            mixing.apply(class_maps[:, None])
        labels: list[Any] = [sample.label for sample in samples]
        return Batch(
            self.laid_out(out), None if None in labels or mixing.mixing_ops else torch.tensor(labels),
            [sample.key for sample in samples], torch.tensor(sizes),
            self.targets(drawn, indices, mixing, keep_slivers=True), padding_mask(sizes, size), class_maps=class_maps,
        )  # fmt: skip

    def require_mixable(self, mixing: Mixing, drawn: Sequence[Drawn], multiple: int) -> None:
        """Where batches are padded, only boxes and class maps are mixed, and only if no image needs the padding."""
        has_boxes, has_maps = drawn[0].sample.boxes is not None, drawn[0].class_map is not None
        is_padded = not ((has_boxes or has_maps) and self.fills(multiple))
        mixing.require_fit(has_boxes=has_boxes, has_maps=has_maps, is_padded=is_padded)

    def targets(
        self, drawn: Sequence[Drawn], indices: Sequence[int], mixing: Mixing, *, keep_slivers: bool
    ) -> list[Target]:
        targets = targets_of(drawn, mixing.mosaic, choose_backend(self.backend, CPU), keep_slivers)
        return [target | {"index": index} for target, index in zip(targets, indices, strict=True)]

    def class_maps(self, drawn: Sequence[Drawn], size: Size, dtype: torch.dtype, pinned: bool) -> Tensor | None:
        """(count, *size) on the CPU, before any mixing, or None if the samples have no maps."""

        def empty(shape: tuple[int, ...]) -> Tensor:
            return torch.empty(shape, dtype=dtype, pin_memory=True) if pinned else self.map_buffers.empty(shape, dtype)

        return padded_maps([each.class_map for each in drawn], [each.sample.key for each in drawn], size, empty)

    def for_bytes(self) -> "Engine":
        """The engine of the CPU's part of an offloaded pipeline, which ends in uint8 NHWC."""
        return replace(self, layout="nhwc", dtype=torch.uint8)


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
