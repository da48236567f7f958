"""Fits a new head on frozen features, so that training starts from a good model and not from noise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from visgraft.core.rng import permutation
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.tasks.linear_head import FittedHead
from visgraft.tasks.near_copies import near_copy_groups
from visgraft.tasks.ridge import Ridge
from visgraft.tasks.task import Objective

# More images than this barely improve a head that fine-tuning will change anyway.
MOST_SAMPLES = 20_000


def fit_head(
    objective: Objective[Any],
    parts: Sequence[Tensor],
    truth: NDArray[Any],
    groups: NDArray[np.int64],
    world: World,
    *,
    has_bias: bool = True,
    to_tune: bool = False,
) -> FittedHead:
    """For the features `parts` side by side. Only one rank need call it, and the result is on the CPU."""
    features, scales = _joined(parts, world)
    ridge = Ridge(features, groups, has_bias)
    head = objective.solve_head(ridge, torch.as_tensor(truth, device=features.device), to_tune=to_tune)
    weight, bias = (head.weight / scales).float().cpu(), head.bias.float().cpu()
    return replace(head, weight=weight, bias=bias, left_out=head.left_out.cpu())


def groups_of(parts: Sequence[Tensor], truth: NDArray[Any], world: World, *, wide: bool = False) -> NDArray[np.int64]:
    """Of near-copies, by those features."""
    return near_copy_groups(_joined(parts, world)[0], truth, wide=wide)


def manageable_part(dataset: Dataset, seed: int, most: int = MOST_SAMPLES, *, covers: bool = True) -> Dataset:
    """At most about `most` samples, in the dataset's proportions. With `covers`, every class is among them."""
    if len(dataset) <= most:
        return dataset
    assert dataset.truth is not None
    order = permutation(seed, 0, len(dataset), "head samples")
    return Subset(dataset, np.union1d(order[:most], order[dataset.truth.covering(order)] if covers else order[:0]))


def _joined(parts: Sequence[Tensor], world: World) -> tuple[Tensor, Tensor]:
    """The parts on one scale, since stages differ a hundredfold in theirs, and what each column was divided by."""
    spreads = [part.var(dim=0, correction=0).mean().sqrt().item() or 1.0 for part in parts]
    scales = torch.cat([torch.full(part.shape[1:], spread) for part, spread in zip(parts, spreads, strict=True)])
    # MPS has no float64.
    device = world.device if world.device.type == "cuda" else torch.device("cpu")
    return (torch.cat(list(parts), dim=1) / scales).to(device), scales.to(device)
