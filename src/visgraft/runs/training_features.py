"""The features of a run's training images, by which an explanation finds the nearest ones."""

import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from torch import Tensor

from visgraft.core.files import atomic_path

FILE_NAME = "features.npz"
_VERSION = 1
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


def write_training_features(folder: Path, keys: Sequence[str], features: Tensor) -> None:
    about = np.frombuffer(json.dumps({"version": _VERSION, "keys": list(keys)}).encode(), np.uint8)
    with atomic_path(folder / FILE_NAME) as partial, partial.open("wb") as file:
        np.savez(file, about=about, features=features.numpy())


def read_training_features(folder: Path) -> tuple[list[str], Tensor] | None:
    """None if the folder has none that this release can read."""
    with suppress(*_DAMAGE), (folder / FILE_NAME).open("rb") as file, NpzFile(file) as arrays:
        about, features = json.loads(arrays["about"].tobytes()), arrays["features"]
        if about["version"] == _VERSION and features.ndim == 2 and len(features) == len(about["keys"]):
            return about["keys"], torch.from_numpy(features)
    return None
