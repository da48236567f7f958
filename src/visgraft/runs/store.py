"""The checkpoints of one run: which to continue from, and which to keep."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visgraft.core.console import log
from visgraft.core.errors import RunError, WriteError, first_few
from visgraft.core.files import PARTIAL_SUFFIX, write_text
from visgraft.runs.checkpoint import DamagedCheckpointError, read_facts, verify_checkpoint, write_checkpoint

_NAME = re.compile(r"step-([0-9]+)\.safetensors")
# The fact that marks a finished run's checkpoint, which holds its results and nothing to train on with.
FINAL = "is_final"


@dataclass(frozen=True)
class Whole:
    """A checkpoint that passed its check."""

    path: Path
    facts: Mapping[str, int]


class CheckpointStore:
    """The folder `checkpoints` of a run. Only the holder of the run's lock may change it."""

    def __init__(self, run_folder: Path, keep: int = 1) -> None:
        self.folder = run_folder / "checkpoints"
        self._keep = keep
        # Only there to notice that the newest checkpoint was deleted.
        self._note = run_folder / ".newest-checkpoint"
        self._verdicts: dict[tuple[Path, int, int, int], Whole | str] = {}

    def remove_drafts(self) -> None:
        """A kill during a write leaves these behind. The .tmp files are safetensors' own."""
        for leftover in [*self.folder.glob(f".*{PARTIAL_SUFFIX}"), *self.folder.glob(".tmp??????")]:
            with suppress(OSError):
                leftover.unlink()

    def newest_step(self) -> int | None:
        """By the files' names, whole or not."""
        return max(self._paths(), default=None)

    def looks_final(self) -> bool:
        """Whether the newest checkpoint's header says so. Nothing is verified, so it is quick."""
        step = self.newest_step()
        with suppress(DamagedCheckpointError):
            return step is not None and FINAL in read_facts(self._path(step))
        return False

    def newest_whole(self) -> Whole | None:
        """The checkpoint to continue from. It changes nothing and says nothing."""
        verdicts = (self._verdict(path) for path in reversed(self._paths().values()))
        return next((verdict for verdict in verdicts if isinstance(verdict, Whole)), None)

    def choose(self) -> Whole | None:
        """The checkpoint to continue from, with a warning for each that is passed over. None for a fresh run."""
        paths, whole = self._paths(), self.newest_whole()
        damaged = {path: self._verdict(path) for path in self._paths_after(whole.facts["step"] if whole else -1)}
        if damaged and whole is None:
            reasons = first_few(f"{path.name} ({reason})" for path, reason in damaged.items())
            raise RunError(
                f"every checkpoint in {self.folder} is damaged: {reasons}. Nothing was changed. "
                "Put back a good copy, or delete that folder to start again from step 0."
            )
        instead = f"Using {whole.path.name}" if whole else "Starting from step 0"
        for path, reason in damaged.items():
            log.warning("the checkpoint %s is damaged: %s. %s instead.", path, reason, instead)
        with suppress(OSError, ValueError):
            noted = int(self._note.read_text(encoding="ascii"))
            if noted > max(paths, default=-1):
                log.warning("the checkpoint %s is missing. %s instead.", self._path(noted), instead)
        return whole

    def continue_from(self, step: int) -> None:
        """Set the damaged checkpoints after `step` aside, so that they do not count among those kept."""
        for path in self._paths_after(step):
            try:
                path.replace(path.with_name(f"{path.name}.damaged"))
            except OSError as error:
                raise WriteError(f"cannot rename the damaged {path}: {error.strerror}. Delete it.") from error
        with suppress(OSError, ValueError):
            if int(self._note.read_text(encoding="ascii")) > step:
                self._note.unlink()

    def write(self, step: int, state: Mapping[str, Any], facts: Mapping[str, int]) -> None:
        """Add a checkpoint, and only then delete the oldest."""
        if later := self._paths_after(step):
            raise RunError(
                f"cannot save step {step}: {later[0]} is from a later step. "
                "Call resume() first to continue that run, or use another folder."
            )
        write_checkpoint(self._path(step), state, {"step": step, **facts})
        self._verdicts.clear()
        with suppress(WriteError):
            write_text(self._note, f"{step}\n")
        self.prune()

    def prune(self) -> None:
        for path in list(self._paths().values())[: -self._keep]:
            with suppress(OSError):
                path.unlink()

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.safetensors"

    def _paths(self) -> dict[int, Path]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def _paths_after(self, step: int) -> list[Path]:
        return [path for number, path in reversed(self._paths().items()) if number > step]

    def _verdict(self, path: Path) -> Whole | str:
        """A file is read once, however often it is asked about, unless it changes."""
        try:
            status = path.stat()
        except OSError as error:
            return str(error.strerror)
        identity = (path, status.st_ino, status.st_size, status.st_ctime_ns)
        if identity not in self._verdicts:
            try:
                facts = verify_checkpoint(path)
                is_renamed = path.name != self._path(facts["step"]).name
                self._verdicts[identity] = f"it holds step {facts['step']}" if is_renamed else Whole(path, facts)
            except DamagedCheckpointError as error:
                self._verdicts[identity] = str(error)
        return self._verdicts[identity]
