"""What tasks share whose truth may lie anywhere in the picture, and whose head is fitted by ridge regression."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from visgraft.config.schema import Config
from visgraft.core.errors import ModelError
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft
from visgraft.models.head import find_head
from visgraft.tasks.linear_head import LinearHead
from visgraft.tasks.score_objective import ScoreObjective
from visgraft.tasks.score_recipe import ScoreRecipe
from visgraft.tasks.task import GraftOptions


class WholeImageRecipe(ScoreRecipe):
    """No default op crops: a crop can cut off a tag, or change a count."""

    unusable: Sequence[str] = ("tile_size", "optim.label_smoothing", "optim.class_weights")

    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        settings = settings.model_copy(update={"framing": settings.framing or "whole"})
        # A pretrained head of the same size scores something else.
        return super().graft(settings, classes, {**options, "new_head": True})


class RidgeObjective(ScoreObjective):
    def prepare(self, model: nn.Module, settings: Config, train: Dataset) -> None:
        """Scores must be free to fall below zero, which SqueezeNet's last ReLU, or a softmax, would not let them."""
        example = self.framing.example(next(model.parameters()).device)
        if (layer := find_head(model.eval(), example=example)) is None:
            return
        with torch.no_grad(), layer.register_forward_hook(lambda _, __, output: torch.full_like(output, -10.0)):
            is_free = (self._scores(model, example) < 0).all()
        if not is_free:
            raise ModelError(
                f"{self.spec.model} has an activation after its last layer, which keeps its scores from going below "
                f"zero. The task {self.spec.task} needs scores of either sign. "
                "Take the activation out, or use another model."
            )

    def head(self, model: nn.Module, example: Tensor) -> LinearHead | None:
        head = super().head(model, example)
        return head if head and head.has_bias else None
