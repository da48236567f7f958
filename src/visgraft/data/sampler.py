"""Which samples make up each step, as a function of (seed, epoch)."""

from collections.abc import Iterator, Sized

import numpy as np
from numpy.typing import NDArray

from visgraft.core.checks import whole_number
from visgraft.core.errors import ConfigError
from visgraft.core.rng import permutation


class Sampler:
    """Batches of sample indices. Every sample appears once an epoch: none is repeated to fill a batch.

    `batch_size` is the global batch, and each of `world_size` processes gets its own part of it, so a step holds
    the same samples on any number of processes. 10 samples at batch size 4 make 3 steps, or 2 with `drop_last`.
    A sampler also serves as the `batch_sampler` of a `DataLoader`; call `set_epoch` before each epoch.
    """

    def __init__(
        self,
        samples: int | Sized,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._count = len(samples) if isinstance(samples, Sized) else whole_number("the sample count", samples, 0)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._seed = whole_number("seed", seed, 0)
        self._world_size = whole_number("world_size", world_size, 1)
        self._rank = whole_number("rank", rank, 0)
        if rank >= world_size:
            raise ConfigError(f"rank must be below world_size, but it is {rank} of {world_size}.")
        self._shuffle = shuffle
        self.steps_per_epoch = self._count // batch_size if drop_last else -(-self._count // batch_size)
        if self._count and not self.steps_per_epoch:
            raise ConfigError(
                f"drop_last leaves no batch: there are {self._count} samples and the batch size is {batch_size}. "
                "Use a smaller batch size, or keep the last batch."
            )
        self._epoch = self._start = 0

    def batches(self, epoch: int, start: int = 0) -> Iterator[NDArray[np.intp]]:
        """This process's indices for each step of `epoch`, from step `start` on. A part may be empty."""
        self._check_position(epoch, start)
        order = permutation(self._seed, epoch, self._count, "order") if self._shuffle else np.arange(self._count)
        size = self._batch_size
        return (
            order[step * size + self._rank : (step + 1) * size : self._world_size]
            for step in range(start, self.steps_per_epoch)
        )

    def global_batch_size(self, step: int) -> int:
        """How many samples all processes together see at this step of an epoch."""
        return min(self._batch_size, self._count - step * self._batch_size)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch, and the step within it, at which the next iteration begins."""
        self._check_position(epoch, start)
        self._epoch, self._start = epoch, start

    def __iter__(self) -> Iterator[list[int]]:
        # A DataLoader cannot collate an empty batch. Evaluation can leave it out, but training would then hang.
        smallest = self.global_batch_size(self.steps_per_epoch - 1)
        if self._shuffle and smallest < self._world_size:
            raise ConfigError(
                f"the last batch has {smallest} samples for {self._world_size} processes, so some would wait for "
                "the others for ever. Pass drop_last=True, and a batch size of at least the process count."
            )
        return (part.tolist() for part in self.batches(self._epoch, self._start) if len(part))

    def __len__(self) -> int:
        steps = range(self._start, self.steps_per_epoch)
        if self._rank >= self._batch_size:
            return 0
        return len(steps) - bool(steps and self._rank >= self.global_batch_size(steps[-1]))

    def _check_position(self, epoch: int, start: int) -> None:
        whole_number("epoch", epoch, 0)
        if whole_number("start", start, 0) > self.steps_per_epoch:
            raise ConfigError(
                f"start is {start}, but an epoch has {self.steps_per_epoch} steps. "
                "For a step counted over the whole run, use `epoch, start = divmod(step, steps_per_epoch)`."
            )
