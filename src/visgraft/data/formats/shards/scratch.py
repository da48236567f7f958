"""Room on disk for images that cannot be read at random where they are."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from visgraft.core.console import log
from visgraft.core.errors import DataError, WriteError
from visgraft.core.files import cache_folder
from visgraft.data.archives.members import unpacked_limit
from visgraft.data.archives.ranges import FileRanges


class ScratchFile:
    """A file without a name, which the system removes however the process ends."""

    def __init__(self) -> None:
        self._size, self._lock = 0, threading.Lock()
        with _writing():
            cache_folder("parquet").mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder("parquet"))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> int:
        with self._lock, _writing():
            offset = self._file.seek(self._size)
            self._size += self._file.write(content)
            self._file.flush()
        return offset

    def read(self, start: int, count: int) -> bytes:
        if hasattr(os, "pread"):  # Forks share the file's position.
            return os.pread(self._file.fileno(), count, start)
        with self._lock:
            self._file.seek(start)
            return self._file.read(count)


# One a process, however many shards that reads. It goes with the last row group that is in it.
_files: weakref.WeakValueDictionary[int, ScratchFile] = weakref.WeakValueDictionary()


class Scratch:
    """What one row group of `ranges` unpacks to. `file` is None until it holds something."""

    def __init__(self, ranges: FileRanges, used: int) -> None:
        """`used` is what the file's other row groups have taken."""
        self._ranges, self.used = ranges, used
        self.file: ScratchFile | None = None

    def store(self, pieces: Iterable[bytes]) -> tuple[ScratchFile, int]:
        """Write `pieces` in a row, and return where they start. Only one thread at a time may store."""
        if (file := _files.get(os.getpid())) is None:
            log.info("%s cannot be read in place, so its images go through a temporary file.", self._ranges.path)
            file = _files[os.getpid()] = ScratchFile()
        self.file, start = file, file.append(b"")
        for piece in pieces:
            self.used += len(piece)
            if self.used > unpacked_limit(self._ranges.size):
                raise too_large(self._ranges)
            file.append(piece)
        return file, start


def too_large(ranges: FileRanges) -> DataError:
    return DataError(
        f"{ranges.path} unpacks past the limit of 1 GiB and 200 times its own size. "
        "If you trust it, write it again without compression."
    )


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"cannot unpack Parquet under {cache_folder('parquet')}: {error.strerror or error}. Make room or set "
            "VISGRAFT_CACHE, or write the data with Snappy or no compression, which are read in place."
        ) from error
