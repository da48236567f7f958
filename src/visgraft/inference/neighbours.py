"""The training images of a run, found again for an explanation."""

from pathlib import Path

import numpy as np
from torch import Tensor

from visgraft.core.console import log
from visgraft.core.errors import DataError
from visgraft.data.leaks.known import KnownImages
from visgraft.data.screening import examine
from visgraft.data.views import Subset
from visgraft.inference.held_out import training_data
from visgraft.models.spec import ModelSpec
from visgraft.runs.record import read_record
from visgraft.runs.training_features import read_training_features
from visgraft.tasks.explaining import Neighbours
from visgraft.tasks.review import distances_from


def training_neighbours(spec: ModelSpec, folder: Path | None) -> Neighbours | None:
    """Says why, if there are none."""
    try:
        return _found(spec, folder)
    except DataError as error:
        log.info("The nearest training images are not shown: %s", error)
        return None


def _found(spec: ModelSpec, folder: Path | None) -> Neighbours:
    record, stored = (read_record(folder), read_training_features(folder)) if folder else (None, None)
    if not (record and stored and _are_its_own(spec, stored[1])):
        raise DataError("only the folder of a finished run knows them.")
    if (images := training_data(spec, record)) is None:
        raise DataError("the run's data was given in Python, or is no longer in its place.")
    places = {key: index for index, key in enumerate(images.key_list())}
    rows = np.array([row for row, key in enumerate(stored[0]) if key in places], np.intp)
    named = Subset(images, [places[stored[0][row]] for row in rows])
    # A name may have passed to another photo since.
    is_same = KnownImages.from_text(spec.trained_on, folder).has(examine(named).digests)
    if not is_same.any():
        raise DataError(f"they are no longer in {images.source}.")
    return Neighbours(Subset(named, is_same), stored[1][rows[is_same]])


def _are_its_own(spec: ModelSpec, features: Tensor) -> bool:
    """A run's folder may hold other model files."""
    if (familiar := spec.familiar) is None or familiar.width != features.shape[1]:
        return False
    return float(distances_from(familiar.directions(), features).median()) <= familiar.limit
