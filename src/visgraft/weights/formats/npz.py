"""NumPy's archives of named arrays."""

import numpy as np

from visgraft.weights.formats.stored import Probe, Stored, Unreadable, WeightFormat


def _claims(probe: Probe) -> bool:
    return bool(probe.members) and all(name.endswith(".npy") for name in probe.members)


def _read(probe: Probe) -> Stored:
    try:
        with np.load(probe.path, allow_pickle=False) as arrays:
            return Stored(dict(arrays))
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise Unreadable("it holds pickled objects, which could run code. Use numpy.savez(path, **arrays).") from error


FORMAT = WeightFormat("npz", ".npz", _claims, _read)
