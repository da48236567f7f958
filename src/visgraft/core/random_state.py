"""The global generators of Python, NumPy and torch, which dropout and other people's code draw from."""

import random
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

Item = TypeVar("Item")


def seed_generators(seed: int) -> None:
    """Seed Python, NumPy, and torch on every device."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def capture_random_state() -> dict[str, Any]:
    """The state of this process's generators. Capturing draws nothing."""
    version, words, spare_gaussian = random.getstate()
    state = {
        "python": (version, np.array(words, dtype=np.int64), spare_gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if torch.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def restore_random_state(state: dict[str, Any]) -> None:
    """Undo every draw since `state` was captured. The state of a device that is not here is passed over."""
    version, words, spare_gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), spare_gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for kind in ("cuda", "mps"):
        if kind in state and getattr(torch, kind).is_available():
            getattr(torch, kind).set_rng_state(state[kind])


class DataLoaderDraw:
    """Keeps a `DataLoader` from shifting dropout on resume. A sampler holds one, and iterates through `steadied`.

    `iter(loader)` draws its workers' seed from torch's global generator, just after it calls `iter(sampler)`. A run
    resumed within an epoch would draw once more than an unbroken one, and with persistent workers so would one
    resumed between epochs. So that draw is taken back, and one is made at each true start of an epoch instead,
    which keeps the workers' seeds different from epoch to epoch.
    """

    def __init__(self) -> None:
        self._states: list[torch.Tensor] = []
        self._serves_loader = False

    def steadied(self, items: Iterable[Item], *, starts_epoch: bool) -> Iterator[Item]:
        """Return this from the sampler's `__iter__`, which must not itself be a generator."""
        # A loader with workers calls `iter` twice, before and after its draw.
        self._states = [*self._states[-1:], torch.get_rng_state()]
        return self._iterate(items, starts_epoch)

    def _iterate(self, items: Iterable[Item], starts_epoch: bool) -> Iterator[Item]:
        states, self._states = self._states, []
        for state in states:
            replay = torch.Generator().set_state(state)
            _draw_seed(replay)
            if torch.equal(replay.get_state(), torch.get_rng_state()):
                torch.set_rng_state(state)
                self._serves_loader = True
        if starts_epoch and self._serves_loader:
            _draw_seed(None)
        yield from items


def _draw_seed(generator: torch.Generator | None) -> None:
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
