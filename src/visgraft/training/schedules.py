"""The share of the peak learning rate at each step."""

import math
from collections.abc import Callable, Sequence

from visgraft.config.schema import OptimSettings
from visgraft.core.errors import ConfigError
from visgraft.core.plugins import function_named
from visgraft.core.registry import Registry

# From the step, counted from 0, and the number of steps. Both leave out the warm-up.
Schedule = Callable[[int, int], float]

SCHEDULES = Registry("schedule")
_TRIED_STEPS = 10


@SCHEDULES.register
def cosine() -> Schedule:
    return lambda step, steps: (1 + math.cos(math.pi * step / steps)) / 2


@SCHEDULES.register
def linear() -> Schedule:
    return lambda step, steps: 1 - step / steps


@SCHEDULES.register
def constant() -> Schedule:
    return lambda step, steps: 1.0


@SCHEDULES.register("step")
def stepwise(drops: Sequence[float] = (1 / 3, 2 / 3), factor: float = 0.1) -> Schedule:
    if not all(0 < share < 1 for share in drops):
        raise ValueError("drops are shares of the run, between 0 and 1")
    return lambda step, steps: factor ** sum(step >= round(share * steps) > 0 for share in drops)


@SCHEDULES.register("one-cycle")
@SCHEDULES.register
def one_cycle(rise: float = 0.3, start: float = 1 / 25, end: float = 1 / 250_000) -> Schedule:
    """The rates of torch's OneCycleLR. The momentum stays as it is."""

    def share(step: int, steps: int) -> float:
        peak = max(rise * steps - 1, 0)
        low, away = (start, 1 - step / peak) if step < peak else (end, (step - peak) / max(steps - 1 - peak, 1e-9))
        return low + (1 - low) * (1 + math.cos(math.pi * away)) / 2

    return share


def schedule_of(optim: OptimSettings) -> Schedule:
    """Its warm-up is linear."""
    name = optim.schedule or "cosine"
    shape = function_named(name, optim.schedule_options, SCHEDULES)

    def share(step: int, steps: int) -> float:
        rising = round(steps * optim.warmup)
        if step < rising:
            return (step + 1) / (rising + 1)
        value = shape(step - rising, steps - rising)
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise ConfigError(
                f"the schedule {name!r} gives {value!r}. It must give a share of the peak rate, from 0 up."
            )
        return value

    share(_TRIED_STEPS - 1, _TRIED_STEPS)
    return share
