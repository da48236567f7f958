"""How long a run takes to end once it has stopped training."""

from typing import Any

import torch
from torch import nn

from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.loading.loader import Loader
from visgraft.tasks.evaluate import unpadded_batches
from visgraft.tasks.task import Objective
from visgraft.training.clock import Clock

_IMAGES = 8
# Writing the model file, the checkpoints and the report, and leaving Python.
_SECONDS, _BYTES_A_SECOND = 1.5, 50e6


def seconds_to_validate(model: nn.Module, objective: Objective[Any], val: Dataset, clock: Clock) -> float:
    """From the time of a few images. It is 0 without a time limit."""
    if clock.limit is None:
        return 0.0
    some, framing = Subset(val, range(min(len(val), _IMAGES))), objective.framing
    loader = Loader(some, framing.pipeline(), len(some), shuffle=False, cache="off", pad=framing.pads)

    @torch.no_grad()
    def run() -> None:
        for _, batch in unpadded_batches(loader, clock.world.device, "Timing"):
            objective.outputs(model.eval(), batch)

    return min(clock.seconds_of(run) for _ in range(2)) / len(some) * len(val) / clock.world.size


def seconds_to_write(model: nn.Module) -> float:
    return _SECONDS + sum(each.nbytes for each in model.parameters()) / _BYTES_A_SECOND
