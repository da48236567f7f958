"""The results that a `predict` has so far, kept beside its output so that the same command goes on from them."""

import json
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, BinaryIO

from visgraft.core.errors import WriteError
from visgraft.core.files import write_errors
from visgraft.data.archives.archive import file_state

_NAME_LENGTH = 32


class Journal:
    """A line an image: a digest of the `job` and the image, and then its result as JSON."""

    def __init__(self, path: Path, file: BinaryIO, job: object) -> None:
        self._path, self._file, self._job = path, file, ascii(job)
        self._this_call = secrets.token_hex()
        self._offsets = self._scan()

    def name(self, key: str, stamp: int, position: int, pictures: Sequence[Path]) -> bytes:
        """It holds while the image and the `pictures` of its result stay as they are.

        Without a `stamp` nothing shows that an image is the same as before, so no later call knows its name.
        """
        states = [file_state(path.stat()) if path.exists() else None for path in pictures]
        facts = ascii((self._job, key, stamp or (self._this_call, position), states))
        return blake2b(facts.encode(), digest_size=_NAME_LENGTH // 2).hexdigest().encode()

    def has(self, name: bytes) -> bool:
        return name in self._offsets

    def add(self, name: bytes, result: object) -> None:
        with write_errors(self._path):
            # A line that a kill has torn ends where the next begins.
            self._file.write(b"\n" + name + json.dumps(result).encode())
            self._file.flush()

    def results(self, names: Sequence[bytes]) -> Iterator[Any]:
        self._offsets = self._scan()
        for name in names:
            if name not in self._offsets:
                raise WriteError(f"{self._path} was changed by another program meanwhile. Run the command again.")
            self._file.seek(self._offsets[name])
            yield json.loads(self._file.readline()[_NAME_LENGTH:])

    def _scan(self) -> dict[bytes, int]:
        offsets, offset = {}, self._file.seek(0)
        for line in self._file:
            with suppress(ValueError, RecursionError):
                json.loads(line[_NAME_LENGTH:])
                offsets[line[:_NAME_LENGTH]] = offset
            offset += len(line)
        return offsets


@contextmanager
def journal_beside(output: Path, job: object) -> Iterator[Journal]:
    """It is deleted when the block ends without an error, or if it holds nothing."""
    path = output.absolute().with_name(f".{output.name[:50]}.progress")
    with write_errors(output):
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = getattr(os, "O_NOFOLLOW", 0)
        file = open(path, "a+b", opener=lambda name, own: os.open(name, own | flags, 0o600))  # noqa: SIM115
    is_done = False
    try:
        yield Journal(output, file, job)
        is_done = True
    finally:
        with suppress(OSError):  # On a full disk it would fail once more, and hide the first error.
            file.close()
        with suppress(OSError):
            if is_done or not path.stat().st_size:
                path.unlink()
