"""The default recipe for segmentation. docs/dense.md gives the reasons."""

import statistics
from collections.abc import Sequence
from functools import partial
from operator import itemgetter

from torch import Tensor

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft, graft_model
from visgraft.models.channels import input_channels
from visgraft.models.given import is_given
from visgraft.models.input_sizes import USUAL_STRIDE
from visgraft.models.outputs import scores_of
from visgraft.models.providers import construct
from visgraft.models.trial import blaming_the_size, run_without_effect
from visgraft.tasks import tuning
from visgraft.tasks.dense_recipe import SMALLEST_SIDE, DenseRecipe, both_sides, shaped, typical_side
from visgraft.tasks.figures import Metrics
from visgraft.tasks.input_shape import stored_input
from visgraft.tasks.task import GraftOptions

_LARGEST_SIDE, _ON_AN_ACCELERATOR = 294, 672
_RATE_FROM_SCRATCH = 1e-3


class SegmentRecipe(DenseRecipe):
    """A user's module that gives maps is the whole segmenter. Any other is the backbone of ours."""

    good_enough, well_learnt, head_rate = ("a miou, without the largest class, of", 0.6), 0.6, 3e-2
    unusable = (*DenseRecipe.unusable, "tile_size")

    def reached(self, figures: Metrics) -> float:
        """Any model gets the background right, which would pass for half the work on small defects."""
        rows = sorted(figures["per_class"].values(), key=itemgetter("pixels"))[:-1]
        return statistics.fmean(row["iou"] for row in rows) if rows else figures["miou"]

    def sizes(self, request: Request, train: Dataset, on_cpu: bool) -> dict[str, object]:
        side = min(typical_side(train), _LARGEST_SIDE if on_cpu else _ON_AN_ACCELERATOR)
        size = shaped(max(side, SMALLEST_SIDE), train)
        if is_given(request.settings.model.name or ""):
            # A decoder joins maps of several strides, whose sides must come out whole.
            size = [max(round(each / USUAL_STRIDE), 1) * USUAL_STRIDE for each in size]
        return {"image_size": size}

    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        name, size = settings.model.name or "", both_sides(settings.image_size or SMALLEST_SIDE)
        if not (is_given(name) and _gives_maps(name, size)):
            return super().graft(settings, classes, options)
        whole = partial(stored_input, settings.model_copy(update={"framing": "whole", "augment": None}))
        return graft_model(name, num_classes=len(classes), **{**options, "image_size": size, "reframe": whole})

    def fill(self, request: Request, graft: Graft, train: Dataset, world: World) -> Request:
        if not graft.is_live:
            return super().fill(request, graft, train, world)
        if request.settings.stages:
            raise ConfigError("stages need our own neck and head, but the module gives maps itself. Leave them out.")
        request = request.with_defaults({"optim.name": "adamw", "stages": None})
        optim = request.settings.optim
        rate = tuning.rate_for(optim, graft.module, is_boosted=True) if graft.is_pretrained else _RATE_FROM_SCRATCH
        return super().fill(request.with_defaults({"optim.lr": rate}), graft, train, world)


def _gives_maps(name: str, size: tuple[int, int]) -> bool:
    module = construct(name, {"num_classes": 1})
    images = next(module.parameters()).new_zeros(1, input_channels(module, size), *size)
    with blaming_the_size(name, images):
        output = run_without_effect(module, images)
    maps = scores_of(output)
    return isinstance(maps, Tensor) and maps.ndim == 4 and maps.shape[2:] != (1, 1)
