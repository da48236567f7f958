"""Batches while threads are still filling them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.augment.engine import CPU, Engine, common_size, mixed_sizes, split_for_offload
from visgraft.augment.mixing import Mixing
from visgraft.augment.params import Params, Pass, Scaling
from visgraft.augment.targets import Drawn
from visgraft.core.batch import Batch
from visgraft.core.errors import DataError
from visgraft.core.item_draws import drawing
from visgraft.core.sample import Pixels, Sample
from visgraft.data.dataset import Dataset
from visgraft.data.images.header import Size
from visgraft.loading.prefetch import Task
from visgraft.loading.source import PixelSource

# A thread takes this many samples at once, which spreads the Python around the kernels thinly...
_CHUNK_SAMPLES = 16
# ...but it holds no more decoded pixels than this before it renders them.
_CHUNK_BYTES = 32 << 20
# A user's items are fetched before their size is known, and wait for a thread.
_CHUNK_ITEMS = 4
# Images with boxes or class maps are large, and their batches small.
_CHUNK_ANNOTATED = 4

Read = TypeVar("Read")


@dataclass(frozen=True)
class BatchMaker:
    """What all batches of a loader are made with. With `offload`, the last steps wait for the device."""

    dataset: Dataset
    source: PixelSource
    engine: Engine
    seed: int
    item_seed: int
    pinned: bool
    offload: bool
    pad_multiple: int | None
    has_boxes: bool
    has_maps: bool

    def begin(self, epoch: int, indices: NDArray[np.intp], draw_keys: NDArray[np.intp]) -> "PendingBatch":
        if not len(indices):
            return PendingBatch(self, epoch, indices, draw_keys)
        if self.pad_multiple is not None:
            return _PaddedBatch(self, epoch, indices, draw_keys)
        return (_EvenAnnotatedBatch if self.has_boxes or self.has_maps else _EvenBatch)(self, epoch, indices, draw_keys)


class PendingBatch:
    """Run its `tasks`, take its `batch`, move that to its device, and `finish` it. This base is the empty batch."""

    def __init__(self, maker: BatchMaker, epoch: int, indices: NDArray[np.intp], draw_keys: NDArray[np.intp]) -> None:
        self._maker, self._epoch, self._indices, self._draw_keys = maker, epoch, indices, draw_keys

    def tasks(self) -> Iterable[Task]:
        """To be iterated between two steps: a user's items are seeded through the generators that dropout uses."""
        return []

    def _fetched(self, fetch: Callable[[int], Callable[[], Read]], index: int) -> Callable[[], Read]:
        try:
            with drawing(self._maker.item_seed, self._epoch):
                return fetch(index)
        except DataError as error:  # It belongs to this batch, and must not cost those before it.
            return partial(_raise, error)

    def _sample_readers(self, indices: NDArray[np.intp]) -> list[Callable[[], tuple[Sample, Size]]]:
        return [self._fetched(self._fetch_sample, index) for index in indices.tolist()]

    def _fetch_sample(self, index: int) -> Callable[[], tuple[Sample, Size]]:
        source, dataset = self._maker.source, self._maker.dataset
        if not dataset.runs_code or dataset.is_stored(index):
            return partial(source.sample, index)
        read = source.sample(index)
        return lambda: read

    def batch(self) -> Batch:
        maker = self._maker
        has_mask = maker.pad_multiple is not None or maker.has_boxes
        return replace(
            self._plain_batch(maker.engine.laid_out(maker.engine.allocate(0, 3, (0, 0), CPU)), (0, 0)),
            targets=[] if has_mask or maker.has_maps else None,
            padding_mask=torch.empty(0, 0, 0, dtype=torch.bool) if has_mask else None,
            class_maps=torch.empty(0, 0, 0, dtype=torch.int64) if maker.has_maps else None,
        )

    def finish(self, batch: Batch) -> Batch:
        return batch

    def _labels(self) -> torch.Tensor | None:
        truth = self._maker.dataset.truth
        if truth is None or (rows := truth.rows(self._indices)) is None:
            return None
        return torch.from_numpy(rows.astype(np.float32, copy=False) if rows.dtype.kind == "f" else rows)

    def _plain_batch(self, images: torch.Tensor, size: tuple[int, int]) -> Batch:
        dataset = self._maker.dataset
        return Batch(
            images=images,
            labels=self._labels(),
            keys=[dataset.key(index) for index in self._indices.tolist()],
            sizes=torch.from_numpy(np.full((len(self._indices), 2), size)),
        )


def _raise(error: DataError) -> NoReturn:
    raise error


class _PaddedBatch(PendingBatch):
    """Its size is known only once every image is drawn for, so one thread makes all of it."""

    def tasks(self) -> Iterable[Task]:
        return [partial(self._fill, self._sample_readers(self._indices))]

    def batch(self) -> Batch:
        return replace(self._batch, labels=self._labels())

    def _fill(self, readers: Sequence[Callable[[], tuple[Sample, Size]]]) -> None:
        maker, indices = self._maker, self._indices.tolist()
        samples, sizes = zip(*(read() for read in readers), strict=True)
        self._batch = maker.engine.padded_batch(
            samples, maker.seed, self._epoch, self._draw_keys.tolist(), maker.pad_multiple or 1, maker.pinned
        )
        for target, index, size in zip(self._batch.targets or (), indices, sizes, strict=True):
            target.update(index=index, original_size=size)


class _EvenBatch(PendingBatch):
    """Threads fill it in chunks. The first chunk to learn the images' size makes its memory."""

    def __init__(self, maker: BatchMaker, epoch: int, indices: NDArray[np.intp], draw_keys: NDArray[np.intp]) -> None:
        super().__init__(maker, epoch, indices, draw_keys)
        self._engine = maker.engine.for_bytes() if maker.offload else maker.engine
        self._lock = threading.Lock()
        self._size: tuple[int, int] | None = None
        # By each chunk's first position: what has to wait for the whole batch.
        self._params: dict[int, Params] = {}
        self._last_steps: dict[int, Pass] = {}

    def tasks(self) -> Iterator[Task]:
        source, runs_code = self._maker.source, self._maker.dataset.runs_code
        step = _CHUNK_ITEMS if runs_code else _CHUNK_SAMPLES
        for first in range(0, len(self._indices), step):
            indices = self._indices[first : first + step].tolist()
            if runs_code:
                yield partial(self._fill, first, [self._fetched(source.fetch, index) for index in indices])
            else:
                yield partial(self._fill, first, [partial(source.image, index) for index in indices])

    def batch(self) -> Batch:
        assert self._size is not None
        return self._plain_batch(self._engine.laid_out(self._out), self._size)

    def finish(self, batch: Batch) -> Batch:
        engine, size = self._maker.engine, self._size
        assert size is not None
        out = batch.images.permute(0, 3, 1, 2) if engine.layout == "nhwc" else batch.images
        if self._maker.offload:
            parts = [self._last_steps[first] for first in sorted(self._last_steps)]
            out = engine.allocate(len(batch), self._out.shape[1], size, batch.images.device)
            pixels = batch.images.numpy() if batch.images.is_cpu else batch.images
            engine.render(pixels, [Pass.joined(parts)], self._scaling, out)  # type: ignore[arg-type]
        mixing = self._mixing()
        labels = batch.labels
        if labels is not None or batch.targets is None:
            labels = mixing.labels(labels, size[0] * size[1], len(self._maker.dataset.classes))
        mixing.apply(out)
        return replace(batch, images=engine.laid_out(out), labels=labels)

    def _mixing(self) -> Mixing:
        return Mixing.of(*(self._params[first] for first in sorted(self._params)))

    def _fill(self, first: int, readers: Sequence[Callable[[], Pixels]]) -> None:
        images, held = [], 0
        for position, read in enumerate(readers, 1):
            images.append(read())
            held += images[-1].nbytes
            if held >= _CHUNK_BYTES or position == len(readers):
                self._render(images, first + position - len(images))
                images, held = [], 0

    def _render(self, images: Sequence[Pixels], first: int) -> None:
        maker, part = self._maker, slice(first, first + len(images))
        indices = self._indices[part]
        params = self._engine.draw(images, maker.seed, self._epoch, self._draw_keys[part])
        size = common_size(params, lambda position: maker.dataset.location(int(indices[position])))
        with self._lock:
            if self._size is None:
                self._out = self._engine.allocate(len(self._indices), images[0].shape[2], size, CPU, maker.pinned)
                self._size, self._sized_by, self._scaling = size, int(indices[0]), params.scaling
        if size != self._size:
            name_of = maker.dataset.location
            raise mixed_sizes(name_of(self._sized_by), self._size, name_of(int(indices[0])), size)
        self._params[first] = params
        passes, scaling = params.passes, params.scaling
        if maker.offload:
            (passes, self._last_steps[first]), scaling = split_for_offload(passes), Scaling()
        self._engine.render(images, passes, scaling, self._out[part])


class _EvenAnnotatedBatch(_EvenBatch):
    """Its boxes or class maps follow the pixels. The thread that ends last puts them together."""

    def __init__(self, maker: BatchMaker, epoch: int, indices: NDArray[np.intp], draw_keys: NDArray[np.intp]) -> None:
        super().__init__(maker, epoch, indices, draw_keys)
        self._drawn: dict[int, tuple[Drawn, Size]] = {}

    def tasks(self) -> Iterator[Task]:
        for first in range(0, len(self._indices), _CHUNK_ANNOTATED):
            readers = self._sample_readers(self._indices[first : first + _CHUNK_ANNOTATED])
            yield partial(self._fill_annotated, first, readers)

    def batch(self) -> Batch:
        return replace(super().batch(), targets=self._targets, class_maps=self._class_maps)

    def finish(self, batch: Batch) -> Batch:
        batch = super().finish(batch)
        if batch.class_maps is not None:
            self._mixing().apply(batch.class_maps[:, None])
            batch = replace(batch, class_maps=batch.class_maps.long())
        if self._maker.has_boxes:  # Detectors take a mask with every batch.
            no_padding = batch.images.new_zeros((len(batch), *self._out.shape[2:]), dtype=torch.bool)
            batch = replace(batch, padding_mask=no_padding)
        return batch

    def _fill_annotated(self, first: int, readers: Sequence[Callable[[], tuple[Sample, Size]]]) -> None:
        samples, sizes = zip(*(read() for read in readers), strict=True)
        self._render([sample.image for sample in samples], first)
        drawn = [Drawn.of(sample, self._params[first].passes, position) for position, sample in enumerate(samples)]
        with self._lock:
            self._drawn.update(enumerate(zip(drawn, sizes, strict=True), first))
            is_last = len(self._drawn) == len(self._indices)
        if is_last:
            self._gather()

    def _gather(self) -> None:
        maker, mixing = self._maker, self._mixing()
        assert self._size is not None
        drawn, sizes = zip(*(self._drawn.pop(position) for position in range(len(self._indices))), strict=True)
        maker.engine.require_mixable(mixing, drawn, 1)
        targets = maker.engine.targets(drawn, self._indices.tolist(), mixing, keep_slivers=False)
        self._targets = [target | {"original_size": size} for target, size in zip(targets, sizes, strict=True)]
        # A quarter of the bytes cross to the device, where `finish` widens them.
        dtype = torch.int16 if maker.offload else torch.int64
        self._class_maps = maker.engine.class_maps(drawn, self._size, dtype, maker.pinned)
