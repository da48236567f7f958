"""Tries the user's code before a run begins, and knows it again when the run goes on."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from visgraft.config.schema import Config
from visgraft.core.batch import map_tensors
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.data.views import Subset
from visgraft.loading.loader import Loader
from visgraft.models.build import Graft
from visgraft.models.given import structure_of
from visgraft.tasks.own_code import OwnCode
from visgraft.tasks.task import Task
from visgraft.training.assemble import prepared, spec_of
from visgraft.training.inputs import Inputs
from visgraft.training.plan import OtherInputsError

_IMAGES, _PROJECTIONS = 8, 4
# Of the gradient's length. Another machine rounds otherwise.
_TOLERANCE = 1e-3
_TAKEN_NAMES = ("loss", "count", "per_class", "per_target", "interval", "baseline", "never_found", "ece")


def require_usable(own: OwnCode, task: Task) -> None:
    if not isinstance(own.metrics, Mapping) or not all(isinstance(name, str) for name in own.metrics):
        raise ConfigError('metrics must map names to functions, as in metrics={"kappa": kappa}.')
    named = {"loss": own.loss, "observe": own.observe, **{f"the metric {n!r}": f for n, f in own.metrics.items()}}
    for name, function in named.items():
        if function is not None and not callable(function):
            raise ConfigError(f"{name} is a {type(function).__name__}. Give a function.")
    if taken := own.metrics.keys() & {*_TAKEN_NAMES, task.metrics[0].name}:
        raise ConfigError(f"the task {task.name} reports {min(taken)!r} itself. Give your metric another name.")


def own_fingerprints(config: Config, grafted: Graft, inputs: Inputs, world: World) -> dict[str, str]:
    own, found = inputs.own, {}
    if own.module is not None:
        found["module"] = structure_of(own.module)
    if own.loss is not None:
        found["loss"] = json.dumps(world.gather(_response_of_the_loss(config, grafted, inputs, world))[0])
    return found


def require_same_code(now: Mapping[str, str], then: Mapping[str, str], folder: Path, *, has_same_data: bool) -> None:
    """A loss is known by what it does, so one whose error has been mended is still the same."""
    change = None
    if now.get("module") != then.get("module"):
        change = "a module with other layers"
    elif has_same_data and "loss" in now and "loss" in then:
        new, old = (np.array(json.loads(each["loss"])) for each in (now, then))
        change = "another loss" if np.abs(new - old).max() > _TOLERANCE * old[0] else None
    if change:
        raise OtherInputsError(
            f"{folder} holds a run that began with {change}. Nothing was changed. "
            "Use the original to continue it, or another `out` to start a new run."
        )


def _response_of_the_loss(config: Config, grafted: Graft, inputs: Inputs, world: World) -> list[float]:
    """The length of its gradient at made-up outputs for a few training images, and that along fixed directions."""
    model = grafted.module
    objective = prepared(spec_of(grafted, inputs), model, config, inputs, world)
    data = objective.training_data(inputs.train)
    some = Subset(data, np.unique(np.linspace(0, len(data) - 1, _IMAGES).astype(np.intp)))
    pipeline, pads = objective.training_framing.pipeline(), inputs.task.is_dense
    (batch,) = Loader(some, pipeline, _IMAGES, shuffle=False, workers=0, cache="off", pad=pads).epoch(0)
    batch, generator, leaves = batch.to(world.device), torch.Generator().manual_seed(0), []

    def made_up(like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return like
        leaves.append(torch.rand(like.shape, generator=generator).to(like.device).requires_grad_())
        return leaves[-1]

    with torch.no_grad():
        outputs = objective.for_own_loss(objective.outputs(model.eval(), batch), batch)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        loss = inputs.own.mean_loss(map_tensors(outputs, made_up), batch)
    if not loss.isfinite():
        raise ConfigError(
            f"the loss is {loss.item()} for outputs between 0 and 1, where a finite scalar is due. "
            "Look in it for a division by zero, or the logarithm or root of a number below zero."
        )
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else [None]
    if all(each is None for each in gradients):
        raise ConfigError(
            "the loss has no gradient with respect to the outputs, so nothing would learn. "
            "Compute it from them with torch, without detach, argmax or NumPy."
        )
    pairs = zip(leaves, gradients, strict=True)
    joined = torch.cat([(torch.zeros_like(leaf) if each is None else each).flatten() for leaf, each in pairs]).cpu()
    along = (torch.randn(len(joined), generator=generator).double() @ joined.double() for _ in range(_PROJECTIONS))
    return [value if math.isfinite(value) else 0.0 for value in map(float, (joined.double().norm(), *along))]
