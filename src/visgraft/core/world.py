"""The processes of one job: each one's rank and device, their shared seed, and the ways in which they agree."""

import atexit
import logging
import os
import secrets
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from numbers import Integral
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from visgraft.core.console import log
from visgraft.core.devices import AUTOCAST_TYPES, pick_device, pick_precision
from visgraft.core.errors import ConfigError, RunError, VisgraftError
from visgraft.core.machine import refuse_unjoined_tasks
from visgraft.core.random_state import seed_generators

Value = TypeVar("Value")

# Ranks may wait long for rank 0's own work. A process that dies closes its sockets, which ends the wait at once.
_PATIENCE = timedelta(hours=3)


class _Process:
    """What outlives one call of `setup`."""

    world: "World | None" = None
    started_group = has_failed = False
    control_groups: tuple[Any, Any] = (None, None)  # The default group, and the control group made for it.
    level_before_quiet: int | None = None


class World:
    """This process's place in the job. `setup` makes it.

    Every rank must call `barrier`, `sum`, `any`, `gather` and `on_main` in the same order.

    Attributes:
        rank: From 0 to `size` - 1.
        size: The number of processes in the job.
        local_size: The number of them on this machine.
        device: This process's device.
        precision: "fp32", "bf16" or "fp16".
    """

    def __init__(self, device: torch.device, precision: str = "fp32", seed: int = 0) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if _has_group() else (0, 1)
        self.local_size = min(self.size, int(os.environ.get("LOCAL_WORLD_SIZE") or self.size))
        self.device = device
        self.precision = precision
        self._seed = seed
        self._seed_is_drawn = self._seed_was_read = False
        # Only `_Process` keeps the group alive, so that leaving it ends its threads whatever worlds are left.
        self._control = weakref.ref(_control_group()) if self.size > 1 else None

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device={self.device}, seed={self._seed}, {self.precision})"

    @property
    def seed(self) -> int:
        """The same on every rank. If `setup` drew it, opening a `Run` that has checkpoints brings back that run's."""
        self._seed_was_read = True
        return self._seed

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the one that writes and prints."""
        return self.rank == 0

    def autocast(self) -> AbstractContextManager[Any]:
        """A context for the forward pass and the loss. With fp16, also use a `torch.amp.GradScaler`."""
        dtype = AUTOCAST_TYPES[self.precision]
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self.any(False)

    def any(self, flag: object) -> bool:
        """Whether `flag` is true on at least one rank. It does not wait for the GPU."""
        return bool(self.sum(torch.tensor(int(bool(flag)), device="cpu")) if self.size > 1 else flag)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, as a new tensor on the same device, without gradient."""
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            with self._talking() as control:
                dist.all_reduce(total, group=control if total.is_cpu else None)
        return total

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, in rank order, on every rank. Move tensors in it to the CPU first."""
        values = [value] * self.size
        if self.size > 1:
            with self._talking() as control:
                dist.all_gather_object(values, value, group=control)
        return values

    def on_main(self, function: Callable[[], Value]) -> Value:
        """Run `function` on rank 0 only. Every rank gets its result, or every rank raises."""
        if self.size == 1:
            return function()
        if not self.is_main:
            result, failure = self._from_main(None)
            if failure is not None:
                raise failure
            return result
        try:
            result = function()
        except Exception as error:
            is_ours = isinstance(error, VisgraftError)
            self._from_main((None, error if is_ours else RunError(f"rank 0 failed with {error!r}.")))
            raise
        self._from_main((result, None))
        return result

    def close(self) -> None:
        """Leave the process group, if `setup` started it. This also happens when the program ends without an error."""
        self._control = None
        _leave()

    def _continue_seed(self, seed: int) -> bool:
        """Trade a drawn seed for that of the run being continued. False if the program has used the drawn one."""
        if not self._seed_is_drawn or seed == self._seed:
            return True
        self._seed = seed
        seed_generators(seed)
        return not self._seed_was_read

    def _from_main(self, value: Any) -> Any:
        box = [value]
        with self._talking() as control:
            dist.broadcast_object_list(box, src=0, group=control)
        return box[0]

    @contextmanager
    def _talking(self) -> Iterator[Any]:
        if (control := self._control and self._control()) is None or not _has_group():
            raise RunError("this world is closed. Call visgraft.setup() again.")
        try:
            yield control
        except RuntimeError as error:
            _Process.has_failed = True
            raise RunError(
                f"rank {self.rank} lost touch with the other processes. Look for the first error in their output. "
                f"({str(error).splitlines()[0]})"
            ) from error


def setup(seed: int | None = None, device: str | torch.device = "auto", precision: str = "auto") -> World:
    """Choose the device, join the other processes under torchrun, and seed Python, NumPy and torch.

    Every rank gets the same seed, so models start equal; rank 0 draws one if none is given. Ranks other than 0 log
    only errors. A process group that the program started itself is used as it is. Calling it again is fine.
    """
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= seed < 2**63):
        raise ConfigError(f"the seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
    chosen = pick_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    precision = pick_precision(precision, chosen)
    _join(chosen)
    world = World(chosen, precision)
    proposal = secrets.randbits(31) if seed is None else int(seed)
    world._seed, world._seed_is_drawn = world.on_main(lambda: (proposal, seed is None))
    seed_generators(world._seed)
    if not world.is_main and _Process.level_before_quiet is None:
        _Process.level_before_quiet = log.level
        log.setLevel(logging.ERROR)
    _Process.world, _Process.has_failed = world, False
    return world


def current_world() -> World:
    """The world of the last `setup`; without one, a world that describes this process and changes nothing in it."""
    size = dist.get_world_size() if _has_group() else 1
    if _Process.world is not None and _Process.world.size == size:
        return _Process.world
    return World(torch.device("cpu"), seed=torch.initial_seed())


@contextmanager
def noting_failure() -> Iterator[None]:
    """Around work that all ranks share. After an error, even one that is caught, this rank will not wait at exit."""
    try:
        yield
    except BaseException:
        _Process.has_failed = True
        raise


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _join(device: torch.device) -> None:
    if not _has_group():
        refuse_unjoined_tasks()
    if _has_group() or int(os.environ.get("WORLD_SIZE") or 1) == 1:
        return
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise RunError(
            f"WORLD_SIZE is set but {', '.join(missing)} is not. Start the job with torchrun, or unset WORLD_SIZE."
        )
    if device.type == "mps":
        raise ConfigError("the device mps cannot be shared among processes. Use one process, or the device cpu.")
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    except RuntimeError as error:
        raise _cannot_join(error) from error
    _Process.started_group = True


def _control_group() -> Any:
    """A gloo group for flags and small objects, apart from the gradients, so that they never stall a GPU."""
    if _Process.control_groups[0] is not dist.group.WORLD:
        try:
            with noting_failure():
                _Process.control_groups = (dist.group.WORLD, dist.new_group(backend="gloo", timeout=_PATIENCE))
        except RuntimeError as error:
            raise _cannot_join(error) from error
    return _Process.control_groups[1]


def _cannot_join(error: RuntimeError) -> RunError:
    master = os.environ.get("MASTER_ADDR")
    place = f" at {master}:{os.environ.get('MASTER_PORT')}" if master else ""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    # Gloo listens at whatever the host's name resolves to, which is often the loopback address.
    fix = (
        "Set GLOO_SOCKET_IFNAME on each machine to the network interface that reaches the others, such as eth0."
        if "gloo" in str(error).lower() or _has_group()
        else "Check that every process has started, and can reach that address and port."
    )
    return RunError(f"cannot join the other processes{place}: {line}. {fix}")


@atexit.register
def _leave() -> None:
    # Ending a group waits for the others, who may be waiting for this rank. If it just exits, their wait ends too.
    has_failed = _Process.has_failed or sys.exception() is not None or hasattr(sys, "last_value")
    if _Process.started_group and _has_group() and not has_failed:
        dist.destroy_process_group()
        # A gloo thread that frees its last message while Python is ending aborts the process. This joins them first.
        _Process.control_groups = (None, None)
    if _Process.level_before_quiet is not None:
        log.setLevel(_Process.level_before_quiet)
    _Process.started_group &= _has_group()
    _Process.world = _Process.level_before_quiet = None
