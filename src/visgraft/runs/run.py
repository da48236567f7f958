"""A run folder for a training loop: save, resume and log."""

import math
import time
from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

from visgraft.core.checks import whole_number
from visgraft.core.console import log
from visgraft.core.errors import ConfigError, RunError, WriteError, first_few, suggest
from visgraft.core.files import PathLike, expanded
from visgraft.core.random_state import capture_random_state, restore_random_state, seed_generators
from visgraft.core.rng import derive_seed
from visgraft.core.world import World, current_world
from visgraft.runs.checkpoint import DamagedCheckpointError, read_checkpoint
from visgraft.runs.lock import FolderLock
from visgraft.runs.metrics import MetricsLog, encode_line
from visgraft.runs.stateful import check_stateful, restore_states, take_state
from visgraft.runs.store import CheckpointStore, Whole

_RANDOM = ".random"  # The dot keeps it apart from the user's keywords.
_DEFAULT_SECONDS = 60.0
_DEFAULT_SHARE_OF_TIME = 0.01


class Run:
    """Checkpoints and metrics in `folder`, which is made and locked.

    Every rank makes a `Run` and calls its methods alike; only rank 0 touches the disk.

    Args:
        keep: How many checkpoints to keep. Falling back from a damaged one takes at least 2.
        every_seconds: `due` is true once this long has passed since the last save.
        every_steps: `due` is true at multiples of this. With neither, it is true each minute, or more seldom
            if saving would take over 1% of the time.
        world: By default, that of the last `visgraft.setup`.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int = 3,
        every_seconds: float | None = None,
        every_steps: int | None = None,
        world: World | None = None,
    ) -> None:
        keep = whole_number("keep", keep, 1)
        if every_seconds is not None and not (isinstance(every_seconds, Real) and every_seconds >= 0):
            raise ConfigError(f"every_seconds must be a number, 0 or more, not {every_seconds!r}.")
        self.folder = expanded(folder).absolute()
        self._every_seconds = every_seconds
        self._every_steps = None if every_steps is None else whole_number("every_steps", every_steps, 1)
        self._world = world or current_world()
        self._lock: FolderLock | None = None
        self._is_closed = self._is_entered = False
        self._last_step, self._last_time, self._save_seconds = 0, time.monotonic(), 0.0
        try:
            saved_seed = self._world.on_main(lambda: self._open(keep))
        except BaseException:
            if self._lock:
                self._lock.close()
            raise
        self._lost_seed = saved_seed is not None and not self._world._continue_seed(saved_seed)

    def __enter__(self) -> Self:
        if self._lock:
            self._lock.is_exclusive = self._is_entered = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Unlock the folder. Ending the process does that too."""
        lock, self._lock, self._is_closed = self._lock, None, True
        if lock:
            try:
                self._metrics.flush()
            except WriteError as error:
                log.warning("%s Its last lines are lost.", error)
            finally:
                lock.is_exclusive &= not self._is_entered
                lock.close()

    def due(self, step: int) -> bool:
        """Whether it is time to save. Every rank gets the same answer."""
        if step == self._last_step:
            return False
        if self._every_steps is not None and step % self._every_steps == 0:
            return True
        seconds = self._every_seconds
        if seconds is None:
            seconds = (
                math.inf if self._every_steps else max(_DEFAULT_SECONDS, self._save_seconds / _DEFAULT_SHARE_OF_TIME)
            )
        if seconds == math.inf:
            return False
        return self._world.any(self._world.is_main and time.monotonic() - self._last_time >= seconds)

    def save(self, step: int, **stateful: Any) -> bool:
        """Save the objects, and every rank's random state, as they are after `step` steps.

        Each is an object with `state_dict` and `load_state_dict`, a dict, a random generator, or None (left out).
        If the disk is full it warns and returns False: the earlier checkpoints are whole, and training can go on.
        """
        self._check_open()
        step, stateful = whole_number("step", step, 0), check_stateful(stateful)
        started = time.monotonic()
        random_states = self._world.gather(capture_random_state())
        is_saved = self._world.on_main(lambda: self._write(step, stateful, random_states))
        self._last_step, self._last_time = step, time.monotonic()
        self._save_seconds = self._last_time - started
        return is_saved

    def resume(self, **stateful: Any) -> int:
        """Restore the objects in place from the newest whole checkpoint, and return its step: 0 if there is none.

        The random state and `metrics.jsonl` go back to that step too, so call it last before the loop.
        """
        self._check_open()
        stateful = check_stateful(stateful)
        found = self._world.on_main(lambda: self._read(list(stateful)))
        if found is None:
            return 0
        whole, states = found
        step = whole.facts["step"]
        restore_states(stateful, states, whole.path)
        self._world.on_main(lambda: self._wind_back(whole))
        if self._lost_seed:
            log.warning(
                "the program used world.seed before it opened %s, whose seed is %d, so it may not continue exactly. "
                "Make the Run right after setup(), or give setup() a seed.",
                self.folder,
                whole.facts["seed"],
            )
        if self._world.rank < len(states[_RANDOM]):
            restore_random_state(states[_RANDOM][self._world.rank])
        else:
            seed_generators(derive_seed(whole.facts["seed"], step, f"rank {self._world.rank}"))
        self._last_step, self._last_time = step, time.monotonic()
        return step

    def peek(self, name: str) -> Any:
        """The state saved as `name` in the checkpoint that `resume` would use, or None. It changes nothing.

        It is for what decides how the other objects are built, such as which layers were frozen.
        """
        self._check_open()

        def read() -> Any:
            whole = self._store.newest_whole()
            return None if whole is None else _states(whole, [name]).get(name)

        return self._world.on_main(read)

    def log(self, step: int, **values: Any) -> None:
        """Add a line of rank 0's values to `metrics.jsonl`. Several lines may share a step."""
        self._check_open()
        if self._world.is_main:
            step = whole_number("step", step, 0)
            self._metrics.append(step, encode_line(step, values))

    def _check_open(self) -> None:
        if self._is_closed:
            raise RunError(f"the run in {self.folder} is closed. Make a new Run to go on.")

    def _open(self, keep: int) -> int | None:
        """Returns the seed of the run to continue, if `setup` drew this process's own."""
        self._lock = FolderLock.acquire(self.folder)
        self._store = CheckpointStore(self.folder, keep)
        self._store.remove_drafts()
        self._metrics = MetricsLog(self.folder / "metrics.jsonl")
        whole = self._store.newest_whole() if self._world._seed_is_drawn else None
        return None if whole is None else whole.facts["seed"]

    def _write(self, step: int, stateful: Mapping[str, Any], random_states: list[dict[str, Any]]) -> bool:
        states = {name: take_state(value) for name, value in stateful.items()} | {_RANDOM: random_states}
        try:
            self._store.write(step, states, {"seed": self._world._seed, "metrics_bytes": self._metrics.mark(step)})
        except WriteError as error:
            log.warning("step %d was not saved: %s Training goes on; earlier checkpoints are whole.", step, error)
            return False
        return True

    def _read(self, names: list[str]) -> tuple[Whole, dict[str, Any]] | None:
        whole = self._store.choose()
        if whole is None:
            self._store.continue_from(-1)
            self._metrics.start_over()
            return None
        states = _states(whole, [*names, _RANDOM])
        saved = [name for name in states if not name.startswith(".")]
        for name in names:
            if name not in saved:
                raise RunError(
                    f"{whole.path} holds {first_few(saved, 10) or 'no objects'}, but no {name}.{suggest(name, saved)} "
                    "Nothing was changed. Give resume() the same names as save()."
                )
        if unused := [name for name in saved if name not in names]:
            log.warning("%s also holds %s, which resume() was not given.", whole.path, first_few(unused, 10))
        return whole, states

    def _wind_back(self, whole: Whole) -> None:
        self._store.continue_from(whole.facts["step"])
        self._metrics.wind_back(whole.facts["step"], whole.facts["metrics_bytes"])


def _states(whole: Whole, names: list[str]) -> dict[str, Any]:
    try:
        return read_checkpoint(whole.path, names)
    except DamagedCheckpointError as error:
        raise RunError(f"{whole.path} has the right checksum, but {error}. Delete it to use the one before.") from error
