"""The features of a run's training images, by which an explanation finds the nearest ones."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from visgraft.core.files import atomic_path
from visgraft.core.npz import DAMAGE, json_array, open_npz

FILE_NAME = "features.npz"
_VERSION = 1


def write_training_features(folder: Path, keys: Sequence[str], features: Tensor) -> None:
    about = json_array({"version": _VERSION, "keys": list(keys)})
    with atomic_path(folder / FILE_NAME) as partial, partial.open("wb") as file:
        np.savez(file, about=about, features=features.numpy())


def read_training_features(folder: Path) -> tuple[list[str], Tensor] | None:
    """None if the folder has none that this release can read."""
    with suppress(*DAMAGE), open_npz(folder / FILE_NAME) as arrays:
        about, features = json.loads(arrays["about"].tobytes()), arrays["features"]
        if about["version"] == _VERSION and features.ndim == 2 and len(features) == len(about["keys"]):
            return about["keys"], torch.from_numpy(features)
    return None
