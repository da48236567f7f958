"""The shapes of a dataset's images, by which a sampler groups them."""

import numpy as np
from numpy.typing import NDArray

from visgraft.data.dataset import Dataset
from visgraft.data.passed import Passed, states_of
from visgraft.data.threads import map_samples

# Fewer headers are read in a moment, and are not worth a file in the cache.
_REMEMBERED_FROM = 1000


def aspect_ratios(dataset: Dataset) -> NDArray[np.float64]:
    """Width over height of each upright image, for `Sampler(aspects=...)`. It reads headers, not pixels."""
    if len(dataset) < _REMEMBERED_FROM:
        return _read(dataset, np.arange(len(dataset)))
    record = Passed(dataset.source, dataset.survey.revision, "shapes")
    ratios = record.look_up(states := states_of(dataset, dataset.key_list())[1])
    unknown = np.flatnonzero(ratios[:, 0] == 0)
    ratios[unknown, 0] = _read(dataset, unknown).view(np.uint64)
    record.add(states[unknown], ratios[unknown], len(dataset))
    return ratios[:, 0].view(np.float64)


def _read(dataset: Dataset, indices: NDArray[np.intp]) -> NDArray[np.float64]:
    sizes = map_samples(dataset.image_size, indices.tolist(), "Reading image sizes")
    return np.fromiter((width / height for height, width in sizes), np.float64)
