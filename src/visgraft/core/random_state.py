"""The global generators of Python, NumPy and torch, which dropout and other people's code draw from."""

import random
from typing import Any

import numpy as np
import torch

__all__ = ["capture_random_state", "restore_random_state", "seed_generators"]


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
