"""Fits the new head on frozen features, so that fine-tuning starts from a good model and not from noise."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from visgraft.core.rng import permutation
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.loading.loader import Loader
from visgraft.models.folding import folded
from visgraft.tasks.evaluate import in_dataset_order, truth_rows, unpadded_batches
from visgraft.tasks.linear_head import LinearHead
from visgraft.tasks.task import Objective

# More images than this barely improve a head that fine-tuning will change anyway.
_MOST_SAMPLES = 20_000


def fit_head(model: nn.Module, head: LinearHead, objective: Objective[Any], loader: Loader, world: World) -> None:
    """Set the head from the images of an unshuffled loader, equally on every rank."""
    model.eval()
    with folded(objective.foldable(model, world.device)), world.autocast():
        own = [
            (indices, {"features": head.run(batch.images)[0].float().cpu().numpy()})
            for indices, batch in unpadded_batches(loader, world.device, "Fitting the head")
        ]
    parts = [part for of_a_rank in world.gather(own) for part in of_a_rank]

    def solve() -> tuple[Tensor, Tensor, dict[str, object]]:
        device = world.device if world.device.type == "cuda" else torch.device("cpu")
        features = torch.as_tensor(in_dataset_order(parts)["features"], device=device)
        truth = torch.as_tensor(truth_rows(loader.dataset), device=device)
        weight, bias = objective.solve_head(features, truth, head.has_bias)
        return weight.cpu(), bias.cpu(), objective.state_dict()

    weight, bias, settled = world.on_main(solve)
    head.assign(weight, bias)
    objective.load_state_dict(settled)


def manageable_part(dataset: Dataset, seed: int) -> Dataset:
    """At most about `_MOST_SAMPLES` samples, in the dataset's proportions but with every class among them."""
    if len(dataset) <= _MOST_SAMPLES:
        return dataset
    assert dataset.truth is not None
    order = permutation(seed, 0, len(dataset), "head samples")
    return Subset(dataset, np.union1d(order[:_MOST_SAMPLES], order[dataset.truth.covering(order)]))
