"""How a command ends when its input or its machine is at fault: with one message and exit status 2."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

from visgraft.core.errors import VisgraftError
from visgraft.core.urls import hide_secrets


@contextmanager
def one_message() -> Iterator[None]:
    """Any other error is a fault in code, and keeps its traceback."""
    try:
        _require_working_folder()
        yield
    except (VisgraftError, OSError, MemoryError) as error:
        from visgraft.core.console import console, printable

        message = printable(f"error: {hide_secrets(_in_words(error))}")
        if _is_first_to_say(message):
            console.file.write(message + "\n")
            console.file.flush()
        sys.exit(2)


def _require_working_folder() -> None:
    """Without one, libraries fail on import, each in words of its own."""
    try:
        Path.cwd()
    except FileNotFoundError:
        raise VisgraftError("the working folder has been deleted. Change to another, or enter it again.") from None


def _in_words(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "the machine ran out of memory. Free some, or use fewer --workers, a smaller batch or smaller images."
    if isinstance(error, OSError) and error.strerror:
        place = f"cannot use {error.filename}" if error.filename else "the system refused"
        return f"{place}: {error.strerror}. Check the paths, their permissions, the free space and `ulimit -a`."
    return str(error)


def _is_first_to_say(message: str) -> bool:
    """Under torchrun most errors strike every rank. Leaving them to rank 0 would lose those that strike only one."""
    # torchrun gives each process the path ATTEMPT/LOCAL_RANK/error.json, in a folder that it made for this job.
    report = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if report.name == "error.json":
        with suppress(OSError):
            try:
                (report.parent.parent / f"said-{blake2b(message.encode(), digest_size=8).hexdigest()}").mkdir()
            except FileExistsError:
                return False
    return True
