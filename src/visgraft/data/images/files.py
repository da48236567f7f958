"""The dataset behind folders and label tables: one file a sample."""

import os
import stat
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from visgraft.core.errors import DataError
from visgraft.data.dataset import Dataset
from visgraft.data.images.decode import read_encoded


def class_list(names: Iterable[str]) -> list[str]:
    """The distinct class names, sorted."""
    return sorted({_composed(name) for name in set(names)})


class ImageFiles(Dataset):
    """Image files under `root`.

    Args:
        source: The folder or table that the files came from.
        keys: Paths relative to `root`, or absolute.
        names: The class of each file, or None without labels.
        lines: For a table, the line that names each file.
    """

    def __init__(
        self,
        source: Path,
        root: Path,
        keys: Sequence[str],
        names: Sequence[str] | None,
        classes: list[str],
        *,
        lines: Sequence[int] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.source, self.classes, self.notes = str(source), classes, notes
        if names is not None:
            positions = {name: position for position, name in enumerate(classes)}
            positions |= {name: positions[_composed(name)] for name in set(names)}
            self.labels = np.fromiter(map(positions.__getitem__, names), np.int64, len(names))
        self._shown_root = root
        self._root = str(root.absolute())
        # One string and an array: reading a list of strings writes to their reference counts, so a forked worker
        # would slowly copy them all.
        self._keys = "".join(keys)
        self._starts = array("q", accumulate(map(len, keys), initial=0))
        self._lines = None if lines is None else array("q", lines)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def key(self, index: int) -> str:
        index = range(len(self))[index]
        return self._keys[self._starts[index] : self._starts[index + 1]]

    def location(self, index: int) -> str:
        path = os.path.join(self._shown_root, self.key(index))  # noqa: PTH118 - as in _path
        return path if self._lines is None else f"{path} (line {self._lines[index]} of {self.source})"

    def encoded(self, index: int) -> bytes:
        try:
            return read_encoded(self._path(index))
        except DataError as error:
            if isinstance(error.__cause__, OSError):
                raise self._unreadable(index, error.__cause__.strerror) from error
            raise

    def stamp(self, index: int) -> int:
        try:
            status = os.stat(self._path(index))  # noqa: PTH116 - as in _path
        except OSError as error:
            raise self._unreadable(index, error.strerror) from error
        if not stat.S_ISREG(status.st_mode):
            raise self._unreadable(index, "Not a file")
        # The change time and the inode notice a replacement that kept the modification time, as `cp -p` does.
        return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)) & (2**63 - 1)

    def _path(self, index: int) -> str:
        return os.path.join(self._root, self.key(index))  # noqa: PTH118 - a Path costs several times as much

    def _unreadable(self, index: int, cause: str | None) -> DataError:
        fix = "Restore the file" + (" or remove it." if self._lines is None else ", or correct that line.")
        return DataError(f"cannot read {self.location(index)}: {cause}. {fix}")


def _composed(name: str) -> str:
    """macOS spells an accent in a folder's name as two code points; a table or another system uses one."""
    return unicodedata.normalize("NFC", name)
