"""The checkpoint folders of maskrcnn-benchmark and its descendants, where `last_checkpoint` names the newest."""

import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from visgraft.core.console import log
from visgraft.core.errors import RunError
from visgraft.core.files import PathLike, expanded

_POINTER = "last_checkpoint"
_MAX_POINTER_CHARACTERS = 4096
# In checkpoint-EPOCH-STEP, the step is the last number.
_NUMBERED = re.compile(r"model_(?:iter_)?([0-9]+)\.(?:pth|pt|bin)|checkpoint-(?:[0-9]+-)?([0-9]+)", re.IGNORECASE)
_FINAL = re.compile(r"model_final\.(?:pth|pt|bin)|checkpoint-final", re.IGNORECASE)


class LastCheckpoint(NamedTuple):
    """`path` is a file or a folder. `step` is None where the name does not tell it, as with `model_final.pth`."""

    path: Path
    step: int | None


def find_last_checkpoint(folder: PathLike) -> LastCheckpoint | None:
    """The checkpoint that `last_checkpoint` names, or else the newest by its name. None if there is none."""
    folder = expanded(folder)
    try:
        named = _read_pointer(folder / _POINTER)
        found = _follow(folder, named) if named else None
        newest = found or _newest_by_name(folder)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise RunError(f"cannot look for {_POINTER} in {folder}: {error}.") from error
    if named and not found:
        problem = f"{folder / _POINTER} names {named!r}, which is not there"
        if newest is None:
            raise RunError(f"{problem}, and the folder holds no other checkpoint. Put it back, or delete {_POINTER}.")
        log.warning("%s. Using %s instead.", problem, newest.path.name)
    return newest


def _read_pointer(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open(encoding="utf-8-sig") as file:
        return file.read(_MAX_POINTER_CHARACTERS).strip()


def _follow(folder: Path, named: str) -> LastCheckpoint | None:
    # The path is as the trainer saw it, often on another machine. So its longest tail that exists here wins.
    written = PureWindowsPath(named)
    parts = written.parts[1:] if written.anchor else written.parts
    # A file in a numbered folder must not be mistaken for its namesake outside it.
    shortest = 2 if len(parts) > 1 and _step(parts[-1]) is None and _step(parts[-2]) is not None else 1
    step = _step(parts[-shortest]) if parts else None
    tails = [folder.joinpath(*parts[-length:]) for length in range(len(parts), shortest - 1, -1)]
    elsewhere = [Path(named)] if Path(named).is_absolute() else []
    return next((LastCheckpoint(path, step) for path in [*tails, *elsewhere] if path.exists()), None)


def _newest_by_name(folder: Path) -> LastCheckpoint | None:
    paths = sorted(folder.iterdir())
    if final := next((path for path in paths if _FINAL.fullmatch(path.name)), None):
        return LastCheckpoint(final, None)
    numbered = [(step, path) for path in paths if (step := _step(path.name)) is not None]
    return LastCheckpoint(max(numbered)[1], max(numbered)[0]) if numbered else None


def _step(name: str) -> int | None:
    match = _NUMBERED.fullmatch(name)
    return int(match[1] or match[2]) if match else None
