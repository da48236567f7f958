"""How long a run takes to end once it has stopped training."""

from typing import Any

import torch
from torch import nn

from visgraft.core.products import quick_products
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.loading.loader import Loader
from visgraft.tasks.evaluate import unpadded_batches
from visgraft.tasks.table import task_named
from visgraft.tasks.task import Objective
from visgraft.training.clock import Clock
from visgraft.training.inputs import Inputs

_IMAGES, _DENSE_IMAGES = 8, 2
# Writing the model file, the checkpoints and the report, and leaving Python.
_SECONDS, _BYTES_A_SECOND = 1.5, 50e6
# Under a time limit, a report explains this many mistakes. Each takes as long as that many passes.
MOST_EXPLAINED, _TO_EXPLAIN = 6, 2
_FEWEST_NOTED = 32


def seconds_to_validate(model: nn.Module, objective: Objective[Any], val: Dataset, clock: Clock) -> float:
    """From the time of a few images. It is 0 without a time limit."""
    if clock.limit is None:
        return 0.0
    is_dense, framing = task_named(objective.spec.task).is_dense, objective.framing
    some = Subset(val, range(min(len(val), _DENSE_IMAGES if is_dense else _IMAGES)))
    loader = Loader(some, framing.pipeline(), len(some), shuffle=False, cache="off", pad=is_dense)

    @torch.no_grad()
    def run() -> None:
        for _, batch in unpadded_batches(loader, clock.world.device, "Timing"):
            with quick_products(clock.world.device):
                objective.outputs(model.eval(), batch)

    return min(clock.seconds_of(run) for _ in range(2)) / len(some) * len(val) / clock.world.size


def seconds_to_conclude(validation: float, inputs: Inputs, model: nn.Module, *, is_tuned: bool = True) -> float:
    """From the seconds of one `validation`. It also explains mistakes, and notes a tuned model's training images."""
    count = len(inputs.val)
    more = _TO_EXPLAIN * min(count, MOST_EXPLAINED) + min(len(inputs.train), count_to_note(count)) * is_tuned
    writing = _SECONDS + sum(each.nbytes for each in model.parameters()) / _BYTES_A_SECOND
    return validation * (1 + (0 if inputs.task.is_dense else more / count)) + writing


def count_to_note(validation_images: int) -> int:
    """Under a time limit, the training images that may get a pass of their own."""
    return max(validation_images // 2, _FEWEST_NOTED)
