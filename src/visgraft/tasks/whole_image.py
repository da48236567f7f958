"""What tasks share whose truth may lie anywhere in the picture, and whose head is fitted by ridge regression."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.world import World
from visgraft.models.build import Graft
from visgraft.tasks.linear_head import LinearHead
from visgraft.tasks.score_objective import ScoreObjective
from visgraft.tasks.score_recipe import MODEL, ScoreRecipe
from visgraft.tasks.task import GraftOptions

# Every third block of the default model. Its last class token keeps the main subject, and little of what is around it.
_POOLED_BLOCKS = [2, 5, 8, 11]


class WholeImageRecipe(ScoreRecipe):
    """Nothing is cropped, in training or afterwards: a crop can cut off a tag, or change a count."""

    unusable: Sequence[str] = ("optim.label_smoothing", "optim.class_weights")

    def choose_model(self, request: Request, world: World, has_own_weights: bool) -> Request:
        chosen = super().choose_model(request, world, has_own_weights)
        is_default = "model.name" not in request.given and chosen.settings.model.name == MODEL
        return chosen.with_defaults({"model.pooled_blocks": _POOLED_BLOCKS}) if is_default else chosen

    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        # A pretrained head of the same size scores something else.
        graft = super().graft(settings, classes, {**options, "new_head": True})
        return replace(graft, preprocessing=replace(graft.preprocessing, crop_mode="squash", crop_fraction=1.0))


class RidgeObjective(ScoreObjective):
    def head(self, model: nn.Module, example: Tensor) -> LinearHead | None:
        head = super().head(model, example)
        return head if head and head.has_bias else None
