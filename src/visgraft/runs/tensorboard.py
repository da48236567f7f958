"""A copy of the metrics that TensorBoard can show while a run goes on."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

from visgraft.core.console import log
from visgraft.core.extras import require_extra
from visgraft.core.files import PathLike

_PREFIX = "events.out.tfevents."


def require_tensorboard() -> None:
    """Raise, with the install command, unless `TensorBoardLog` can work."""
    require_extra("tensorboard", "logging to TensorBoard", "tensorboard")


class TensorBoardLog:
    """Adds one event file to `folder`. Make it on rank 0 only.

    `first_step` is the first step that will be added: TensorBoard hides what earlier files hold from there on.
    Each step reaches the file at once, so a killed run leaves no gap before its checkpoint.
    """

    def __init__(self, folder: PathLike, first_step: int) -> None:
        require_tensorboard()
        self._folder = Path(folder)
        self._file: BinaryIO | None = None
        with self._giving_up_on_failure():
            self._folder.mkdir(parents=True, exist_ok=True)
            # Files are read in the order of their names. SummaryWriter names them by the clock, which on the machine
            # that resumes may be behind; a count is always right.
            taken = (path.name.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*"))
            number = max((int(name) for name in taken if name.isdecimal()), default=0) + 1
            self._file = (self._folder / f"{_PREFIX}{number:010d}").open("xb")
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """Log the numbers among `values`."""
        numbers = [{"tag": name, "simple_value": value} for name, value in values.items() if isinstance(value, Real)]
        self._write(step=step, summary={"value": numbers})

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if self._file:
            with self._giving_up_on_failure():
                RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
                self._file.flush()

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("cannot write to %s: %s. Training goes on without TensorBoard.", self._folder, error.strerror)
            self.close()
