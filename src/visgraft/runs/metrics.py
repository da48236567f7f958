"""`metrics.jsonl`: one JSON object a line, which a resume winds back to its checkpoint."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

from visgraft.core.console import log
from visgraft.core.errors import RunError, WriteError


def encode_line(step: int, values: Mapping[str, Any]) -> bytes:
    """One line of strict JSON, in which a number that is not finite is null."""
    line = {"step": step} | {name: jsonable(value, name) for name, value in values.items()}
    return json.dumps(line).encode() + b"\n"


def jsonable(value: Any, name: str) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): jsonable(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item, name) for item in value]
    if value is None or isinstance(value, int | str):
        return value
    raise RunError(f"cannot log {name}: JSON has no form for a {type(value).__name__}. Log numbers, text or lists.")


class MetricsLog:
    """Appends lines. A checkpoint notes the file's length, so winding back costs the same at any step.

    Lines logged for a checkpoint's own step, but after it was saved, are "late". A loop that saves and then logs will
    never log them again; one that validates after saving will. So a resume keeps them until they are logged anew.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._length_at_opening = self._length()
        self._unwritten = bytearray()
        self._resumed_step = -1
        self._resumed_length = 0
        self._late: list[bytes] = []

    def append(self, step: int, line: bytes) -> None:
        """Add a line. While the disk is full, lines wait in memory."""
        was_failing = bool(self._unwritten)
        if step > self._resumed_step:
            self._late = []
        elif twin := next((late for late in self._late if _subject(late) == _subject(line)), None):
            self._late.remove(twin)
            with self.path.open("rb+") as file:
                file.seek(self._resumed_length)
                self._unwritten[:] = (file.read() + self._unwritten).replace(twin, b"", 1)
                file.truncate(self._resumed_length)
        self._unwritten += line
        try:
            self.flush()
        except WriteError as error:
            if not was_failing:
                log.warning("%s The lines are kept, and written once there is room.", error)

    def flush(self, *, sync: bool = False) -> None:
        """Write the lines that wait, all or none."""
        if not self._unwritten and not (sync and self.path.exists()):
            return
        length = self._length()
        try:
            with self.path.open("ab") as file:
                file.write(self._unwritten)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            with suppress(OSError):
                os.truncate(self.path, length)
            raise WriteError(f"cannot write {self.path}: {error.strerror}.") from error
        self._unwritten.clear()

    def mark(self, step: int) -> int:
        """Make every line durable, and return the length for a checkpoint of `step` to note."""
        self.flush(sync=True)
        return self._resumed_length if self._late and step == self._resumed_step else self._length()

    def start_over(self) -> None:
        """Drop what an earlier process logged before it reached its first checkpoint."""
        if self._length_at_opening:
            log.info("%s has no checkpoint to go with it, so it starts again.", self.path)
            self._length_at_opening = 0
            self.path.unlink(missing_ok=True)

    def wind_back(self, step: int, length: int) -> None:
        """Drop the lines of steps after `step`, whose checkpoint noted `length`."""
        self._unwritten.clear()
        try:
            with self.path.open("ab+") as file:
                if not _ends_line(file, length):
                    log.warning("%s was changed after step %d was saved. It may lack some steps.", self.path, step)
                    file.seek(0)
                    length = sum(map(len, _lines_through(file, step)))
                file.seek(length)
                self._late = list(_lines_through(file, step))
                file.truncate(length + sum(map(len, self._late)))
        except OSError as error:
            raise WriteError(f"cannot wind {self.path} back to step {step}: {error.strerror}.") from error
        self._resumed_step, self._resumed_length = step, length

    def _length(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0


def _ends_line(file: BinaryIO, length: int) -> bool:
    file.seek(max(length - 1, 0))
    return length == 0 or file.read(1) == b"\n"


def _lines_through(file: BinaryIO, step: int) -> Iterator[bytes]:
    return takewhile(lambda line: line.endswith(b"\n") and _subject(line)[0] <= step, file)


def _subject(line: bytes) -> tuple[float, list[str]]:
    """A line's step and names. A line that cannot be read comes after every step."""
    try:
        values = json.loads(line)
        return int(values["step"]), sorted(values)
    except (ValueError, KeyError, TypeError):
        return math.inf, []
