"""Decoded pixels, kept so that later epochs skip the decoding.

A cache fills up to its budget and then takes no more. Each epoch reads every image once in a new order, so evicting
one image for another would gain nothing.
"""

import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import psutil

from visgraft.core.console import log
from visgraft.core.files import cache_folder
from visgraft.core.sample import Pixels

MEMORY_LIMIT = 4 << 30
DISK_LIMIT = 32 << 30
# What an array, its tuple and its slot in the dict cost beyond the pixels.
ENTRY_OVERHEAD = 400

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class PixelCache(Protocol):
    """Images by sample index. `stamp` tells whether the file is still the one that was decoded."""

    used: int

    def get(self, index: int, stamp: int) -> Pixels | None: ...

    def put(self, index: int, stamp: int, pixels: Pixels) -> None: ...


class MemoryCache:
    def __init__(self, budget: int) -> None:
        self.used = 0
        self._budget = budget
        self._entries: dict[int, tuple[int, Pixels]] = {}
        self._lock = threading.Lock()

    def get(self, index: int, stamp: int) -> Pixels | None:
        entry = self._entries.get(index)
        return entry[1] if entry and entry[0] == stamp else None

    def put(self, index: int, stamp: int, pixels: Pixels) -> None:
        with self._lock:
            if stale := self._entries.pop(index, None):
                self.used -= stale[1].nbytes + ENTRY_OVERHEAD
            if self.used + pixels.nbytes + ENTRY_OVERHEAD <= self._budget:
                self._entries[index] = (stamp, pixels)
                self.used += pixels.nbytes + ENTRY_OVERHEAD


class DiskCache:
    """Pixels in a nameless file, which the system removes when the process ends, however it ends."""

    def __init__(self, budget: int, count: int) -> None:
        self.used = 0
        self._budget = budget
        self._entries = np.zeros((count, 5), np.int64)  # stamp, offset, height, width, channels
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile(dir=disk_folder(), buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def get(self, index: int, stamp: int) -> Pixels | None:
        with self._lock:
            cached_stamp, offset, *shape = self._entries[index].tolist()
            if not shape[0] or cached_stamp != hash(stamp):
                return None
            pixels = np.empty(shape, np.uint8)
            self._file.seek(offset)
            return pixels if self._file.readinto(pixels.data) == pixels.nbytes else None

    def put(self, index: int, stamp: int, pixels: Pixels) -> None:
        with self._lock:
            if self.used + pixels.nbytes > self._budget:
                return
            written = 0
            with suppress(OSError):
                self._file.seek(self.used)
                written = self._file.write(np.ascontiguousarray(pixels).data)
            if written == pixels.nbytes:
                self._entries[index] = (hash(stamp), self.used, *pixels.shape)
                self.used += written
                return
            log.warning("the disk under %s is full, so the pixel cache gives its space back.", cache_folder("pixels"))
            # Checkpoints need the room more than the cache does.
            self._entries[:] = self.used = self._budget = 0
            self._file.truncate(0)


def memory_budget() -> int:
    """A quarter of the memory that is free, and at most 4 GiB."""
    free = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(limit.read_text()))
    return min(free // 4, MEMORY_LIMIT)


def disk_budget() -> int:
    """A quarter of the free space under the cache folder, and at most 32 GiB."""
    return min(shutil.disk_usage(disk_folder()).free // 4, DISK_LIMIT)


def disk_folder() -> Path:
    folder = cache_folder("pixels")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
