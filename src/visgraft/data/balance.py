"""A weight for each sample, from what a user says of its classes."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import ConfigError, suggest
from visgraft.data.dataset import Dataset
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.tags import Tags

Weights = str | Mapping[str, float] | ArrayLike

_POWERS = {"balanced": -1.0, "sqrt": -0.5}


def sample_weights(dataset: Dataset, weights: Weights) -> ArrayLike:
    """An image of several classes takes the greatest of their weights. Images of none count as one more class."""
    if not isinstance(weights, str | Mapping):
        return weights
    if isinstance(weights, str) and weights not in _POWERS:
        raise ConfigError(
            f"weights is {weights!r}. Use balanced, sqrt, a weight for each class name, or for each image."
        )
    images, classes = _pairs(dataset)
    blank = np.setdiff1d(np.arange(len(dataset)), images)
    images, classes = np.append(images, blank), np.append(classes, np.full(len(blank), len(dataset.classes)))
    if isinstance(weights, str):
        of_classes = np.bincount(classes).clip(min=1) ** _POWERS[weights]
    else:
        if unknown := [str(name) for name in weights if name not in dataset.classes]:
            raise ConfigError(f"weights names {unknown[0]!r}, which is no class.{suggest(unknown[0], dataset.classes)}")
        of_classes = np.array([*(weights.get(name, 1.0) for name in dataset.classes), 1.0])
    found = np.full(len(dataset), -np.inf)
    np.maximum.at(found, images, of_classes[classes])
    return found


def _pairs(dataset: Dataset) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each image with each of its classes."""
    truth, indices = dataset.truth, np.arange(len(dataset))
    if dataset.labels is not None:
        return indices, dataset.labels
    if isinstance(truth, Tags):
        lists = [np.asarray(truth.of(index), np.intp) for index in range(len(dataset))]
    elif isinstance(truth, Boxes):
        lists = [np.unique(truth.annotation(index).box_labels) for index in range(len(dataset))]
    else:
        raise ConfigError(f"{dataset.source} has no labels, tags or boxes to weigh by. Give a weight for each image.")
    return np.repeat(indices, list(map(len, lists))), np.concatenate(lists)
