"""Files written by `torch.save`, read with torch's restricted unpickler."""

import argparse
import pathlib
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from visgraft.weights.formats.stored import Probe, Stored, Unreadable, WeightFormat, damaged

# The number that follows the pickle protocol's mark in files from before torch 1.6.
_UNZIPPED_MAGIC = b"\x8a\x0a" + torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")

RESAVE_ADVICE = "If you trust it, load it yourself and save the model's state_dict()."


def _claims(probe: Probe) -> bool:
    is_unzipped = probe.start.startswith(b"\x80") and _UNZIPPED_MAGIC in probe.start[:32]
    return is_unzipped or not probe.members.keys().isdisjoint(["data.pkl", "constants.pkl"])


def _read(probe: Probe) -> Stored:
    if "constants.pkl" in probe.members:
        raise Unreadable(f"it is a TorchScript program, and loading it would run code. {RESAVE_ADVICE}")
    if probe.members:
        with zipfile.ZipFile(probe.path) as archive:
            _check_crcs(archive)
    return _unpickle(probe.path, zipped=bool(probe.members))


def _unpickle(path: pathlib.Path, *, zipped: bool) -> Stored:
    """Tensors come to the CPU, whichever device they were saved from."""
    # Leaving the context forgets its types, so those that the program allowed for itself stay out of it.
    allowed = torch.serialization.get_safe_globals()
    extra = [item for item in _plain_data_types() if item not in allowed]
    # torch sends a path that ends in .safetensors to another reader, whatever the file holds.
    mapped = zipped and path.suffix != ".safetensors"
    try:
        with torch.serialization.safe_globals(extra), warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", message="Detected pickle protocol")
            content = torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
        what = f"would run code ({needed[1]})" if needed else "needs more than torch's safe reader allows"
        raise Unreadable(f"unpickling it {what}. {RESAVE_ADVICE}") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise damaged(str(error).partition("\n")[0] or type(error).__name__) from error
    if not isinstance(content, Mapping):
        raise Unreadable(f"it holds a {type(content).__name__}, not named tensors. Save the model's state_dict().")
    return Stored(content)


def _check_crcs(archive: zipfile.ZipFile) -> None:
    """torch does not check its archive's CRCs, so a flipped bit would become a wrong weight."""
    for member in archive.infolist():
        # torch can be told to leave the CRCs out, and then writes zeros.
        if member.CRC:
            with archive.open(member) as file:
                while file.read(2**20):
                    pass


def _plain_data_types() -> list[Any]:
    """What training scripts save beside their weights: arguments, paths, and NumPy's scores and random state."""
    make_scalar, make_array = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    return [
        argparse.Namespace,
        types.SimpleNamespace,
        *(
            (pure, f"{module}.{name}")
            for module in ("pathlib", "pathlib._local")
            for pure, name in ((pathlib.PurePosixPath, "PosixPath"), (pathlib.PureWindowsPath, "WindowsPath"))
        ),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
        *(
            (function, f"numpy.{core}.multiarray.{name}")
            for core in ("core", "_core")
            for function, name in ((make_scalar, "scalar"), (make_array, "_reconstruct"))
        ),
    ]


FORMAT = WeightFormat("torch", "PyTorch", _claims, _read)
