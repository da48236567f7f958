"""What the frozen stages gave for each image, kept so that the last blocks can train without them."""

import io
import math
import tempfile
from collections.abc import Generator
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from visgraft.core.batch import Batch
from visgraft.core.files import cache_folder, write_errors
from visgraft.core.world import World
from visgraft.data.sampler import Sampler
from visgraft.loading.cache import disk_folder, memory_budget

# For each process. Whether a run uses the cache changes its result, so the bound is the same on every machine.
MOST_BYTES = 8 << 30
_TYPE = torch.bfloat16


def cache_memory(mode: str, gib: float | None) -> int:
    """The bytes that a cache may take there. The settings for decoded images hold for it too."""
    if mode in ("disk", "off"):
        return 0
    return memory_budget() if gib is None else int(gib * 2**30)


class Activations:
    """`count` tensors like the one in the batch `example`: in memory up to `memory` bytes, else in a nameless file."""

    def __init__(self, count: int, example: Tensor, memory: int) -> None:
        self.shape = tuple(example.shape[1:])
        self._row_bytes = math.prod(self.shape) * _TYPE.itemsize
        self._file: BinaryIO = io.BytesIO()
        self._folder = cache_folder("pixels")
        if count * self._row_bytes > memory:
            with write_errors(self._folder):
                self._file = tempfile.TemporaryFile(dir=disk_folder())  # noqa: SIM115

    @staticmethod
    def fit(count: int, example: Tensor) -> bool:
        return count * example.numel() * _TYPE.itemsize <= MOST_BYTES

    def close(self) -> None:
        with suppress(OSError):  # On a full disk it would fail once more, and hide the first error.
            self._file.close()

    def put(self, indices: NDArray[np.intp], seen: list[Tensor], world: World) -> None:
        """Takes this rank's batch out of `seen`. Every rank keeps all, since any may need an image in a later epoch."""
        values = seen.pop().to("cpu", _TYPE).flatten() if len(indices) else torch.empty(0, dtype=_TYPE)
        rows = values.view(torch.uint8).numpy().reshape(len(indices), self._row_bytes)
        seen.clear()
        for their_indices, their_rows in world.gather((indices, rows)):
            with write_errors(self._folder):
                for index, row in zip(their_indices.tolist(), their_rows, strict=True):
                    self._file.seek(index * self._row_bytes)
                    self._file.write(row.data)
                self._file.flush()

    def take(self, indices: NDArray[np.intp]) -> Tensor:
        rows = np.empty((len(indices), self._row_bytes), np.uint8)
        for index, row in zip(indices.tolist(), rows, strict=True):
            self._file.seek(index * self._row_bytes)
            row[:] = np.frombuffer(self._file.read(self._row_bytes), np.uint8)
        return torch.from_numpy(rows.view(np.int16)).view(_TYPE).view(len(indices), *self.shape)


class ActivationLoader:
    """Serves the cached images at `indices` as a `Loader` would, with their activations as `Batch.images`.

    `labels` has a row for each image of the cache.
    """

    def __init__(
        self,
        cache: Activations,
        indices: NDArray[np.intp],
        labels: NDArray[np.generic],
        sampler: Sampler,
    ) -> None:
        self.sampler = sampler
        self._cache, self._indices = cache, indices
        self._labels = torch.as_tensor(labels if labels.ndim == 1 else labels.astype(np.float32))

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        for places in self.sampler.batches(epoch, start):
            indices = self._indices[places]
            activations = self._cache.take(indices)
            sizes = torch.zeros(len(indices), 2, dtype=torch.int64)
            yield Batch(activations, self._labels[indices], [str(index) for index in indices], sizes)
