"""Which training images are so alike that a model which has seen one is not tested by another."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from visgraft.tasks.ridge import damped_spreads

_NEIGHBOURS = 8
# The cosine of centred features from which two images are copies, whatever their labels.
_COPY = 0.9
# A class must reach into several groups, even if all its images look alike, as on a production line.
_LARGEST_GROUP, _FEWEST_GROUPS = 64, 3
_ROWS_AT_ONCE = 2048


def near_copy_groups(features: Tensor, truth: NDArray[np.generic], *, wide: bool = False) -> NDArray[np.int64]:
    """For each image, the lowest index of its group.

    An image joins its copies, and its nearest neighbour if the two have the same truth: frames of one object are
    seldom copies, but they are each other's nearest. That also joins some strangers, which makes figures a little low.
    With `wide`, each group then joins its nearest in the same way, since altered copies may have made two.
    """
    count = len(features)
    if count < 2:
        return np.arange(count)
    kinds = np.unique(truth.reshape(count, -1), axis=0, return_inverse=True)[1].reshape(count)
    # A value that only one object has is no class, and needs no second group.
    sizes = np.bincount(kinds)[kinds] if truth.ndim == 1 else np.full(count, count)
    limits = np.clip(sizes // _FEWEST_GROUPS, 1, _LARGEST_GROUP).tolist()
    likeness, neighbours = _nearest(features)
    linked = likeness >= _COPY
    linked[:, 0] |= kinds[neighbours[:, 0]] == kinds
    groups, members = np.arange(count), {index: [index] for index in range(count)}

    def likest_first(links: NDArray[np.bool_]) -> NDArray[np.int64]:
        images, ranks = np.nonzero(links)
        return np.column_stack([images, neighbours[images, ranks]])[np.argsort(-likeness[images, ranks], kind="stable")]

    def join(pairs: NDArray[np.int64]) -> None:
        for image, other in pairs.tolist():
            first, second = sorted((int(groups[image]), int(groups[other])))
            if first != second and len(members[first]) + len(members[second]) <= min(limits[image], limits[other]):
                groups[members[second]] = first
                members[first] += members.pop(second)

    join(likest_first(linked))
    if wide:
        pairs = likest_first(groups[neighbours] != groups[:, None])
        pairs = pairs[np.sort(np.unique(groups[pairs[:, 0]], return_index=True)[1])]
        join(pairs[kinds[pairs[:, 0]] == kinds[pairs[:, 1]]])
    return groups


def _nearest(features: Tensor) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    features = features.float()
    scaled = (features - features.mean(dim=0)) / damped_spreads(features.var(dim=0))
    directions, found = F.normalize(scaled, dim=1), []
    for start in range(0, len(directions), _ROWS_AT_ONCE):
        cosines = directions[start : start + _ROWS_AT_ONCE] @ directions.T
        cosines.diagonal(start).fill_(-2)
        found.append(cosines.topk(min(_NEIGHBOURS, len(directions) - 1), dim=1))
    likeness, neighbours = (torch.cat(each).cpu().numpy() for each in zip(*found, strict=True))
    return likeness, neighbours
