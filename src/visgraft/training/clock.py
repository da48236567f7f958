"""The time limit of a run. Without one, nothing here reads the clock, so no result depends on it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise

import torch

from visgraft.core.errors import ConfigError
from visgraft.core.world import World

# Machines slow down, so a plan leaves this much more than was measured.
MARGIN = 1.15
# Solving for heads, as a share of the time that their features took.
_SOLVING = 0.15
_STARTED: ContextVar[float] = ContextVar("started")


@dataclass
class Clock:
    """`started` is a reading of `time.monotonic`. All ranks go by rank 0's clock, and must ask it together."""

    limit: float | None
    started: float
    world: World

    def spent(self) -> float:
        return 0.0 if self.limit is None else self.world.on_main(lambda: time.monotonic() - self.started)

    def left(self) -> float:
        return math.inf if self.limit is None else self.limit - self.spent()

    def go_on_from(self, spent: float) -> None:
        """For a continued run: what was lost in the crash, and the new start, do not count."""
        self.started = time.monotonic() - spent

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that only a continued run has to do, so that it ends as an unbroken one would."""
        spent = self.spent()
        yield
        self.go_on_from(spent)

    def seconds_of(self, work: Callable[[], object]) -> float:
        before = self.spent()
        work()
        if self.world.device.type != "cpu":
            torch.zeros((), device=self.world.device).item()
        return self.spent() - before

    def require(self, seconds: float, least: str) -> None:
        """Raise unless that much time is left. `least` says what it is needed for."""
        if self.limit is not None and (needed := self.spent() + seconds) > self.limit:
            raise ConfigError(
                f"the time limit is {self.limit:g}s, but {least} needs about {duration(needed)} here. "
                f"Give --time-limit {duration(needed * MARGIN**2)} or more, or a smaller --image-size or model."
            )

    def watch_pass(self, batches: int, afterwards: float) -> Callable[[], None]:
        """To call after each batch of the head's features. It raises early if they and `afterwards` will not fit."""
        readings = [self.spent()]

        def after_batch() -> None:
            # The first batch also pays for warming up.
            if self.limit is not None and len(readings) <= min(batches, 3):
                readings.append(self.spent())
                if (done := len(readings) - 1) == min(batches, 3):
                    each = min(later - earlier for earlier, later in pairwise(readings))
                    self.require(each * (batches * (1 + _SOLVING) - done) + afterwards, "fitting the head alone")

        return after_batch


@contextmanager
def counting_from(started: float) -> Iterator[None]:
    """A run within the block counts its time from then, such as from before the imports of a command."""
    token = _STARTED.set(started)
    try:
        yield
    finally:
        _STARTED.reset(token)


def starting_time() -> float:
    return _STARTED.get(time.monotonic())


def duration(seconds: float) -> str:
    """As `--time-limit` takes it. It is rounded up."""
    return f"{math.ceil(seconds)}s" if seconds < 180 else f"{math.ceil(seconds / 60)}m"
