"""Images that have a file each."""

import os
import stat
from array import array
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.archives.archive import file_state
from visgraft.data.archives.path import ArchivePath, Place, locate
from visgraft.data.images.decode import IMPOSSIBLE_NAME, read_encoded, read_member
from visgraft.data.images.header import Size, jpeg_file_size
from visgraft.data.images.images import Images


class ImageFiles(Images):
    """Image files under `root`, which may lie in an archive.

    Args:
        source: The folder or the list that the files came from.
        files: Paths relative to `root`, or absolute. They are the keys.
        entries: For a list, the number of the entry that names each file.
        entry: What such an entry is called.
    """

    def __init__(
        self, source: Path, root: Path, files: Sequence[str], entries: Sequence[int] | None = None, entry: str = "line"
    ) -> None:
        self.source = str(source)
        self._shown_root = root
        self._root = str(root.absolute())
        place = locate(root) if isinstance(root, ArchivePath) else None
        self._archive = place.archive if place else None
        # One string and an array: reading a list of strings writes to their reference counts, so a forked worker
        # would slowly copy them all.
        self._files = "".join(files)
        self._starts = array("q", accumulate(map(len, files), initial=0))
        self._entries = None if entries is None else array("q", entries)
        self._entry = entry

    def __len__(self) -> int:
        return len(self._starts) - 1

    def key(self, index: int) -> str:
        return self._file(index)

    def key_list(self, indices: NDArray[np.intp] | None = None) -> list[str]:
        return self._file_list(indices)

    def location(self, index: int) -> str:
        path = os.path.join(self._shown_root, self._file(index))  # noqa: PTH118 - as in _path
        return path if self._entries is None else f"{path} ({self._entry} {self._entries[index]} of {self.source})"

    def full_name(self, index: int) -> str:
        return os.fspath(self._shown_root / self._file(index))

    def files(self) -> tuple[Path, Iterable[str]]:
        return self._shown_root, self._file_list(None)

    def encoded(self, index: int) -> bytes:
        try:
            path = self._path(index)
            return read_member(place, path) if (place := self._place(path)) else read_encoded(path)
        except DataError as error:
            if isinstance(error.__cause__, OSError):
                raise self._unreadable(index, error.__cause__.strerror) from error
            raise

    def stamp(self, index: int) -> int:
        try:
            if place := self._place(path := self._path(index)):
                return hash((*file_state(place.archive.status), place.archive.member(place.name).offset)) & (2**63 - 1)
            status = os.stat(path)  # noqa: PTH116 - as in _path
        except OSError as error:
            raise self._unreadable(index, error.strerror) from error
        except ValueError as error:
            raise self._unreadable(index, IMPOSSIBLE_NAME) from error
        if not stat.S_ISREG(status.st_mode):
            raise self._unreadable(index, "Not a file")
        return hash(file_state(status)) & (2**63 - 1)

    def stamps(self, indices: NDArray[np.intp]) -> NDArray[np.uint64]:
        files = self._file_list(indices)
        if self._archive or os.stat not in os.supports_dir_fd:
            return super().stamps(indices)
        try:
            # From an open folder, the system need not walk the whole path for each file.
            with ExitStack() as stack:
                stack.callback(os.close, root := os.open(self._root, os.O_RDONLY | os.O_DIRECTORY))
                found = (os.stat(file, dir_fd=root) for file in files)
                hashes = [hash(file_state(each)) if stat.S_ISREG(each.st_mode) else 0 for each in found]
        except (OSError, ValueError):
            return super().stamps(indices)
        return np.array(hashes, np.int64).view(np.uint64) & np.uint64(2**63 - 1)

    def image_size(self, index: int) -> Size:
        size = None if self._archive else jpeg_file_size(self._path(index))
        return size or super().image_size(index)

    def _file(self, index: int) -> str:
        index = range(len(self))[index]
        return self._files[self._starts[index] : self._starts[index + 1]]

    def _file_list(self, indices: NDArray[np.intp] | None) -> list[str]:
        bounds, chosen, files = (
            np.frombuffer(self._starts, np.int64),
            slice(None) if indices is None else indices,
            self._files,
        )
        return [
            files[start:end]
            for start, end in zip(bounds[:-1][chosen].tolist(), bounds[1:][chosen].tolist(), strict=True)
        ]

    def _path(self, index: int) -> str:
        return os.path.join(self._root, self._file(index))  # noqa: PTH118 - a Path costs several times as much

    def _place(self, path: str) -> Place | None:
        if self._archive is None or (name := self._archive.name_of(os.path.normpath(path))) is None:
            return None
        return Place(self._archive, name)

    def _unreadable(self, index: int, cause: str | None) -> DataError:
        fix = " or remove it." if self._entries is None else ", or correct its path there."
        return DataError(f"cannot read {self.location(index)}: {cause}. Restore the file{fix}")
