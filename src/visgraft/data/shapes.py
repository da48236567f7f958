"""The shapes of a dataset's images, by which a sampler groups them."""

import numpy as np
from numpy.typing import NDArray

from visgraft.data.dataset import Dataset
from visgraft.data.threads import map_samples


def aspect_ratios(dataset: Dataset) -> NDArray[np.float64]:
    """Width over height of each upright image, for `Sampler(aspects=...)`. It reads headers, not pixels."""
    sizes = map_samples(dataset.image_size, range(len(dataset)), "Reading image sizes")
    return np.fromiter((width / height for height, width in sizes), np.float64)
