"""Batches of augmented images, filled by threads."""

import math
import os
import threading
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.augment.params import mixed_sizes
from visgraft.augment.pipeline import Pipeline
from visgraft.core.batch import Batch
from visgraft.core.checks import one_of, whole_number
from visgraft.core.errors import ConfigError, DataError
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.data.open import open_dataset
from visgraft.data.sampler import Sampler
from visgraft.loading.prefetch import Task, in_order
from visgraft.loading.source import CACHE_MODES, PixelSource, processes_on_this_machine

# A thread takes this many samples at once, which spreads the Python around the kernels thinly...
_CHUNK_SAMPLES = 16
# ...but it holds no more decoded pixels than this before it renders them.
_CHUNK_BYTES = 32 << 20
# Scaled decoding pays only on big photos, so no JPEG is reduced below this shorter side.
_SMALLEST_REDUCED_SIDE = 512
_MOST_DEFAULT_WORKERS = 12
_CPU = torch.device("cpu")


class Loader:
    """Turns a dataset into batches. What a batch holds depends on (seed, epoch, step) alone.

    Args:
        dataset: Anything that `open_dataset` takes, or what it returned.
        pipeline: The augmentation. It must give all images of a batch one size.
        batch_size: The global batch; with `rank` and `world_size`, this loader yields one process's part of it.
        workers: Threads. None is one for each core, up to 12; 0 works on the calling thread.
        cache: Where decoded pixels are kept: "memory", "disk", "off", or "auto", the first of those that fits.
        cache_bytes: The cache's budget. By default a quarter of the free memory up to 4 GiB, or of the free disk
            up to 32 GiB.
        drop_last: Round the steps of an epoch down, leaving out a last batch that is not full.
        reduce_large: Decode big JPEGs at 1/2, 1/4 or 1/8 where the pipeline would shrink them further anyway.
        pin_memory: Fill page-locked memory, which CUDA copies without blocking.
    """

    def __init__(
        self,
        dataset: Any,
        pipeline: Pipeline,
        batch_size: int = 64,
        seed: int = 0,
        shuffle: bool = True,
        workers: int | None = None,
        cache: str | bool | None = "auto",
        *,
        cache_bytes: int | None = None,
        drop_last: bool = False,
        reduce_large: bool = True,
        pin_memory: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise ConfigError(f"pipeline is a {type(pipeline).__name__}. Pass a visgraft.augment.Pipeline of ops.")
        self.dataset: Dataset = dataset if isinstance(dataset, Dataset) else open_dataset(dataset)
        if len(self.dataset) and self.dataset.annotation(0) is not None:
            raise DataError(f"{self.dataset.source} has boxes, which a Loader cannot batch. Index the dataset instead.")
        self.pipeline = pipeline
        self.sampler = Sampler(
            self.dataset, batch_size, seed=seed, shuffle=shuffle, drop_last=drop_last, rank=rank, world_size=world_size
        )
        self.min_side = decoded_side(pipeline) if reduce_large else None
        self._seed = seed
        self._workers = default_workers() if workers is None else whole_number("workers", workers, 0)
        self._pinned = pin_memory and torch.cuda.is_available()
        if cache is None or isinstance(cache, bool):
            cache = "auto" if cache else "off"
        budget = None if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 0)
        self._source = PixelSource(self.dataset, self.min_side, one_of("cache", cache, CACHE_MODES), budget)

    def __len__(self) -> int:
        """The steps of an epoch."""
        return self.sampler.steps_per_epoch

    @property
    def cached_bytes(self) -> int:
        """How much of its budget the cache has used."""
        return self._source.cache.used if self._source.cache else 0

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        """The batches of `epoch`, from step `start` on. Skipped steps cost nothing.

        A batch is yours for as long as you hold it. Where a step has fewer samples than there are processes, some
        get a batch of length 0.
        """
        drafts = (_Draft(self, epoch, indices) for indices in self.sampler.batches(epoch, start))
        return (draft.batch() for draft in in_order(((draft, draft.tasks()) for draft in drafts), self._workers))


class _Draft:
    """A batch that is being filled. The first chunk to learn the images' size makes its memory."""

    def __init__(self, loader: Loader, epoch: int, indices: NDArray[np.intp]) -> None:
        self._loader, self._epoch, self._indices = loader, epoch, indices
        self._lock = threading.Lock()
        self._images: torch.Tensor | None = None
        self._size, self._sized_by = (0, 0), ""

    def tasks(self) -> list[Task]:
        return [partial(self._fill, first) for first in range(0, len(self._indices), _CHUNK_SAMPLES)]

    def batch(self) -> Batch:
        dataset, count = self._loader.dataset, len(self._indices)
        return Batch(
            images=self._loader.pipeline._allocate(0, self._size, _CPU) if self._images is None else self._images,
            labels=None if dataset.labels is None else torch.from_numpy(dataset.labels[self._indices]),
            keys=[dataset.key(index) for index in self._indices.tolist()],
            sizes=torch.from_numpy(np.full((count, 2), self._size)),
        )

    def _fill(self, first: int) -> None:
        indices = self._indices[first : first + _CHUNK_SAMPLES].tolist()
        images, held = [], 0
        for position, index in enumerate(indices, 1):
            images.append(self._loader._source.image(index))
            held += images[-1].nbytes
            if held >= _CHUNK_BYTES or position == len(indices):
                self._render(images, first + position - len(images))
                images, held = [], 0

    def _render(self, images: Sequence[Pixels], first: int) -> None:
        loader, part = self._loader, slice(first, first + len(images))
        indices = self._indices[part]
        params = loader.pipeline._draw(images, loader._seed, self._epoch, indices)
        size = params.common_size(lambda position: loader.dataset.location(int(indices[position])))
        name = loader.dataset.location(int(indices[0]))
        with self._lock:
            if self._images is None:
                self._images = loader.pipeline._allocate(len(self._indices), size, _CPU, loader._pinned)
                self._size, self._sized_by = size, name
        if size != self._size:
            raise mixed_sizes(self._sized_by, self._size, name, size)
        loader.pipeline._render(images, params, self._images[part])


def decoded_side(pipeline: Pipeline) -> int | None:
    """The shorter side down to which a JPEG may be reduced while decoding, or None if every pixel counts."""
    side = pipeline._source_side()
    return None if math.isinf(side) else max(math.ceil(side), _SMALLEST_REDUCED_SIDE)


def default_workers() -> int:
    """This process's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // processes_on_this_machine(), 1), _MOST_DEFAULT_WORKERS)
