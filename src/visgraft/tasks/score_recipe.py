"""The recipe for models that give a row of scores, from the data's size, the model and the device.

docs/training.md gives the reasons.
"""

import math
import statistics
from collections.abc import Sequence
from functools import partial

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.errors import ModelError
from visgraft.core.modules import plain_name, unwrap
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft, graft_model
from visgraft.models.head import head_names
from visgraft.models.stages import list_stages
from visgraft.models.trial import require_size
from visgraft.tasks.input_shape import chosen_input, input_settings, stored_input
from visgraft.tasks.optimizers import is_sgd, weight_decay_for
from visgraft.tasks.task import GraftOptions, Recipe

MODEL, WEIGHTS = "vit_small_patch14_dinov2", "hf:facebook/dinov2-small"
# A transformer learns little from a small set unless it starts from weights.
MODEL_FROM_SCRATCH = "resnet18"

_CPU_IMAGE_SIZE, _DEMO_IMAGE_SIZE = 112, 96
_BATCH_SIZE = 32
# Adam moves each weight by about the learning rate a step, and checkpoints differ tenfold in the size of their weights.
_STEP_OVER_WEIGHT = 0.003
# The last stages alone can take longer steps, since no later layer depends on what they learnt before.
_LAST_STAGES_BOOST = 3
# The head must keep up with the features that change under it.
_HEAD_RATE = 5.0
# Adam's first steps move every weight at the full rate, whatever its gradient, and a short run cannot recover.
_FEWEST_WARMUP_STEPS, _FEWEST_BOOSTED_STEPS = 2, 20
_FREEZING = ("model.freeze", "model.unfreeze", "model.freeze_stages")


class ScoreRecipe(Recipe):
    """`starts_small` suits random crops, which enlarge their subject, and so lose little at a smaller size."""

    starts_small = False

    def choose_model(self, request: Request, world: World, has_own_weights: bool) -> Request:
        settings = request.settings
        if settings.model.name is None and settings.model.pretrained:
            side = _CPU_IMAGE_SIZE if _is_cpu_recipe(settings, world) else 224
            weights = None if has_own_weights else WEIGHTS
            return request.with_defaults({"model.name": MODEL, "model.weights": weights, "image_size": side})
        demo_size = _DEMO_IMAGE_SIZE if settings.data.path == "demo" else None
        return request.with_defaults({"model.name": MODEL_FROM_SCRATCH, "image_size": demo_size})

    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        assert settings.model.name is not None and settings.task is not None
        if blocks := settings.model.pooled_blocks:
            options = {**options, "options": {**settings.model.options, "pooled_blocks": blocks}}
        options = {"reframe": partial(stored_input, settings), **options}
        return graft_model(settings.model.name, num_classes=len(classes), task=settings.task, **options)

    def input_options(self, request: Request, train: Dataset) -> GraftOptions:
        return {"reframe": partial(chosen_input, request, train)}

    def fill(self, request: Request, graft: Graft, train: Dataset, world: World) -> Request:
        settings, is_pretrained = request.settings, graft.plan is not None
        is_cpu_recipe = is_pretrained and _is_cpu_recipe(settings, world)
        batch_size = settings.batch_size or (_even_batch_size(len(train)) if is_cpu_recipe else _BATCH_SIZE)
        steps_an_epoch = math.ceil(len(train) / batch_size)
        epochs = settings.epochs
        if epochs is None:
            epochs = _epochs(settings, steps_an_epoch, is_pretrained, is_cpu_recipe)
        defaults: dict[str, object] = {
            **input_settings(graft.preprocessing),
            "augment": self.default_augment(graft.preprocessing),
            "batch_size": batch_size,
            "epochs": epochs,
            "model.fit_head": (is_pretrained and settings.model.keep_classes is None) or settings.preset == "probe",
            # New statistics would change the features under the head that was just fitted to them.
            "model.batchnorm": "hold" if is_pretrained else "update",
        }
        stages = _stages(graft)
        if is_cpu_recipe and epochs:
            defaults["validate_every"] = max(2, math.ceil(epochs / 4))
            if len(stages) > 2 and request.given.isdisjoint(_FREEZING):
                defaults["model.freeze_stages"] = _stages_to_freeze(graft, stages)
            if self.starts_small and settings.image_size is None:
                defaults["early_size"] = _smaller_size(graft)
            warmup = max(round(_FEWEST_WARMUP_STEPS / (epochs * steps_an_epoch), 2), settings.optim.warmup)
            defaults["optim.warmup"] = min(warmup, 0.5)
        elif is_pretrained and not is_cpu_recipe and len(stages) > 1:
            # The stem, which is the most general part, ends with a tenth of the head's rate.
            defaults["optim.layer_decay"] = round(0.1 ** (1 / len(stages)), 2)
        may_boost = "model.freeze_stages" in defaults and epochs * steps_an_epoch >= _FEWEST_BOOSTED_STEPS
        request = request.with_defaults(defaults | _rates(settings, graft, may_boost))
        return request.with_defaults({"early_epochs": epochs * 3 // 4 if request.settings.early_size else 0})


def _is_cpu_recipe(settings: Config, world: World) -> bool:
    """On a CPU, the default spends its arithmetic only where it buys the most accuracy."""
    return world.device.type == "cpu" and settings.preset != "full"


def _rates(settings: Config, graft: Graft, may_boost: bool) -> dict[str, object]:
    is_pretrained, decay = graft.plan is not None, weight_decay_for(settings.optim, 0.05)
    if is_sgd(settings.optim):
        return {"optim.lr": 2e-3 if is_pretrained else 2e-2, "optim.weight_decay": decay}
    if may_boost and settings.optim.lr is None:
        rate, scales = _rate_for(graft, _LAST_STAGES_BOOST), dict.fromkeys(head_names(graft.module), _HEAD_RATE)
        return {"optim.lr": rate, "optim.lr_scales": scales, "optim.weight_decay": decay}
    return {"optim.lr": _rate_for(graft, 1) if is_pretrained else 1e-3, "optim.weight_decay": decay}


def _even_batch_size(images: int) -> int:
    """The largest size whose last batch is half full. A step on a few images is noise that a short run cannot undo."""
    sizes = range(_BATCH_SIZE, _BATCH_SIZE // 2, -1)
    return next((size for size in sizes if images <= size or not 0 < images % size < size / 2), _BATCH_SIZE)


def _epochs(settings: Config, steps_an_epoch: int, is_pretrained: bool, is_cpu_recipe: bool) -> int:
    """Enough epochs for a number of steps, within bounds."""
    if settings.preset == "probe":
        return 0
    if is_cpu_recipe:
        # The default model's features are already general, and need less of a change.
        steps, fewest, most = (20, 1, 8) if settings.model.name == MODEL else (40, 2, 8)
    elif is_pretrained:
        steps, fewest, most = (400, 10, 30) if settings.preset == "full" else (200, 3, 20)
    else:
        steps, fewest, most = 100, 10, 30
    return min(max(math.ceil(steps / steps_an_epoch), fewest), most)


def _stages(graft: Graft) -> list[list[str]]:
    try:
        return list_stages(graft.module)
    except ModelError:
        return []


def _stages_to_freeze(graft: Graft, stages: list[list[str]]) -> int:
    """All but the last sixth. Stages can be as small as one norm layer, so a tenth of the weights must remain too."""
    counts = {plain_name(name): tensor.numel() for name, tensor in unwrap(graft.module).named_parameters()}
    sizes = [sum(counts[name] for name in stage) for stage in stages]
    first_trained = len(stages) - max(1, round(len(stages) / 6))
    while first_trained > 1 and sum(sizes[first_trained:]) < sum(sizes) / 10:
        first_trained -= 1
    return first_trained - 1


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


def _rate_for(graft: Graft, boost: int) -> float:
    matrices = [tensor for tensor in graft.module.parameters() if tensor.ndim > 1 and tensor.numel() > 1]
    typical = statistics.median(
        [tensor.detach().float().std().item() for tensor in matrices[len(matrices) // 2 :]] or [1]
    )
    rate = min(max(_STEP_OVER_WEIGHT * typical, 2e-5), 1e-3) if math.isfinite(typical) else 1e-4
    return float(f"{boost * rate:.0e}")
