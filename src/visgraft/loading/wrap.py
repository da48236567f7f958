"""Offload for a loop that keeps its own loader."""

from collections.abc import Generator, Iterable, Iterator, Mapping, MutableMapping
from copy import copy
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from visgraft.augment.module import seed_of_step
from visgraft.augment.pipeline import Pipeline
from visgraft.core.batch import map_tensors
from visgraft.core.checks import whole_number
from visgraft.core.devices import pick_device
from visgraft.core.errors import ConfigError, PipelineError, first_few, suggest
from visgraft.loading.transfer import copied_ahead, moved

Column = int | str

# Where a column is when the caller does not say: its position in a tuple or list, and its keys in a dict.
_USUAL = {"images": (0, ("image", "images")), "labels": (1, ("label", "labels"))}


def offload(
    batches: Iterable[Any],
    pipeline: Pipeline,
    *,
    device: str | torch.device = "auto",
    seed: int = 0,
    epoch: int = 0,
    start: int = 0,
    skip: bool = True,
    images: Column | None = None,
    labels: Column | None = None,
) -> Any:
    """`batches` on `device`, with their uint8 NHWC images augmented there. Each is copied during the step before.

    A batch is a tuple, list or dict of tensors or NumPy arrays, or just the images. It keeps its structure. The draws
    are a function of (seed, epoch, step, rank). Around an iterator, this is an iterator. Around anything else, each
    pass is the next epoch, and `.epoch(number, start=0)` gives any one.

    Args:
        epoch: The epoch of the first pass.
        start: The step at which the first pass begins.
        skip: Read and drop the batches before `start`. Pass False if `batches` leaves them out itself.
        images: The position or key of the images. By default 0, "image" or "images".
        labels: That of the labels, which the ops that mix images make soft. By default 1, "label" or "labels".
    """
    if not isinstance(pipeline, Pipeline):
        raise ConfigError(f"pipeline is a {type(pipeline).__name__}. Pass a visgraft.augment.Pipeline of ops.")
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, Mapping | str):
        raise ConfigError(f"offload got a {type(batches).__name__}. Pass an iterable of batches, such as a DataLoader.")
    wrapped = Offloaded(
        batches, pipeline, pick_device(device), whole_number("seed", seed, 0), skip, images, labels,
        (whole_number("epoch", epoch, 0), whole_number("start", start, 0)),
    )  # fmt: skip
    return iter(wrapped) if isinstance(batches, Iterator) else wrapped


@dataclass(eq=False)
class Offloaded:
    """What `offload` makes of batches that can be read more than once."""

    batches: Any
    pipeline: Pipeline
    device: torch.device
    seed: int
    _skips: bool
    _images: Column | None
    _labels: Column | None
    _next_pass: tuple[int, int]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        epoch, start = self._next_pass
        self._next_pass = epoch + 1, 0
        return self.epoch(epoch, start)

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        """One pass with the draws of `epoch`, from step `start` on."""
        return self._pass(whole_number("epoch", epoch, 0), whole_number("start", start, 0))

    def _pass(self, epoch: int, start: int) -> Generator[Any, None, None]:
        mixes = bool(self.pipeline._engine.outline().mixing_ops)
        batches = map(_as_tensors, islice(self.batches, start if self._skips else 0, None))
        # Each batch is its own tag, so that labels are checked and mixed on the host, which a bad one cannot crash.
        for step, (given, batch) in enumerate(copied_ahead(((each, each) for each in batches), self.device), start):
            seed = seed_of_step(self.seed, epoch, step, "offload")
            if isinstance(batch, torch.Tensor):
                yield self.pipeline(batch, seed)
                continue
            images = _place(batch, "images", self._images)
            if mixes:
                labels = _place(batch, "labels", self._labels)
                results = self.pipeline(batch[images], seed, labels=given[labels])
                changes = dict(zip((images, labels), results, strict=True))
            else:
                changes = {images: self.pipeline(batch[images], seed)}
            yield _with(batch, moved(changes, self.device))


def _as_tensors(batch: Any) -> Any:
    def convert(array: np.ndarray) -> Any:
        if array.dtype.kind not in "biufc":
            return array
        # torch cannot share memory that is read-only, runs backwards or has another byte order.
        if not array.flags.writeable or not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)

    is_frozen = isinstance(batch, Mapping) and not isinstance(batch, MutableMapping)
    return map_tensors(dict(batch) if is_frozen else batch, convert, kinds=np.ndarray)


def _place(batch: Any, role: str, given: Column | None) -> Any:
    """The key or position of the column that plays `role`."""
    position, keys = _USUAL[role]
    if isinstance(batch, Mapping):
        found = [key for key in (keys if given is None else [given]) if key in batch]
        columns = f"the keys {first_few(map(repr, batch), 10)}"
        hint = suggest(str(keys[0] if given is None else given), map(str, batch))
    elif isinstance(batch, tuple | list):
        names = getattr(batch, "_fields", ())
        wanted = position if given is None else names.index(given) if given in names else given
        found = [wanted] if isinstance(wanted, int) and -len(batch) <= wanted < len(batch) else []
        columns, hint = f"{len(batch)} column{'s' * (len(batch) != 1)}", ""
    else:
        raise PipelineError(f"a batch is a {type(batch).__name__}. offload takes tuples, lists, dicts or arrays.")
    if len(found) != 1:
        what = f"the {role}" if given is None else f"{role}={given!r}"
        raise PipelineError(f"cannot find {what} in a batch with {columns}.{hint} Name their column with {role}=.")
    return found[0]


def _with(batch: Any, changes: dict[Any, Any]) -> Any:
    changed = list(batch) if isinstance(batch, tuple) else copy(batch)
    for place, value in changes.items():
        changed[place] = value
    return getattr(batch, "_make", tuple)(changed) if isinstance(batch, tuple) else changed
