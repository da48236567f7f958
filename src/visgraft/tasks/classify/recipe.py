"""What a classifier adds to the shared recipe."""

from visgraft.config.request import Request
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft
from visgraft.models.spec import Preprocessing
from visgraft.tasks.input_shape import slight_warp
from visgraft.tasks.score_recipe import ScoreRecipe

# Past this ratio of the commonest class to the rarest, the rare ones need help.
_UNBALANCED = 5
# Past this one, accuracy would choose a model that gives the rare ones up.
_UNEVEN = 3


class ClassifyRecipe(ScoreRecipe):
    augment = ({"name": "RandomResizedCrop", "scale": [0.35, 1.0]}, {"name": "HorizontalFlip"})
    starts_small = True

    def default_augment(self, preprocessing: Preprocessing) -> list[str | dict[str, object]]:
        if preprocessing.is_whole:
            return [slight_warp(preprocessing), {"name": "HorizontalFlip"}]
        return list(self.augment)

    def fill(self, request: Request, graft: Graft, train: Dataset, world: World) -> Request:
        assert train.truth is not None
        counts = train.truth.counts().values()
        weights = "sqrt" if max(counts) > _UNBALANCED * min(counts) else "none"
        filled = super().fill(request, graft, train, world)
        if max(counts) > _UNEVEN * min(counts):
            filled = filled.with_defaults({"select_by": "balanced_accuracy"})
        smoothing = 0.0 if request.settings.optim.loss else 0.1
        return filled.with_defaults({"optim.label_smoothing": smoothing, "optim.class_weights": weights})
