"""What the training loop asks of a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import nn

from visgraft.augment import Pipeline
from visgraft.augment.ops.base import Op
from visgraft.core.batch import Batch
from visgraft.core.world import World
from visgraft.loading.loader import Loader
from visgraft.models.spec import ModelSpec


@dataclass(frozen=True)
class Evaluation:
    """How a model did on a dataset. Each task's `evaluate` says which arrays `predictions` holds."""

    metrics: dict[str, Any]
    loss: float
    predictions: dict[str, NDArray[Any]]


class Task(Protocol):
    """Feeds, trains and scores the model that `spec` describes.

    Attributes:
        logged_metrics: The metrics that each validation logs. The first chooses the best model.
    """

    spec: ModelSpec
    logged_metrics: tuple[str, ...]

    def op_defaults(self) -> dict[str, Any]:
        """The options, such as the size, that an op in `augment` gets unless it names its own."""

    def evaluation_pipeline(self) -> Pipeline: ...

    def training_pipeline(self, ops: Sequence[Op]) -> Pipeline: ...

    def outputs(self, model: nn.Module, images: torch.Tensor) -> Any:
        """The model's answer for images without padding."""

    def totals(self, batch: Batch, global_count: int, world: World) -> Any:
        """What the loss of a step is averaged over, on all ranks together. Every rank calls it with its batch."""

    def loss(self, model: nn.Module, part: Batch, totals: Any) -> torch.Tensor:
        """This part's share of the step's loss, so that the parts of a step simply add up."""

    def stand_in(self, empty: Batch) -> Batch:
        """A blank sample for a rank that has none in a step."""

    def evaluate(self, model: nn.Module, loader: Loader, world: World | None, device: torch.device) -> Evaluation:
        """Score each sample of an unshuffled loader once, in float32. All ranks of `world` get the same result."""
