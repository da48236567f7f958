"""The quick check before training, and the fingerprint by which a run knows its data. One pass serves both."""

import io
import os
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
import PIL
from numpy.typing import NDArray

from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError, WriteError
from visgraft.core.files import cache_folder, write_bytes
from visgraft.data.dataset import Dataset
from visgraft.data.threads import map_samples
from visgraft.data.views import Subset

# Part of each record's name, so that other versions' records are never read. Raise it when decoding gets stricter.
_RECORD_VERSION = 2
_MIN_RECORD_ROWS = 2_000_000
_MAX_NAMED = 1000
_PROBES = 64


@dataclass(frozen=True)
class Skipped:
    """A sample that cannot be read. `reason` is a whole message, which names the file."""

    key: str
    reason: str


def screen(dataset: Dataset, on_error: str = "raise", *, workers: int | None = None) -> tuple[Dataset, list[Skipped]]:
    """Read every sample once, so that none fails in the middle of a run. Return the sound ones and the others.

    Samples that have passed before and are unchanged are not read again. With `on_error="raise"`, a `DataError`
    names every sample that fails. With "skip" they are left out, the same ones in every process and every run.
    """
    if on_error not in ("raise", "skip"):
        raise ConfigError(f"data.on_error is {on_error!r}. Use raise or skip.")
    _, problems = _survey(dataset, workers)
    if not problems:
        return dataset, []
    count = f"{len(problems)} of {len(dataset)} images in {dataset.source}"
    listing = "".join(f"\n  {reason}" for reason in list(problems.values())[:_MAX_NAMED])
    if len(problems) > _MAX_NAMED:
        listing += f"\n  and {len(problems) - _MAX_NAMED} more, which `visgraft data check` lists."
    if len(problems) == len(dataset):
        raise DataError(f"{count} cannot be read:{listing}")
    if on_error == "raise":
        raise DataError(f"{count} cannot be read:{listing}\nMend them, or leave them out with data.on_error=skip.")
    log.warning("skipping %s:%s", count, listing)
    skipped = [Skipped(dataset.key(index), reason) for index, reason in problems.items()]
    return Subset(dataset, np.delete(np.arange(len(dataset)), list(problems))), skipped


def fingerprint(dataset: Dataset) -> str:
    """A digest of the samples' names, order, targets and image bytes, and of the classes, but not of where they lie.

    After `screen` it opens no image.
    """
    digest = sha256(repr((len(dataset), list(dataset.classes))).encode())
    if dataset.truth is not None:
        digest.update(dataset.truth.digest())
    for index in range(len(dataset)):
        digest.update(repr(dataset.key(index)).encode())
    contents = _probe(dataset) if _has_no_stamps(dataset) else _survey(dataset, None)[0]
    digest.update(contents.astype("<u8").tobytes())
    return digest.hexdigest()[:32]


def _survey(dataset: Dataset, workers: int | None) -> tuple[NDArray[np.uint64], dict[int, str]]:
    """A digest of each sample's content (0 if it cannot be read), and the message for each that cannot."""
    problems: dict[int, str] = {}
    states = np.zeros(len(dataset), np.uint64)
    for index in range(len(dataset)):
        try:
            if (stamp := dataset.stamp(index)) is not None:
                states[index] = _digest(repr((dataset.key(index), stamp)).encode(), _target_bytes(dataset, index))
        except DataError as error:
            problems[index] = str(error)

    def read(index: int) -> int | str:
        try:
            return _read_sample(dataset, index, stamped=bool(states[index]))
        except DataError as error:
            return str(error)

    record = _Record(dataset.source, dataset.survey.revision)
    contents = record.look_up(states)
    unknown = [index for index in np.flatnonzero(contents == 0).tolist() if index not in problems]
    try:
        for position, result in enumerate(map_samples(read, unknown, "Checking images", workers)):
            if isinstance(result, str):
                problems[unknown[position]] = result
            else:
                contents[unknown[position]] = result
    finally:  # An interrupted check keeps what it has learnt.
        record.add(states[unknown], contents[unknown], room=4 * len(dataset))
    return contents, dict(sorted(problems.items()))


def _read_sample(dataset: Dataset, index: int, *, stamped: bool) -> int:
    annotation = _target_bytes(dataset, index)
    # At an eighth of its size a JPEG still has all of its compressed data read. Boxes need the true size.
    pixels = dataset[index].image if annotation else dataset.image(index, min_side=1)
    return _digest(dataset.encoded(index) if stamped else pixels.tobytes(), annotation)


def _target_bytes(dataset: Dataset, index: int) -> bytes:
    return b"" if dataset.truth is None else dataset.truth.image_digest(index)


def _has_no_stamps(dataset: Dataset) -> bool:
    try:
        return not len(dataset) or dataset.stamp(0) is None
    except DataError:
        return False


def _probe(dataset: Dataset) -> NDArray[np.uint64]:
    """Digests of a few images and all boxes of a user's own dataset, or none if a random transform makes them vary."""
    indices = range(0, len(dataset), len(dataset) // _PROBES + 1)
    first, *later = ([_digest(dataset.image(index).tobytes()) for index in indices] for _ in range(3))
    if any(again != first for again in later):
        return np.zeros(0, np.uint64)
    has_boxes = len(dataset) and _target_bytes(dataset, 0)
    boxes = [_digest(_target_bytes(dataset, index)) for index in range(len(dataset))] if has_boxes else []
    return np.array(first + boxes, np.uint64)


def _digest(content: bytes, more: bytes = b"") -> int:
    """64 bits, never zero, since zero stands for "unknown"."""
    digest = sha256(content)
    digest.update(more)
    return int.from_bytes(digest.digest()[:8], "little") or 1


class _Record:
    """The samples of one source that have passed: rows of (digest of name and stamp, digest of content)."""

    def __init__(self, source: str, revision: int) -> None:
        # A file may pass one revision of the pixel rules and fail another.
        name = sha256(os.fsencode(Path(source).absolute()) + f"{PIL.__version__} {revision}".encode()).hexdigest()[:32]
        self._path = cache_folder("checks") / f"{name}.v{_RECORD_VERSION}.npy"
        try:
            self._rows = np.load(self._path, allow_pickle=False).astype(np.uint64, casting="equiv").reshape(-1, 2)
        except (OSError, ValueError, TypeError, EOFError):
            self._rows = np.zeros((0, 2), np.uint64)

    def look_up(self, states: NDArray[np.uint64]) -> NDArray[np.uint64]:
        if not len(self._rows):
            return np.zeros_like(states)
        rows = self._rows[np.argsort(self._rows[:, 0])]
        nearest = rows[np.searchsorted(rows[:, 0], states).clip(max=len(rows) - 1)]
        return np.where(nearest[:, 0] == states, nearest[:, 1], np.uint64(0))

    def add(self, states: NDArray[np.uint64], contents: NDArray[np.uint64], room: int) -> None:
        """Store new rows, and forget the oldest past `room`. A cache that cannot be written only costs time."""
        new_rows = np.stack([states, contents], axis=1)[(states != 0) & (contents != 0)]
        if len(new_rows):
            file = io.BytesIO()
            np.save(file, np.concatenate([self._rows, new_rows])[-max(room, _MIN_RECORD_ROWS) :])
            with suppress(WriteError):
                write_bytes(self._path, file.getvalue())
