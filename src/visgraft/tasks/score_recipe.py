"""The recipe for models that give a row of scores, from the data's size, the model and the device.

docs/recipe.md gives the reasons.
"""

import math
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from visgraft.config.request import Request
from visgraft.config.schema import STAGES, Config
from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft, graft_model
from visgraft.models.given import is_given
from visgraft.models.outputs import ScoresAlone
from visgraft.models.pooling import OWN_HEAD
from visgraft.models.trial import blaming_the_size, require_size
from visgraft.tasks import tuning
from visgraft.tasks.framing import Framing
from visgraft.tasks.input_shape import chosen_input, input_settings, stored_input
from visgraft.tasks.linear_head import find_linear_head
from visgraft.tasks.optimizers import is_sgd, spared_by_wildcards, weight_decay_for
from visgraft.tasks.task import GraftOptions, Recipe

MODEL, WEIGHTS = "vit_small_patch14_dinov2", "hf:facebook/dinov2-small"
# A transformer learns little from a small set unless it starts from weights.
MODEL_FROM_SCRATCH = "resnet18"

_CPU_IMAGE_SIZE, _DEMO_IMAGE_SIZE = 112, 96
_FEWEST_BOOSTED_STEPS = 20
_FREEZING = ("model.freeze", "model.unfreeze", "model.freeze_stages")
# The ladder decides these itself.
_OF_ONE_SCHEDULE = (*_FREEZING, "early_size", "early_epochs", "model.keep_classes")
# Whoever gives one of these expects a fine-tune, which the ladder might never come to.
_OF_A_FINE_TUNE = ("epochs", "optim.lr", "augment", "optim.lr_scales", *_OF_ONE_SCHEDULE)


class ScoreRecipe(Recipe):
    """`starts_small` suits random crops, which enlarge their subject, and so lose little at a smaller size."""

    starts_small = False
    unusable: Sequence[str] = ("tile_size",)

    def choose_model(self, request: Request, train: Dataset, world: World, has_own_weights: bool) -> Request:
        settings = request.settings
        if settings.model.name is None and settings.model.pretrained:
            side = _CPU_IMAGE_SIZE if _is_cpu_recipe(settings, world) else 224
            weights = None if has_own_weights else WEIGHTS
            return request.with_defaults({"model.name": MODEL, "model.weights": weights, "image_size": side})
        if is_given(settings.model.name or ""):
            return request
        demo_size = _DEMO_IMAGE_SIZE if settings.data.path == "demo" else None
        return request.with_defaults({"model.name": MODEL_FROM_SCRATCH, "image_size": demo_size})

    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        assert settings.model.name is not None and settings.task is not None
        options = {"reframe": partial(stored_input, settings), **options}
        if settings.model.own_head:
            options["options"] = settings.model.options | OWN_HEAD
        return graft_model(
            settings.model.name, num_classes=len(classes), class_names=classes, task=settings.task, **options
        )

    def input_options(self, request: Request, train: Dataset) -> GraftOptions:
        return {"reframe": partial(chosen_input, request, train)}

    def fill(self, request: Request, graft: Graft, train: Dataset, world: World) -> Request:
        settings, is_pretrained = request.settings, graft.is_pretrained
        defaults: dict[str, object] = {
            **input_settings(graft.preprocessing),
            "cpu_bf16": is_pretrained,
            "optim.no_decay": spared_by_wildcards(graft.module),
            "model.fit_head": (is_pretrained and settings.model.keep_classes is None) or settings.preset == "probe",
            # New statistics would change the features under the head that was just fitted to them.
            "model.batchnorm": "hold" if is_pretrained else "update",
            "optim.weight_decay": weight_decay_for(settings.optim, 0.05),
        }
        if stages := _ladder(request, graft):
            return request.with_defaults(defaults | {"stages": stages, "model.fit_head": True})
        request = request.with_defaults(defaults | self._one_schedule(request, graft, len(train), world))
        assert request.settings.epochs is not None
        return request.with_defaults(
            {"early_epochs": request.settings.epochs * 3 // 4 * bool(request.settings.early_size)}
        )

    def _one_schedule(self, request: Request, graft: Graft, images: int, world: World) -> dict[str, object]:
        settings, is_pretrained = request.settings, graft.is_pretrained
        is_cpu_recipe = is_pretrained and _is_cpu_recipe(settings, world)
        batch_size = settings.batch_size or (tuning.even_batch_size(images) if is_cpu_recipe else tuning.BATCH_SIZE)
        steps_an_epoch = math.ceil(images / batch_size)
        epochs = settings.epochs
        if epochs is None:
            epochs = _epochs(settings, steps_an_epoch, is_pretrained, is_cpu_recipe)
        augment = self.default_augment(graft.preprocessing)
        defaults: dict[str, object] = {"augment": augment, "batch_size": batch_size, "epochs": epochs}
        frozen, stages = None, len(tuning.stages_of(graft.module))
        if is_cpu_recipe and epochs:
            defaults["validate_every"] = 1 if settings.patience else max(2, math.ceil(epochs / 4))
            defaults["optim.warmup"] = tuning.warmup_for(settings.optim, epochs * steps_an_epoch)
            if request.given.isdisjoint(_FREEZING):
                defaults["model.freeze_stages"] = frozen = tuning.stages_to_freeze(graft.module, 1 / 6)
            if self.starts_small and settings.image_size is None:
                defaults["early_size"] = _smaller_size(graft)
        elif is_pretrained and not is_cpu_recipe and stages > 1:
            # The stem, which is the most general part, ends with a tenth of the head's rate.
            defaults["optim.layer_decay"] = round(0.1 ** (1 / stages), 2)
        if not is_pretrained:
            return defaults | {"optim.lr": 2e-2 if is_sgd(settings.optim) else 1e-3}
        is_long = epochs * steps_an_epoch >= _FEWEST_BOOSTED_STEPS
        is_boosted = frozen is not None and is_long and settings.optim.lr is None and not is_sgd(settings.optim)
        defaults["optim.lr"] = tuning.rate_for(settings.optim, graft.module, is_boosted=is_boosted)
        return defaults | ({"optim.lr_scales": tuning.head_scales(graft.module, is_boosted=True)} if is_boosted else {})


def _ladder(request: Request, graft: Graft) -> list[str] | None:
    """The stages that the run may climb, or None for one schedule."""
    settings = request.settings
    is_set = {name: attrgetter(name)(settings) not in (None, [], {}) for name in _OF_A_FINE_TUNE}
    if settings.stages:
        refused = [name for name in _OF_ONE_SCHEDULE if is_set[name]]
        refused += ["model.fit_head=false"] * (settings.model.fit_head is False) + ["epochs=0"] * (settings.epochs == 0)
        refused += ["a module that is given as an instance"] * graft.is_live
        refused += ["optim.loss"] * bool(settings.optim.loss)
        if refused:
            raise ConfigError(f"stages and {refused[0]} do not go together. Leave out one of them, or set stages=null.")
        if not _has_linear_head(graft):
            raise ConfigError(f"{graft.name} has no linear head with a bias, which stages need. Set stages=null.")
        return list(settings.stages)
    is_refused = "stages" in request.given or settings.model.fit_head is False or settings.preset == "full"
    asks_for_more = any(is_set.values()) or "model.freeze_stages" in request.given or settings.augment == []
    # Its heads are solved anew, and under their own loss.
    asks_for_more |= graft.is_live or graft.known is not None or bool(settings.optim.loss or settings.optim.schedule)
    if is_refused or asks_for_more or not (graft.plan or settings.preset == "probe") or not _has_linear_head(graft):
        return None
    if settings.preset == "probe":
        return list(STAGES[:1])
    is_sized = "image_size" in request.given or not {"image_size", "img_size"}.isdisjoint(settings.model.options)
    left_out = {"resolution": is_sized, "last_blocks": tuning.stages_to_freeze(graft.module, 0) is None}
    return [stage for stage in STAGES if not left_out.get(stage)]


def _has_linear_head(graft: Graft) -> bool:
    example = Framing(graft.preprocessing, channels=len(graft.preprocessing.mean)).example("cpu")
    scores = ScoresAlone(graft.module)
    try:
        with blaming_the_size(graft.name, example):
            head = find_linear_head(graft.module, lambda images: scores(images)[0], example)
    except (ModelError, AttributeError):  # What is wrong with the model is said once it is prepared for training.
        return False
    return head is not None and head.has_bias


def _is_cpu_recipe(settings: Config, world: World) -> bool:
    """On a CPU, the default spends its arithmetic only where it buys the most accuracy."""
    return world.device.type == "cpu" and settings.preset != "full"


def _epochs(settings: Config, steps_an_epoch: int, is_pretrained: bool, is_cpu_recipe: bool) -> int:
    if settings.preset == "probe":
        return 0
    if is_cpu_recipe:
        # The default model's features are already general, and need less of a change.
        budget = (20, 1, 8) if settings.model.name == MODEL else (40, 2, 8)
    elif is_pretrained:
        budget = (400, 10, 30) if settings.preset == "full" else (200, 3, 20)
    else:
        budget = 100, 10, 30
    return tuning.epochs_for(steps_an_epoch, *budget)


def _smaller_size(graft: Graft) -> int | None:
    """Half the pixels, if the model can take that. Random crops enlarge their subject by about as much."""
    height, width = graft.preprocessing.size
    side = 32 * round(height / math.sqrt(2) / 32)
    if height != width or side < 128:
        return None
    try:
        require_size(graft.module, graft.name, len(graft.preprocessing.mean), (side, side))
    except ModelError:
        return None
    return side
