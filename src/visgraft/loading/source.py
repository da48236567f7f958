"""A dataset's pixels, through the cache that suits its size."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from visgraft.core.console import log
from visgraft.core.errors import DataError, WriteError
from visgraft.core.files import cache_folder
from visgraft.core.machine import processes_on_this_machine
from visgraft.core.padding import with_checked_map
from visgraft.core.sample import Pixels, Sample
from visgraft.data.dataset import Dataset
from visgraft.data.images.header import Size
from visgraft.loading.cache import ENTRY_OVERHEAD, DiskCache, MemoryCache, PixelCache, disk_budget, memory_budget
from visgraft.loading.reduced import ReducedSamples

CACHE_MODES = ("auto", "memory", "disk", "off")
_PROBES = 8


class PixelSource:
    """Gives `dataset.image(index, min_side)`, whether from the file or from the cache."""

    def __init__(self, dataset: Dataset, min_side: int | None, mode: str, budget: int | None) -> None:
        self._dataset = dataset
        self._min_side = min_side
        self._budget = budget
        self._samples = ReducedSamples(dataset, min_side)
        cacheable = mode != "off" and len(dataset) > 0 and dataset.stamp(0) is not None
        self.cache = self._open_cache(mode) if cacheable else None

    def image(self, index: int) -> Pixels:
        stamp = None if self.cache is None else self._dataset.stamp(index)
        if self.cache is None or stamp is None:
            return self._dataset.image(index, self._min_side)
        pixels = self.cache.get(index, stamp)
        if pixels is None:
            pixels = self._dataset.image(index, self._min_side)
            self.cache.put(index, stamp, pixels)
        return pixels

    def fetch(self, index: int) -> Callable[[], Pixels]:
        """As `Dataset.fetch`."""
        is_stored = self._dataset.is_stored(index)
        return partial(self.image, index) if is_stored else self._dataset.fetch(index, self._min_side)

    def sample(self, index: int) -> tuple[Sample, Size]:
        """The sample around those pixels, and the (height, width) of its whole photo."""
        if self._dataset.is_stored(index):
            sample, size = self._samples.around(index, self.image(index))
        else:  # A user's dataset may give other pixels and boxes with each reading.
            sample = self._dataset[index]
            size = (sample.image.shape[0], sample.image.shape[1])
        return with_checked_map(sample, size), size

    def _open_cache(self, mode: str) -> PixelCache | None:
        needed = self._estimate_bytes() if mode == "auto" else 0
        in_memory = self._share_of(memory_budget())
        if mode != "disk" and needed <= in_memory:
            return MemoryCache(in_memory)
        try:
            on_disk = self._share_of(disk_budget())
            if needed <= on_disk:
                return DiskCache(on_disk, len(self._dataset))
        except OSError as error:
            if mode == "disk":
                raise WriteError(
                    f"cannot keep the pixel cache in {cache_folder('pixels')}: {error.strerror}. "
                    "Set VISGRAFT_CACHE to a folder that can be written."
                ) from error
        log.info("The pixel cache is off: %s would need about %.1f GiB.", self._dataset.source, needed / 2**30)
        return None

    def _share_of(self, default_budget: int) -> int:
        return default_budget // processes_on_this_machine() if self._budget is None else self._budget

    def _estimate_bytes(self) -> int:
        count = len(self._dataset)
        sizes = []
        for index in np.linspace(0, count - 1, min(count, _PROBES), dtype=int).tolist():
            # A damaged image is reported when its batch is due.
            with suppress(DataError):
                sizes.append(self._dataset.image(index, self._min_side).nbytes + ENTRY_OVERHEAD)
        return count * sum(sizes) // max(len(sizes), 1)
