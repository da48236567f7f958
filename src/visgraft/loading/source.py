"""A dataset's pixels and class maps, through the cache that suits its size."""

import math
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
from visgraft.data.targets.class_maps import ClassMaps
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
        # A user's Samples may hold more than their maps, so only maps from files are kept.
        self._caches_maps = isinstance(dataset.truth, ClassMaps) and not dataset.runs_code
        self._map_type = np.dtype(np.int8 if len(dataset.classes) <= 128 else np.int16)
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
        if self.cache is not None and self._caches_maps and (stamp := self._dataset.stamp(index)) is not None:
            return self._with_cached_map(self.cache, index, stamp)
        if self._dataset.is_stored(index):
            sample, size = self._samples.around(index, self.image(index))
        else:  # A user's dataset may give other pixels and boxes with each reading.
            sample = self._dataset[index]
            size = (sample.image.shape[0], sample.image.shape[1])
        return with_checked_map(sample, size), size

    def _with_cached_map(self, cache: PixelCache, index: int, stamp: int) -> tuple[Sample, Size]:
        """Maps lie behind the images in the cache, at their full size, with a number's bytes as its channels."""
        pixels, slot = self.image(index), len(self._dataset) + index
        if (kept := cache.get(slot, stamp)) is not None:
            sample = Sample(self._dataset.key(index), pixels, class_map=kept.view(self._map_type)[:, :, 0])
            return sample, (kept.shape[0], kept.shape[1])
        sample, size = self._samples.around(index, pixels)
        assert sample.class_map is not None
        if sample.text is None and not sample.extras:  # A later reading would come without them.
            cache.put(slot, stamp, sample.class_map.astype(self._map_type, order="C")[:, :, None].view(np.uint8))
        return sample, size

    def _open_cache(self, mode: str) -> PixelCache | None:
        for_pixels, for_maps = self._estimate_bytes() if mode == "auto" else (0, 0)
        cache = self._cache_with_room(mode, for_pixels + for_maps)
        if cache is None and for_maps:  # The maps of large photos take many times the room of their reduced pixels.
            cache, self._caches_maps = self._cache_with_room(mode, for_pixels), False
        if cache is None:
            log.info("The pixel cache is off: %s would need about %.1f GiB.", self._dataset.source, for_pixels / 2**30)
        return cache

    def _cache_with_room(self, mode: str, needed: int) -> PixelCache | None:
        in_memory = self._share_of(memory_budget())
        if mode != "disk" and needed <= in_memory:
            return MemoryCache(in_memory)
        try:
            on_disk = self._share_of(disk_budget())
            if needed <= on_disk:
                return DiskCache(on_disk, len(self._dataset) * (1 + self._caches_maps))
        except OSError as error:
            if mode == "disk":
                raise WriteError(
                    f"cannot keep the pixel cache in {cache_folder('pixels')}: {error.strerror}. "
                    "Set VISGRAFT_CACHE to a folder that can be written."
                ) from error
        return None

    def _share_of(self, default_budget: int) -> int:
        return default_budget // processes_on_this_machine() if self._budget is None else self._budget

    def _estimate_bytes(self) -> tuple[int, int]:
        """What the images need, and what the maps do."""
        dataset, count = self._dataset, len(self._dataset)
        images, maps = [], []
        for index in np.linspace(0, count - 1, min(count, _PROBES), dtype=int).tolist():
            # A damaged image is reported when its batch is due.
            with suppress(DataError):
                images.append(dataset.image(index, self._min_side).nbytes + ENTRY_OVERHEAD)
                if self._caches_maps:
                    maps.append(math.prod(dataset.image_size(index)) * self._map_type.itemsize + ENTRY_OVERHEAD)
        return count * sum(images) // max(len(images), 1), count * sum(maps) // max(len(maps), 1)
