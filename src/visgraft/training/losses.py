"""Which loss a run trains by: the task's own, one that the task lists, or the user's."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.config.request import Request
from visgraft.config.schema import OptimSettings
from visgraft.core.batch import Batch
from visgraft.core.errors import ConfigError
from visgraft.core.plugins import function_named
from visgraft.core.registry import Registry
from visgraft.core.sample import UNLABELLED
from visgraft.core.world import World
from visgraft.tasks.losses import LOSSES
from visgraft.tasks.own_code import TRUTHS, Loss, argument_names
from visgraft.tasks.task import Task

# What `optim.loss` says of a loss that was passed as a function.
GIVEN_LOSS = "given"
_TORCHS_UNLABELLED = -100


def named_loss(optim: OptimSettings, task: Task) -> Callable[..., Tensor] | None:
    """For `Objective.named_loss`."""
    if optim.loss is None or optim.loss not in task.losses:
        return None
    listed = Registry("loss")
    listed.register(task.losses[optim.loss], name=optim.loss)
    return function_named(optim.loss, optim.loss_options, listed)


def own_loss(given: Loss | None, request: Request, task: Task, world: World) -> Loss | None:
    """The one that is `given`, or that the settings name, ready to be called."""
    optim = request.settings.optim
    if optim.loss_options and optim.loss in (None, GIVEN_LOSS):
        raise ConfigError("optim.loss_options are for the loss that optim.loss names. Name one, or leave them out.")
    if given is not None and optim.loss != GIVEN_LOSS:
        raise ConfigError("both loss and optim.loss are given. Leave out one of them.")
    if optim.loss is None or optim.loss in task.losses:
        return None
    if given is None and optim.loss == GIVEN_LOSS:
        raise ConfigError("these settings are of a run that was given a function as its loss. Pass it again as loss=.")
    if given is None and optim.loss not in LOSSES and ":" not in optim.loss:
        choices = ", ".join([*task.losses, *LOSSES.names(), "package.module:factory"])
        raise ConfigError(f"the task {task.name} has no loss {optim.loss!r}. Leave optim.loss out, or use {choices}.")
    if "optim.label_smoothing" in request.given and optim.label_smoothing:
        raise ConfigError("optim.label_smoothing does not reach a loss of your own. Smooth the labels in that loss.")
    loss = function_named(optim.loss, optim.loss_options, LOSSES) if given is None else given
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise ConfigError(
                "the loss has parameters, which nothing would train or save. Make them part of your module, and let "
                "the loss read them there; or freeze them with requires_grad_(False)."
            )
        loss.to(world.device)
    return partial(_on_the_truth, loss) if argument_names(loss)[1] in TRUTHS else loss


def _on_the_truth(criterion: Callable[..., Tensor], outputs: Tensor, batch: Batch) -> Tensor:
    """As torch's own losses take it. They have a number of their own for unlabelled pixels."""
    _, truth = batch
    ignored = getattr(criterion, "ignore_index", _TORCHS_UNLABELLED if criterion is F.cross_entropy else None)
    if batch.class_maps is not None and ignored is not None:
        truth = truth.masked_fill(truth == UNLABELLED, ignored)
    return criterion(outputs, truth)
