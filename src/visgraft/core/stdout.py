"""Standard output, which carries results."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO, cast

from visgraft.core.errors import WriteError
from visgraft.core.files import ODD_NAMES

# What a shell reports for `cat` when its reader has gone.
_PIPE_CLOSED = 141


class _Results:
    """On a terminal it spells out control characters, so that a name cannot drive it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if self._is_terminal:
            from visgraft.core.console import printable  # rich is slow to import.

            text = printable(text)
        with self._errors():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._errors():
            self._stream.flush()

    @staticmethod
    @contextmanager
    def _errors() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WriteError(
                f"cannot write to standard output: {error.strerror or error}. Check where it leads, and its free space."
            ) from error


def results_stream() -> TextIO:
    """Standard output, safe for a terminal, and raising `WriteError`."""
    return cast(TextIO, _Results(sys.stdout or io.StringIO()))


@contextmanager
def printing_results() -> Iterator[None]:
    """For a whole command. Files and pipes get UTF-8, and a reader that leaves, as `head` does, ends it quietly."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        is_terminal = sys.stdout.isatty()
        sys.stdout.reconfigure(encoding=None if is_terminal else "utf-8", errors=ODD_NAMES)
    results = results_stream()
    try:
        with redirect_stdout(results):
            try:
                yield
            except SystemExit:  # As every command ends.
                results.flush()
                raise
    except WriteError as error:
        if isinstance(error.__cause__, BrokenPipeError):
            sys.exit(_PIPE_CLOSED)
        raise
    finally:
        try:
            results.flush()
        except WriteError:  # Python would try once more as it ends, complain, and exit with 120.
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())
