"""Seeds the random transforms inside a user's own dataset, which draw from the global generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from visgraft.core.rng import derive_seed

_KEY: ContextVar[tuple[int, int] | None] = ContextVar("visgraft item draws", default=None)


@contextmanager
def drawing(seed: int = 0, epoch: int = 0) -> Iterator[None]:
    """Items that this thread reads in the block are functions of (seed, epoch, index). No other thread may draw.

    Opening, checking and scoring all take the defaults, so the boxes that are scored against are those of the pixels.
    """
    token = _KEY.set((seed, epoch))
    try:
        yield
    finally:
        _KEY.reset(token)


@contextmanager
def seeded_item(index: int) -> Iterator[None]:
    """Within `drawing`, seed Python, NumPy and torch for one item, and then give them their states back."""
    if (key := _KEY.get()) is None:
        yield
        return
    # Each gets a seed of its own, since all three are one algorithm and would else draw the same numbers.
    seeds = [derive_seed(*key, f"item {index} {name}") for name in ("python", "numpy", "torch")]
    # Opening data imports no torch, and a dataset that draws from it has.
    generator = sys.modules["torch"].default_generator if "torch" in sys.modules else None
    states = random.getstate(), np.random.get_state(legacy=False), generator and generator.get_state()
    try:
        random.seed(seeds[0])
        np.random.seed(seeds[1] % 2**32)
        if generator:
            generator.manual_seed(seeds[2])
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if generator:
            generator.set_state(states[2])
