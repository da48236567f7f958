"""Runs a model over a dataset, on one process or many."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.console import progress
from visgraft.core.products import quick_products
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.sampler import Sampler
from visgraft.models.folding import folded
from visgraft.tasks.figures import Arrays, Evaluation, Part
from visgraft.tasks.own_code import OwnCodeError, raise_on_every_rank
from visgraft.tasks.task import Objective

# Runs the model on the images of a batch, and gives its outputs and more predictions, with a row an image.
Watch = Callable[[Callable[[], Any], Tensor], tuple[Any, dict[str, Tensor]]]


class Samples(Protocol):
    """A `Loader`, or what stands in for one."""

    dataset: Dataset
    sampler: Sampler

    def __len__(self) -> int: ...

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]: ...


@torch.no_grad()
def evaluate(
    objective: Objective[Any],
    model: nn.Module,
    loader: Samples,
    device: torch.device,
    world: World | None = None,
    watch: Watch = lambda forward, _: (forward(), {}),
) -> Evaluation:
    """Score each sample of an unshuffled loader once, in float32. All ranks of `world` get the same result."""
    model.eval()
    dataset, own, scored, losses, failure = loader.dataset, objective.own, [], [], None
    try:
        with folded(objective.foldable(model, device)), quick_products(device):
            for indices, batch in unpadded_batches(loader, device, "Evaluating"):
                with own.around_the_model():
                    outputs, noted = watch(partial(objective.outputs, model, batch), batch.images)
                found = objective.score(outputs, objective.with_truth(batch, dataset, indices))
                scored.append((indices, found | noted))
                if own.loss is not None:
                    losses.append(own.mean_loss(objective.for_own_loss(outputs, batch), batch) * len(batch))
    except OwnCodeError as error:
        if world is None:
            raise
        failure = error
    # Copying waits for the device, so it is left to the end.
    parts = [(indices, {name: values.cpu().numpy() for name, values in part.items()}) for indices, part in scored]
    if world is None:
        return objective.evaluation(parts, dataset)
    if own.is_in_a_step:
        raise_on_every_rank(failure, world)
    parts = of_all_ranks(parts, world)
    evaluation = world.on_main(lambda: objective.evaluation(parts, dataset))
    if own.loss is None:
        return evaluation
    return replace(evaluation, loss=sum(world.gather(sum(map(float, losses)))) / len(dataset))


def unpadded_batches(loader: Samples, device: torch.device, title: str) -> Iterator[tuple[NDArray[np.intp], Batch]]:
    """This rank's batches on `device`, with their samples' indices, under a progress bar.

    Padding changes a model's output a little, and no image may depend on those beside it, so padded ones come singly.
    """
    with progress(title, len(loader)) as advance:
        for indices, batch in zip(loader.sampler.batches(0), loader.epoch(0), strict=True):
            batch = batch.to(device, non_blocking=True)
            if batch.padding_mask is not None:
                for position in range(len(batch)):
                    yield indices[position : position + 1], unpadded(batch, position)
            elif len(batch):
                yield indices, batch
            advance()


def unpadded(batch: Batch, position: int) -> Batch:
    """One sample of a batch, at its own size."""
    sample = batch.part(position, len(batch))
    height, width = sample.sizes[0].tolist()
    class_maps = None if sample.class_maps is None else sample.class_maps[:, :height, :width]
    return replace(
        sample, images=sample.images[:, :, :height, :width].clone(), class_maps=class_maps, padding_mask=None
    )


def of_all_ranks(own: Sequence[Part], world: World) -> list[Part]:
    """Every rank gives its parts, and gets them all."""
    return [part for of_a_rank in world.gather(own) for part in of_a_rank]


def in_dataset_order(parts: Sequence[Part]) -> Arrays:
    """Join arrays that have one row a sample."""
    order = np.concatenate([indices for indices, _ in parts]).argsort()
    return {name: np.concatenate([arrays[name] for _, arrays in parts])[order] for name in parts[0][1]}


def truth_rows(dataset: Dataset) -> NDArray[Any]:
    """The truth of a dataset that has one row an image."""
    rows = None if dataset.truth is None else dataset.truth.rows()
    assert rows is not None
    return rows


def truth_of(dataset: Dataset, index: int) -> Any:
    """One of `truth_rows`."""
    rows = None if dataset.truth is None else dataset.truth.rows(np.array([index]))
    assert rows is not None
    return rows[0]
