"""One pass of a frozen model over images, which gives all that any head may read."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.core.console import progress
from visgraft.core.errors import ModelError, RunError
from visgraft.core.products import quick_products
from visgraft.core.world import World
from visgraft.loading.loader import Loader
from visgraft.models.folding import folded
from visgraft.models.head import find_head
from visgraft.models.pooling import Pooling, pooled, spaced_stages
from visgraft.models.stages import stage_layers
from visgraft.tasks.evaluate import in_dataset_order, of_all_ranks
from visgraft.tasks.figures import Part
from visgraft.tasks.linear_head import LinearHead
from visgraft.tasks.task import Objective

# What a head reads, from the simplest.
POOLINGS = ("own", "mean", "mean+max")


@dataclass(frozen=True)
class Features:
    """`parts` have a row an image: the head's own input, then the mean of each of `stages`, then their maxima."""

    parts: Sequence[Tensor]
    stages: tuple[int, ...] = ()

    def of_kind(self, pooling: str) -> Sequence[Tensor]:
        return self.parts[: 1 + POOLINGS.index(pooling) * len(self.stages)]

    def pooling(self, kind: str) -> Pooling | None:
        width = sum(part.shape[1] for part in self.of_kind(kind))
        return None if kind == "own" else Pooling(self.stages, kind == "mean+max", width)


def poolable_stages(model: nn.Module, head: LinearHead, example: Tensor) -> tuple[int, ...]:
    """The stages that a wider head could read. None of them, unless a trial shows that all can be."""
    try:
        stages = spaced_stages(len(stage_layers(model)))
        parts = _parts(model, head, stages, torch.cat([example, -example]))
    except ModelError:
        return ()
    is_plain = isinstance(head.layer, nn.Linear) and head.layer is find_head(model)
    return stages if is_plain and [len(part) for part in parts] == [2] * (1 + 2 * len(stages)) else ()


def gather_features(
    model: nn.Module,
    head: LinearHead,
    objective: Objective[Any],
    loader: Loader,
    world: World,
    stages: tuple[int, ...] = (),
    after_batch: Callable[[NDArray[np.intp]], None] = lambda indices: None,
) -> Features:
    """Of each image of an unshuffled loader, on the CPU. Every rank gets them all, and calls `after_batch` as often."""
    own: list[Part] = []
    with (
        folded(objective.foldable(model.eval(), world.device)),
        torch.no_grad(),
        world.autocast(),
        quick_products(world.device),
        progress("Running the backbone", len(loader)) as advance,
    ):
        for indices, batch in zip(loader.sampler.batches(0), loader.epoch(0), strict=True):
            if len(batch):
                parts = _parts(model, head, stages, batch.to(world.device, non_blocking=True).images)
                own.append((indices, {str(number): part.float().cpu().numpy() for number, part in enumerate(parts)}))
            after_batch(indices)
            advance()
    joined = in_dataset_order(of_all_ranks(own, world))
    if not all(np.isfinite(part).all() for part in joined.values()):
        raise RunError(
            f"the starting weights give features that are not finite in {world.precision}. "
            "Check the weights, or try --set precision=fp32."
        )
    return Features([torch.from_numpy(part) for part in joined.values()], stages)


def _parts(model: nn.Module, head: LinearHead, stages: Sequence[int], images: Tensor) -> list[Tensor]:
    of_stages: dict[int, list[Tensor]] = {}
    layers = stage_layers(model) if stages else []
    with ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(layers[stage][-1].register_forward_hook(partial(_pool_into, of_stages, stage)))
        own = head.run(images)[0]
    in_order = [of_stages[stage] for stage in sorted(of_stages)]
    return [own, *(part for of_a_kind in zip(*in_order, strict=True) for part in of_a_kind)]


def _pool_into(found: dict[int, list[Tensor]], stage: int, layer: nn.Module, _: object, output: object) -> None:
    found[stage] = pooled(layer, output, maxima=True)
