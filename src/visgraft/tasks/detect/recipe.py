"""Which detector a run gets: our own on a backbone, or one from transformers. docs/detection.md gives the reasons."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch import nn

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.errors import ConfigError, ModelError, WeightsError
from visgraft.core.urls import is_url
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft, graft_detector
from visgraft.models.dense.neck import DenseModel
from visgraft.models.providers import provider_of
from visgraft.models.resolving import describe_model
from visgraft.models.spec import Preprocessing
from visgraft.tasks.dense_recipe import JITTER, WARP, DenseRecipe
from visgraft.tasks.detect import transformers_recipe
from visgraft.tasks.detect.coverage import PRETRAINED, finds_the_boxes
from visgraft.tasks.detect.object_sizes import input_sizes, warn_of_specks
from visgraft.tasks.detect.tiling import Tiles
from visgraft.tasks.figures import Metrics
from visgraft.tasks.task import GraftOptions


class DetectRecipe(DenseRecipe):
    good_enough, well_learnt, head_rate = ("an ap50 of", 0.6), 0.8, 1.5e-2
    augment = (WARP, JITTER, {"name": "Mosaic", "p": 0.5})

    def reached(self, figures: Metrics) -> float:
        return figures["ap50"]

    def sizes(self, request: Request, train: Dataset, on_cpu: bool) -> dict[str, object]:
        return input_sizes(request, train, on_cpu)

    def choose_model(self, request: Request, train: Dataset, world: World, has_own_weights: bool) -> Request:
        settings, model = request.settings, request.settings.model
        if model.name is None and model.weights is not None and not is_url(model.weights):
            with suppress(ModelError, WeightsError):  # They may well be a bare backbone's.
                if describe_model(model.weights, own_weights=False, trust_code=True).task == settings.task:
                    request = request.with_defaults({"model.name": model.weights})
        elif model.name is None and model.pretrained and not has_own_weights:
            is_open = not (settings.tile_size or model.options or isinstance(settings.image_size, list))
            if is_open and world.on_main(lambda: finds_the_boxes(train, settings, world.device)):
                stages = self.stages(request, is_pretrained=True)
                request = request.with_defaults({"model.name": PRETRAINED, "stages": stages})
        if _is_from_transformers(request.settings):
            return transformers_recipe.with_size(request, world)
        return super().choose_model(request, train, world, has_own_weights)

    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        if not _is_from_transformers(settings):
            return super().graft(settings, classes, options)
        return graft_detector(settings.model.name or "", classes=classes, **options)

    def default_augment(self, preprocessing: Preprocessing) -> list[str | dict[str, object]]:
        return list(transformers_recipe.AUGMENT if preprocessing.keeps_shape else self.augment)

    def training_view(self, request: Request, train: Dataset) -> tuple[Dataset, Preprocessing]:
        graft = self._weightless(request, train)
        if tile := graft.options.get("tile_size"):
            return Tiles(train, graft.preprocessing.size, tile), replace(graft.preprocessing, size=tile)
        return train, graft.preprocessing

    def fill(self, request: Request, graft: Graft, train: Dataset, world: World) -> Request:
        warn_of_specks(train, graft.preprocessing)
        if isinstance(graft.module, DenseModel):
            return super().fill(request, graft, train, world)
        settings = request.settings
        request = request.with_defaults(transformers_recipe.common_settings(settings, world))
        if not settings.stages:
            schedule = {"epochs": transformers_recipe.EPOCHS, "validate_every": transformers_recipe.EPOCHS}
            return request.with_defaults(schedule | transformers_recipe.fine_tune_settings(settings, graft.module))
        if not hasattr(graft.module, "encode"):
            raise ConfigError(f"{graft.name} has no head that can train alone, which stages need. Set stages=null.")
        return request.with_defaults({"stages": self.stages(request, is_pretrained=True), "cpu_bf16": False})

    def head_stage(
        self, settings: Config, model: nn.Module, images: int, on_cpu: bool
    ) -> tuple[dict[str, object], int]:
        if isinstance(model, DenseModel):
            return super().head_stage(settings, model, images, on_cpu)
        return transformers_recipe.head_stage(settings, images)

    def tuning_stage(
        self, settings: Config, model: nn.Module, images: int, on_cpu: bool
    ) -> tuple[dict[str, object], int]:
        if isinstance(model, DenseModel):
            return super().tuning_stage(settings, model, images, on_cpu)
        given = {
            "augment": settings.augment,
            "optim.lr": settings.optim.lr,
            "optim.lr_scales": settings.optim.lr_scales,
        }
        own = transformers_recipe.fine_tune_settings(settings, model)
        return own | {name: value for name, value in given.items() if value}, 2 * images


def _is_from_transformers(settings: Config) -> bool:
    name = settings.model.name
    return bool(name) and provider_of(describe_model(name or "", own_weights=False, trust_code=True).name).finds_boxes
