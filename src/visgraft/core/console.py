"""Notes and progress bars. Both go to standard error, which leaves standard output for results."""

import atexit
import io
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from visgraft.core.urls import hide_secrets

_SECONDS_BETWEEN_LINES = 15.0

log = logging.getLogger("visgraft")


class _Stderr:
    """Standard error as it is at the moment. What it cannot take, when it is full or closed, is dropped."""

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream(), name)

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self._stream().write(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream().flush()

    @staticmethod
    def _stream() -> TextIO:
        # Under a live bar, `sys.stderr` leads back to the console.
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr) or io.StringIO()


console = Console(file=cast(TextIO, _Stderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)


@atexit.register
def _drop_unwritten_notes() -> None:
    """Python would try them once more, and then exit with 120."""
    try:
        if sys.stderr and not sys.stderr.closed:
            sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


class _ConsoleHandler(logging.Handler):
    """Prints through the shared console, so that a note appears above a live bar and not through it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # A program that has set up logging gets the record through its own handlers.
        if not logging.getLogger().handlers:
            console.print(prefix + record.getMessage())


def _make_safe(record: logging.LogRecord) -> bool:
    """For every handler, a program's own too."""
    if (hidden := printable(hide_secrets(record.getMessage()))) != record.getMessage():
        record.msg, record.args = hidden, ()
    return True


@contextmanager
def hiding_secrets_of(*libraries: str) -> Iterator[None]:
    """Hide the secrets of URLs in the logs of the imported modules whose names start so."""
    loggers = [logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith(libraries)]
    for logger in loggers:
        logger.addFilter(_make_safe)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(_make_safe)


@contextmanager
def muted() -> Iterator[None]:
    """For work whose notes have been shown before."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


log.addFilter(_make_safe)
log.addHandler(_ConsoleHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show a bar with the time left, and yield `advance(amount=1, note="")`.

    Without a terminal it logs a line every 15 seconds instead. It is silent when `log` is set above INFO.
    """
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not (console.is_terminal and log.isEnabledFor(logging.INFO)),
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    started = last_line = time.monotonic()
    gained = 0

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal gained, last_line
        gained += amount
        bar.update(task, advance=amount, note=note)
        now = time.monotonic()
        if bar.disable and gained and now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
            left = timedelta(seconds=round((now - started) / gained * max(total - done - gained, 0)))
            log.info("%s: %d/%d, %s left  %s", title, done + gained, total, left, note)

    with bar:
        yield advance
