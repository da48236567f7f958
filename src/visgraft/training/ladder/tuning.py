"""The stages that train: their data, their loop, and their scores on the held-out images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from visgraft.config.request import with_values
from visgraft.config.schema import Config
from visgraft.core.console import progress
from visgraft.core.products import quick_products
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.sampler import Sampler
from visgraft.data.views import Subset
from visgraft.models.tail import Tail
from visgraft.tasks.evaluate import in_dataset_order, of_all_ranks, truth_rows
from visgraft.tasks.figures import Evaluation, Metric
from visgraft.tasks.task import Objective
from visgraft.training.activations import ActivationLoader, Activations
from visgraft.training.assemble import Loaders
from visgraft.training.best import Best
from visgraft.training.clock import Clock
from visgraft.training.freezing import FreezeSchedule
from visgraft.training.inputs import Inputs
from visgraft.training.ladder.figures import Folds, scored
from visgraft.training.ladder.models import Built, Variant
from visgraft.training.loop import Batches, Loop, Span, Validation
from visgraft.training.schedules import schedule_of
from visgraft.training.stepper import Stepper


@dataclass(frozen=True)
class Stage:
    """`settings` change the run's, by dotted name. With a `cut`, it trains from the cached input of that stage."""

    name: str
    start: Variant
    settings: Mapping[str, object]
    cut: int | None
    first_step: int
    steps: int = 0


def tuning_loop(
    stage: Stage,
    built: Built,
    cache: Activations | None,
    run_config: Config,
    inputs: Inputs,
    folds: Folds,
    metric: Metric,
    clock: Clock,
) -> Loop:
    """A stage is judged on the held-out images, but for the last, which trains on them too."""
    config, world, objective = with_values(run_config, stage.settings), clock.world, built.objective
    assert config.batch_size is not None and config.epochs is not None
    is_held_out = folds.of(inputs.train)[1] & (stage.name != "all_images")
    trained, held = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    freezing, fold = FreezeSchedule(built.model, config.model), Subset(inputs.train, held)
    span = Span(0, schedule_of(config.optim), stage.first_step)
    stepper = Stepper(built.model, objective, config, world, span.rate)
    batches: Batches
    judged: tuple[nn.Module, Batches]
    if stage.cut is None or cache is None:
        loaders = Loaders(config, inputs, world)
        batches = loaders.training(Subset(inputs.train, trained), objective.framing)
        judged = stepper.evaluated, loaders.in_order(fold, objective.framing)
    else:
        example, truth = objective.framing.example(world.device), truth_rows(inputs.train)
        stepper.module = Tail(built.model, stage.cut, example)
        sampler = partial(
            Sampler, batch_size=config.batch_size, seed=world.seed, rank=world.rank, world_size=world.size
        )
        shuffled = sampler(len(trained), drop_last=config.drop_last)
        batches = ActivationLoader(cache, trained, truth, shuffled)
        in_order = sampler(len(held), shuffle=False)
        judged = Tail(stepper.evaluated, stage.cut, example), ActivationLoader(cache, held, truth, in_order)
    span.steps = config.epochs * len(batches)

    def evaluate() -> Evaluation:
        return on_the_fold(objective, judged[0], judged[1], fold, world)

    validation = Validation(evaluate, None, inputs.task.metrics, metric, "held_out") if len(held) else None
    best = Best(metric if config.final_model == "best" else None)
    return Loop(config, world, stepper, freezing, span, lambda _: batches, validation, best, clock, stage.name)


@torch.no_grad()
def on_the_fold(
    objective: Objective[Any], module: nn.Module, batches: Batches, fold: Dataset, world: World
) -> Evaluation:
    """In the precision of training, as the features of the heads are. Its only prediction is `scores`."""
    module.eval()
    own = []
    with world.autocast(), quick_products(world.device), progress("Evaluating", len(batches)) as advance:
        for indices, batch in zip(batches.sampler.batches(0), batches.epoch(0), strict=True):
            if len(batch):
                scores = objective.outputs(module, batch.to(world.device, non_blocking=True))
                own.append((indices, {"scores": scores.cpu().numpy()}))
            advance()
    predictions = in_dataset_order(of_all_ranks(own, world))
    found = scored(objective, torch.from_numpy(predictions["scores"]), fold)
    evaluation = world.on_main(lambda: objective.evaluation([(np.arange(len(fold)), found)], fold))
    return replace(evaluation, predictions=predictions, notes=())
