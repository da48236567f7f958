"""Which samples make up each step, as a function of (seed, epoch)."""

from collections.abc import Iterator, Sized

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.checks import whole_number
from visgraft.core.errors import ConfigError
from visgraft.core.figures import counted
from visgraft.core.random_state import DataLoaderDraw
from visgraft.core.rng import derive_seed, permutation, uniform

# Each epoch moves an aspect ratio by up to this share, so that an image meets other neighbours.
_ASPECT_JITTER = 0.05


class Sampler:
    """Batches of sample indices. Every sample appears once an epoch: none is repeated to fill a batch.

    `batch_size` is the global batch, and each of `world_size` processes gets its own part of it, so a step holds
    the same samples on any number of processes. 10 samples at batch size 4 make 3 steps, or 2 with `drop_last`.
    A sampler also serves as the `batch_sampler` of a `DataLoader`; call `set_epoch` before each epoch.

    With `aspects`, the width over height of each sample, a batch holds images of like shape and needs less padding.
    With `weights`, one for each sample, an epoch has as many draws as before, and each sample its share of them.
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
        aspects: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        self._count = len(samples) if isinstance(samples, Sized) else whole_number("the sample count", samples, 0)
        self._samples, self._drops_last = self._count, drop_last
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
        self._aspects = None if aspects is None else _checked_aspects(aspects, self._count)
        self._shares = None if weights is None else _checked_weights(weights, self._count)
        if weights is not None and not shuffle:
            raise ConfigError("weights draw samples at random, but shuffle is off. Leave out one of the two.")
        self._epoch = self._start = 0
        self._draw = DataLoaderDraw()

    def batches(self, epoch: int, start: int = 0) -> Iterator[NDArray[np.intp]]:
        """This process's indices for each step of `epoch`, from step `start` on. A part may be empty."""
        self._check_position(epoch, start)
        order = permutation(self._seed, epoch, self._samples, "order") if self._shuffle else np.arange(self._samples)
        if self._shares is not None:
            # Evenly spaced points give each sample its due to within one, which independent draws would not.
            points = (order + uniform(self._seed, epoch, [0], "weighted")[0, 0]) / self._samples
            shuffled = permutation(self._seed, epoch, self._samples, "weighted order")
            sums = self._shares[shuffled].cumsum()
            order = shuffled[np.searchsorted(sums, np.minimum(points * sums[-1], np.nextafter(sums[-1], 0)), "right")]
        if self._count != self._samples:
            order = np.resize(order, self._count)
        size = self._batch_size
        if self._aspects is not None:
            # What `drop_last` leaves out is chosen before grouping, so no shape is left out more than another.
            order = self._grouped(order[: self.steps_per_epoch * size], self._aspects, epoch)
        return (
            order[step * size + self._rank : (step + 1) * size : self._world_size]
            for step in range(start, self.steps_per_epoch)
        )

    def places(self, step: int) -> NDArray[np.intp]:
        """Where in the epoch's order this process's samples of a full step lie."""
        return np.arange(step * self._batch_size + self._rank, (step + 1) * self._batch_size, self._world_size)

    def global_batch_size(self, step: int) -> int:
        """How many samples all processes together see at this step of an epoch."""
        return min(self._batch_size, self._count - step * self._batch_size)

    def set_epoch_length(self, count: int) -> None:
        """Give each epoch `count` samples, by cutting its order short or by beginning that again."""
        self._count = whole_number("the epoch's length", count, 1)
        self.steps_per_epoch = count // self._batch_size if self._drops_last else -(-count // self._batch_size)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch, and the step within it, at which the next iteration begins."""
        self._check_position(epoch, start)
        self._epoch, self._start = epoch, start

    def next_pass(self) -> tuple[int, int]:
        """The epoch and the step that `set_epoch` chose. The pass after it begins the next epoch."""
        position, (self._epoch, self._start) = (self._epoch, self._start), (self._epoch + 1, 0)
        return position

    def __iter__(self) -> Iterator[list[int]]:
        # A DataLoader cannot collate an empty batch. Evaluation can leave it out, but training would then hang.
        smallest = self.global_batch_size(self.steps_per_epoch - 1)
        if self._shuffle and smallest < self._world_size:
            raise ConfigError(
                f"the last batch has {counted(smallest, 'sample')} for {self._world_size} processes, so some would "
                "wait for the others for ever. Pass drop_last=True, and a batch size of at least the process count."
            )
        parts = (part.tolist() for part in self.batches(self._epoch, self._start) if len(part))
        return self._draw.steadied(parts, starts_epoch=not self._start)

    def __len__(self) -> int:
        steps = range(self._start, self.steps_per_epoch)
        if self._rank >= self._batch_size:
            return 0
        return len(steps) - bool(steps and self._rank >= self.global_batch_size(steps[-1]))

    def _grouped(self, order: NDArray[np.intp], aspects: NDArray[np.float64], epoch: int) -> NDArray[np.intp]:
        """Sort by aspect ratio, cut into batches and shuffle those. A short batch comes last."""
        if not self._shuffle:
            return order[np.argsort(aspects[order], kind="stable")]
        jitter = 1 + _ASPECT_JITTER * (2 * uniform(self._seed, epoch, order, "aspect jitter")[:, 0] - 1)
        order = order[np.argsort(aspects[order] * jitter, kind="stable")]
        full, rest = divmod(len(order), self._batch_size)
        # The short batch is cut from anywhere, or the widest images would end every epoch.
        first = derive_seed(self._seed, epoch, "short batch") % (full + 1) * self._batch_size
        short = slice(first, first + rest)
        batches = np.delete(order, short).reshape(full, self._batch_size)
        return np.concatenate([batches[permutation(self._seed, epoch, full, "batch order")].ravel(), order[short]])

    def _check_position(self, epoch: int, start: int) -> None:
        whole_number("epoch", epoch, 0)
        if whole_number("start", start, 0) > self.steps_per_epoch:
            raise ConfigError(
                f"start is {start}, but an epoch has {counted(self.steps_per_epoch, 'step')}. "
                "For a step counted over the whole run, use `epoch, start = divmod(step, steps_per_epoch)`."
            )


def _one_a_sample(name: str, given: ArrayLike, count: int, advice: str) -> NDArray[np.float64]:
    try:
        values = np.array(given, np.float64)
    except (TypeError, ValueError):
        raise ConfigError(f"{name} is not a list of numbers. {advice}") from None
    if values.shape != (count,):
        raise ConfigError(f"{name} has the shape {values.shape}, but there are {count} samples. {advice}")
    return values


def _checked_weights(weights: ArrayLike, count: int) -> NDArray[np.float64]:
    advice = "Give one number of 0 or more for each sample."
    values = _one_a_sample("weights", weights, count, advice)
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise ConfigError(f"weights are all 0, or one is negative or not finite. {advice}")
    return values / values.max()


def _checked_aspects(aspects: ArrayLike, count: int) -> NDArray[np.float64]:
    advice = "Give the width over the height of each sample, as `visgraft.data.aspect_ratios(dataset)` does."
    ratios = _one_a_sample("aspects", aspects, count, advice)
    if len(bad := np.flatnonzero(~(np.isfinite(ratios) & (ratios > 0)))):
        raise ConfigError(f"the aspect ratio of sample {bad[0]} is {ratios[bad[0]]}. {advice}")
    return ratios
