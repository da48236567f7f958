"""The images that have passed the check before, so that they are not read again."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
import PIL
from numpy.typing import NDArray

from visgraft.core.errors import WriteError
from visgraft.core.files import cache_folder, write_bytes
from visgraft.core.rng import scramble, text_digests
from visgraft.data.dataset import Dataset
from visgraft.data.threads import map_blocks

Digests = NDArray[np.uint64]

# Part of each record's name, so that other versions' records are never read. Raise it when decoding gets stricter.
_VERSION = 5
_MIN_ROWS = 2_000_000
_MOST_SEARCHED, _ROWS_TRIED = 200, 64


def states_of(dataset: Dataset, keys: Sequence[str], workers: int | None = None) -> tuple[Digests, Digests]:
    """Each sample's stamp, and a digest of that with its name and boxes. Both are 0 where it has no stamp."""
    stamps = map_blocks(dataset.stamps, len(dataset), "Looking for changed images", workers)
    # The name counts too, since some mounts give all files one inode number.
    states = scramble(stamps ^ text_digests(keys))
    if dataset.truth is not None:
        states ^= dataset.truth.image_stamps()
    states[stamps == 0] = 0
    return stamps, states


class Passed:
    """The record of one source: rows of a sample's state and `width` words that reading it gave, such as its digest.

    A first word of zero stands for "unknown". A cache that is damaged or cannot be written only costs time.
    """

    def __init__(self, source: str, revision: int, purpose: str, width: int = 1) -> None:
        self._columns = 1 + width
        # A file may pass one revision of the pixel rules and fail another.
        self._ending = f".{PIL.__version__}.r{revision}.v{_VERSION}.npy"
        self._path = cache_folder(purpose) / (
            sha256(os.fsencode(Path(source).absolute())).hexdigest()[:32] + self._ending
        )

    def look_up(self, states: Digests) -> Digests:
        """The words of each sample. Data that was moved keeps its states, and finds the record of its old place."""
        words = _matched(self.rows(), states)
        unknown = (words[:, 0] == 0) & (states != 0)
        # Damaged files are never known, and a few of them are no reason to search.
        if 2 * unknown.sum() > len(states):
            wanted = np.sort(states[unknown])
            for path in self._others():
                rows = _load(path, self._columns, mapped=True)
                tried = rows[:: len(rows) // _ROWS_TRIED + 1, 0]
                if (wanted[wanted.searchsorted(tried).clip(max=len(wanted) - 1)] == tried).any():
                    words = np.where(words[:, :1] == 0, _matched(rows, states), words)
            self.add(states[unknown], words[unknown], len(states))
        return words

    def rows(self) -> Digests:
        return _load(self._path, self._columns)

    def add(self, states: Digests, words: Digests, count: int) -> None:
        """Store new rows for a dataset of `count` samples, and forget the oldest past a few times that."""
        new_rows = np.column_stack([states, words])[(states != 0) & (words[:, 0] != 0)]
        if len(new_rows):
            rows = self.rows()
            rows = np.concatenate([rows[~np.isin(rows[:, 0], new_rows[:, 0])], new_rows])
            np.save(file := io.BytesIO(), rows[-max(4 * count, _MIN_ROWS) :])
            with suppress(WriteError):
                write_bytes(self._path, file.getvalue())

    def _others(self) -> list[Path]:
        try:
            paths = [path for path in self._path.parent.glob(f"*{self._ending}") if path != self._path]
            return sorted(paths, key=lambda path: -path.stat().st_mtime)[:_MOST_SEARCHED]
        except OSError:
            return []


def _load(path: Path, columns: int, *, mapped: bool = False) -> Digests:
    try:
        rows = np.load(path, mmap_mode="r" if mapped else None, allow_pickle=False)
        return rows.astype(np.uint64, casting="equiv", copy=False).reshape(-1, columns)
    except (OSError, ValueError, TypeError, EOFError):
        return np.zeros((0, columns), np.uint64)


def _matched(rows: Digests, states: Digests) -> Digests:
    words = np.zeros((len(states), rows.shape[1] - 1), np.uint64)
    if len(rows):
        # A search for sorted values stays in the processor's cache, which repays the second sort.
        known, asked = rows[:, 0].argsort(), states.argsort()
        nearest = known[rows[known, 0].searchsorted(states[asked]).clip(max=len(rows) - 1)]
        is_found = rows[nearest, 0] == states[asked]
        words[asked[is_found]] = rows[nearest[is_found], 1:]
    return words
