"""What tasks share whose models give one row of scores an image."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.errors import ModelError, first_few
from visgraft.models.folding import Pair, foldable_pairs
from visgraft.tasks.linear_head import LinearHead, find_linear_head
from visgraft.tasks.task import Objective


class ScoreObjective(Objective[Tensor]):
    """The outputs are float32 (images, classes)."""

    @abstractmethod
    def summed_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """`labels` are those of a `Batch`, which may be mixed."""

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._scores(model, batch.images)

    def loss(self, outputs: Tensor, part: Batch, totals: tuple[float, ...]) -> Tensor:
        assert part.labels is not None
        return self.summed_loss(outputs, part.labels) / totals[0]

    def blank_batch(self, empty: Batch) -> Batch:
        # Cached activations keep their shape in an empty batch, and images do not.
        shape = empty.images.shape if all(empty.images.shape[1:]) else self.framing.example("cpu").shape
        images = empty.images.new_zeros(1, *shape[1:])
        return replace(
            empty, images=images, labels=images.new_zeros(1, len(self.spec.classes), dtype=torch.float32), keys=[""]
        )

    def foldable(self, model: nn.Module, device: torch.device, *, frozen_only: bool = False) -> list[Pair]:
        return foldable_pairs(model, self.framing.example(device), frozen_only=frozen_only)

    def head(self, model: nn.Module, example: Tensor) -> LinearHead | None:
        return find_linear_head(model, partial(self._scores, model), example)

    def _scores(self, model: nn.Module, images: Tensor) -> Tensor:
        scores, due = self._scores_in(model(images)), (len(images), len(self.spec.classes))
        # A model of one output often squeezes that axis away, and with it the axis of a batch of one.
        if isinstance(scores, Tensor) and scores.ndim < 2 and 1 in due and scores.numel() == max(due):
            scores = scores.reshape(due)
        if getattr(scores, "shape", None) != due:
            found = f"the shape {tuple(scores.shape)}" if hasattr(scores, "shape") else f"a {type(scores).__name__}"
            raise ModelError(
                f"{self.spec.model} returns {found}, where scores of the shape {due} are due. "
                f"Use a model that gives one row an image, with an output for each of {first_few(self.spec.classes)}."
            )
        return scores.float()
