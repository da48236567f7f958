"""Batches of augmented images, filled by threads."""

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.augment.engine import can_offload
from visgraft.augment.mixing import Mixing
from visgraft.augment.pipeline import Pipeline
from visgraft.core.batch import Batch
from visgraft.core.checks import one_of, whole_number
from visgraft.core.devices import pick_device
from visgraft.core.errors import ConfigError
from visgraft.core.machine import default_workers
from visgraft.data.balance import Weights, sample_weights
from visgraft.data.dataset import Dataset
from visgraft.data.open import open_dataset
from visgraft.data.sampler import Sampler
from visgraft.data.shapes import aspect_ratios
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.loading.batching import BatchMaker, PendingBatch
from visgraft.loading.prefetch import in_order
from visgraft.loading.source import CACHE_MODES, PixelSource
from visgraft.loading.transfer import copied_ahead

# Scaled decoding pays only on big photos, so no JPEG is reduced below this shorter side.
_SMALLEST_REDUCED_SIDE = 512


class Loader:
    """Turns a dataset into batches. What a batch holds depends on (seed, epoch, step) alone.

    Each `for` loop over it is the next epoch, as with a `DataLoader`.

    Args:
        dataset: Anything that `open_dataset` takes, or what it returned.
        pipeline: The augmentation. Unless batches are padded, it must give all images of a batch one size.
        batch_size: The global batch; with `rank` and `world_size`, this loader yields one process's part of it.
        workers: Threads. None is one for each core, up to 12; 0 works on the calling thread.
        cache: Where decoded pixels are kept: "memory", "disk", "off", or "auto", the first of those that fits.
        split: "train", "val" or "test" of a path, as for `open_dataset`.
        weights: How often each image is drawn: "balanced" or "sqrt" for its class, a weight for each class name,
            or one for each image.
        cache_bytes: The cache's budget. By default a quarter of the free memory up to 4 GiB, or of the free disk
            up to 32 GiB.
        drop_last: Round the steps of an epoch down, leaving out a last batch that is not full.
        reduce_large: Decode big JPEGs at 1/2, 1/4 or 1/8 where the pipeline would shrink them further anyway.
        pad: Pad images of different sizes, and give `targets` and `padding_mask`. Data with boxes or class maps
            has `targets` anyway, and is padded unless the pipeline gives every image one size.
        pad_multiple: Pad each side to a multiple of this.
        group_by_aspect: Batch images of like shape, which need less padding.
        device: Where batches arrive. On CUDA they are pinned, and copied while the step before runs.
        offload: Send uint8 to the device once it is resampled, and do the rest there. By default, on an accelerator.
        pin_memory: Fill page-locked memory, for a program that makes its own copies to CUDA.
    """

    def __init__(
        self,
        dataset: Any,
        pipeline: Pipeline,
        batch_size: int = 64,
        seed: int = 0,
        shuffle: bool = True,
        workers: int | None = None,
        cache: str = "auto",
        *,
        split: str | None = None,
        weights: Weights | None = None,
        cache_bytes: int | None = None,
        drop_last: bool = False,
        reduce_large: bool = True,
        pad: bool = False,
        pad_multiple: int = 1,
        group_by_aspect: bool = False,
        device: str | torch.device = "cpu",
        offload: bool | None = None,
        pin_memory: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise ConfigError(f"pipeline is a {type(pipeline).__name__}. Pass a visgraft.augment.Pipeline of ops.")
        if isinstance(dataset, Dataset) and split is not None:
            raise ConfigError("split chooses a part of a path, but the dataset is open. Pass it to open_dataset.")
        self.dataset: Dataset = dataset if isinstance(dataset, Dataset) else open_dataset(dataset, split)
        self.pipeline, self.batch_size = pipeline, batch_size
        self._position, self._is_weighted = (0, 0), weights is not None
        self.sampler = Sampler(
            self.dataset, batch_size, seed=seed, shuffle=shuffle, drop_last=drop_last, rank=rank,
            world_size=world_size, aspects=aspect_ratios(self.dataset) if group_by_aspect else None,
            weights=None if weights is None else sample_weights(self.dataset, weights),
        )  # fmt: skip
        self.device = pick_device(device)
        self._workers = default_workers() if workers is None else whole_number("workers", workers, 0)

        self._pads = whole_number("pad_multiple", pad_multiple, 1) > 1 or pad
        self._pad_multiple = pad_multiple
        self._has_boxes = len(self.dataset) > 0 and self.dataset.annotation(0) is not None
        self._has_maps = isinstance(self.dataset.truth, ClassMaps)
        self._offloads = self.device.type != "cpu" if offload is None else offload
        # The detectors of the first release saw every pixel, and its stopped runs must go on as they began.
        reduces = reduce_large and not ((self._pads or self._has_boxes) and self.dataset.survey.revision == 1)
        self.min_side = decoded_side(pipeline) if reduces else None
        budget = None if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 0)
        self._source = PixelSource(self.dataset, self.min_side, one_of("cache", cache, CACHE_MODES), budget)
        self._new_maker = partial(
            BatchMaker, dataset=self.dataset, source=self._source, seed=seed,
            # Evaluation reads a user's items as opening did, which gave the boxes that it scores against.
            item_seed=seed if shuffle else 0,
            pinned=self.device.type == "cuda" or (pin_memory and torch.cuda.is_available()),
            has_boxes=self._has_boxes, has_maps=self._has_maps,
        )  # fmt: skip
        self._maker = self._maker_for(pipeline)

    def _maker_for(self, pipeline: Pipeline) -> BatchMaker:
        engine, outline = pipeline._engine, pipeline._engine.outline()
        targets_move = self._has_boxes or self._has_maps
        is_padded = self._pads or (targets_move and engine.size is None)
        if outline.mixing_ops:
            has_gaps = is_padded and not (targets_move and engine.fills(self._pad_multiple))
            Mixing.of(outline).require_fit(has_boxes=self._has_boxes, has_maps=self._has_maps, is_padded=has_gaps)
        runs_there = pipeline.backend != "numba" or self.device.type == "cpu"
        offload = self._offloads and runs_there and not is_padded and can_offload(outline)
        return self._new_maker(engine=engine, offload=offload, pad_multiple=self._pad_multiple if is_padded else None)

    def __len__(self) -> int:
        """The steps of an epoch."""
        return self.sampler.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        # As a generator it takes no epoch until a batch is asked for. Frameworks call `iter` just to see if it works.
        epoch, start = self.sampler.next_pass()
        with closing(self.epoch(epoch, start)) as batches:
            for done, batch in enumerate(batches, start + 1):
                self._position = (epoch, done) if done < len(self) else (epoch + 1, 0)
                yield batch

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose where the next `for` loop begins."""
        self.sampler.set_epoch(epoch, start)
        self._position = epoch, start

    def state_dict(self) -> dict[str, int]:
        """The batch after the latest that a `for` loop got. With it, a loader can be given to `Run.save`."""
        return {"epoch": self._position[0], "start": self._position[1]}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next `for` loop begins there."""
        self.set_epoch(state["epoch"], state["start"])

    @property
    def batch_sampler(self) -> Sampler:
        """`sampler`, under the name that it would have in a `DataLoader`."""
        return self.sampler

    @property
    def cached_bytes(self) -> int:
        """How much of its budget the cache has used."""
        return self._source.cache.used if self._source.cache else 0

    def with_pipeline(self, pipeline: Pipeline) -> "Loader":
        """A loader that shares this one's order and cache, such as one for smaller crops in the first epochs."""
        twin = copy(self)
        twin.pipeline = pipeline
        twin._maker = self._maker_for(pipeline)
        return twin

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        """The batches of `epoch`, from step `start` on. Skipped steps cost nothing.

        A batch is yours for as long as you hold it. Where a step has fewer samples than there are processes, some
        get a batch of length 0.
        """
        steps = enumerate(self.sampler.batches(epoch, start), start)
        return self._batches(self._maker.begin(epoch, each, self._draw_keys(step, each)) for step, each in steps)

    def _draw_keys(self, step: int, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """An image that comes twice in an epoch must be augmented anew, so its place stands in for its index."""
        return self.sampler.places(step)[: len(indices)] if self._is_weighted else indices

    def _batches(self, pending: Iterator[PendingBatch]) -> Generator[Batch, None, None]:
        with closing(in_order(((each, each.tasks()) for each in pending), self._workers)) as filled:
            for each, batch in copied_ahead(((each, each.batch()) for each in filled), self.device):
                yield each.finish(batch)


def decoded_side(pipeline: Pipeline) -> int | None:
    """The shorter side down to which a JPEG may be reduced while decoding, or None if every pixel counts."""
    side = pipeline._engine.source_side()
    return None if math.isinf(side) else max(math.ceil(side), _SMALLEST_REDUCED_SIDE)
