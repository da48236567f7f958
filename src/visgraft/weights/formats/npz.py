"""NumPy's archives of named arrays."""

import numpy as np
from numpy.typing import NDArray

from visgraft.weights.formats import flax
from visgraft.weights.formats.stored import Probe, Stored, Unreadable, WeightFormat, tensor_from_bytes


def _claims(probe: Probe) -> bool:
    return bool(probe.members) and all(name.endswith(".npy") for name in probe.members)


def _read(probe: Probe) -> Stored:
    try:
        with np.load(probe.path, allow_pickle=False) as arrays:
            content = {name: _tensor(array) for name, array in arrays.items()}
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise Unreadable("it holds pickled objects, which could run code. Use numpy.savez(path, **arrays).") from error
    is_flax = any(name.endswith("/kernel") for name in content)
    return Stored(content, flax.FORMAT.name if is_flax else "")


def _tensor(array: NDArray[np.generic]) -> object:
    """NumPy has no bfloat16, and saves JAX's as pairs of bytes."""
    return tensor_from_bytes(array.tobytes(), "bfloat16", array.shape) if array.dtype == np.dtype("V2") else array


FORMAT = WeightFormat("npz", ".npz", _claims, _read)
