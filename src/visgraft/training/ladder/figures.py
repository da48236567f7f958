"""How well a model does on training images that it has not seen, and whether one is clearly better than another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from visgraft.core.batch import Batch
from visgraft.core.rng import permutation, text_digests
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.tasks.evaluate import truth_rows
from visgraft.tasks.figures import Arrays, Metric
from visgraft.tasks.task import Objective

Indices = NDArray[np.intp]
# A merit on all the images, and then without each of `_CHUNKS` parts of them.
Merits = list[float]

LEAST_GAIN = 0.01
_CHUNKS = 20
_FOLD_SHARE, _USUAL_FOLD, _LARGEST_FOLD = 0.15, 100, 2000
_LARGEST_SHARE = 0.2
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Folds:
    """The groups of near-copies among the images that the backbone has run on, and those held out from tuning.

    Images are known by the digests of their names, which outlast a change of the data.
    """

    digests: NDArray[np.uint64]
    groups: NDArray[np.int64]
    is_held_out: NDArray[np.bool_]

    @classmethod
    def draw(cls, sample: Dataset, groups: NDArray[np.int64], seed: int, most: float = _LARGEST_SHARE) -> Self:
        """Whole groups are held out, at `most` that share of the images, and no more than its share of any class."""
        assert sample.truth is not None
        strata = sample.truth.strata()
        strata = np.zeros(len(sample), np.int64) if strata is None else np.unique(strata, return_inverse=True)[1]
        share = min(max(_FOLD_SHARE, _USUAL_FOLD / len(sample)), most, _LARGEST_FOLD / len(sample))
        sizes, unheld, due = np.bincount(groups), np.bincount(strata), np.bincount(strata) * share
        is_held, room = np.zeros(len(sample), bool), round(share * len(sample))
        order = permutation(seed, 0, len(sample), "fold")
        leaders = order[groups[order] == order]
        # Classes too small for a share of their own fill what room is left, while they keep most of their images.
        for leader, is_filling in [(each, False) for each in leaders] + [(each, True) for each in leaders]:
            stratum, size = strata[leader], sizes[leader]
            is_due = (due[stratum] > 0 and unheld[stratum] > 2 * size) if is_filling else size <= due[stratum]
            if is_due and size <= room and not is_held[leader]:
                is_held[leader], room = True, room - size
                due[stratum] -= size
                unheld[stratum] -= size
        return cls(text_digests(sample.key_list()), groups, is_held[groups])

    def of(self, dataset: Dataset) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The group of each image of `dataset`, and whether it is held out. A new image is alone, and is not."""
        order, digests = np.argsort(self.digests, kind="stable"), text_digests(dataset.key_list())
        places = order[np.searchsorted(self.digests, digests, sorter=order).clip(max=len(order) - 1)]
        is_known = self.digests[places] == digests
        groups = np.where(is_known, self.groups[places], len(self.digests) + np.arange(len(dataset)))
        is_held_out = is_known & self.is_held_out[places]
        return groups, is_held_out & ~is_held_out.all()


def scored(objective: Objective[Any], scores: Tensor, dataset: Dataset) -> Arrays:
    """What `Objective.score` makes of a row of scores for each image."""
    truth, parts = torch.as_tensor(truth_rows(dataset)), []
    truth = truth.float() if truth.is_floating_point() else truth
    for some, labels in zip(scores.split(_ROWS_AT_ONCE), truth.split(_ROWS_AT_ONCE), strict=True):
        parts.append(objective.score(some, Batch(some, labels, [""] * len(some), labels)))
    return {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}


def measure(
    objective: Objective[Any], metric: Metric, found: Arrays, dataset: Dataset, rows: Indices, groups: NDArray[np.int64]
) -> tuple[float, Merits]:
    """The figure of `metric` on the images at `rows`, and its merits. `found` and `groups` cover all of `dataset`."""
    summary = objective.evaluation if metric.name in objective.own.metrics else objective.summarise

    def figures(some: Indices) -> dict[str, Any]:
        part = np.arange(len(some)), {name: values[some] for name, values in found.items()}
        return summary([part], Subset(dataset, some)).figures

    chunks = np.unique(groups[rows], return_inverse=True)[1] % _CHUNKS
    whole, rests = figures(rows), [rows[chunks != chunk] for chunk in range(_CHUNKS)]
    return whole[metric.name], [
        metric.merit(each) for each in (whole, *(figures(r) if len(r) else whole for r in rests))
    ]


def sure_gain(new: Sequence[float], old: Sequence[float]) -> float:
    """The gain less its standard error, by a jackknife over whole groups. So it serves any metric."""
    gain, *rests = np.subtract(new, old)
    return float(gain - math.sqrt((_CHUNKS - 1) * np.var(rests)))


def is_better(new: Sequence[float], old: Sequence[float]) -> bool:
    """By enough to leave the simpler model for."""
    return new[0] - old[0] >= LEAST_GAIN and sure_gain(new, old) > 0
