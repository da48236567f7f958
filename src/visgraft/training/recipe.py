"""The default recipe for classification, from the data's size, the model and the device. docs/training.md says why."""

import math
import statistics
from typing import Any

import numpy as np

from visgraft.config.schema import Config
from visgraft.core.errors import ModelError
from visgraft.core.modules import plain_name, unwrap
from visgraft.core.world import World
from visgraft.models.build import Graft
from visgraft.models.head import head_names
from visgraft.models.stages import list_stages
from visgraft.models.trial import require_size
from visgraft.training.defaults import fill, replace_defaults
from visgraft.training.inputs import Inputs

MODEL, WEIGHTS = "vit_small_patch14_dinov2", "hf:facebook/dinov2-small"
# A transformer learns little from a small set unless it starts from weights.
MODEL_FROM_SCRATCH = "resnet18"

_CPU_IMAGE_SIZE, _DEMO_IMAGE_SIZE = 112, 96
_BATCH_SIZE = 32
# Spelt out, so that a run's stored settings keep their meaning if the `default` preset of ops ever changes.
_AUGMENT: list[str | dict[str, Any]] = [{"name": "RandomResizedCrop", "scale": [0.35, 1.0]}, {"name": "HorizontalFlip"}]
# Adam moves each weight by about the learning rate a step, and checkpoints differ tenfold in the size of their weights.
_STEP_OVER_WEIGHT = 0.003
# The last stages alone can take longer steps, since no later layer depends on what they learnt before.
_LAST_STAGES_BOOST = 3
# The head must keep up with the features that change under it.
_HEAD_RATE = 5.0
# Adam's first steps move every weight at the full rate, whatever its gradient, and a short run cannot recover.
_FEWEST_WARMUP_STEPS, _FEWEST_BOOSTED_STEPS = 2, 20
# Past this ratio of the commonest class to the rarest, the rare ones need help.
_UNBALANCED = 5


def resolve_model(config: Config, world: World, has_own_weights: bool) -> None:
    """Fill in what must be known before the model is built."""
    model = config.model
    if model.name is None and not model.pretrained:
        model.name = MODEL_FROM_SCRATCH
    if model.name is None:
        fill(model, name=MODEL, weights=None if has_own_weights else WEIGHTS)
        fill(config, image_size=_CPU_IMAGE_SIZE if _is_frugal(config, world) else 224)
    elif config.data.path == "demo":
        fill(config, image_size=_DEMO_IMAGE_SIZE)


def resolve(config: Config, grafted: Graft, inputs: Inputs, world: World) -> Config:
    """A copy of `config` that says what the run will do."""
    config = config.model_copy(deep=True)
    model, optim = config.model, config.optim
    is_pretrained = grafted.plan is not None
    is_frugal = is_pretrained and _is_frugal(config, world)
    stages = _stages(grafted)

    fill(config, seed=world.seed, augment=_AUGMENT)
    fill(config, batch_size=_even_batch_size(len(inputs.train)) if is_frugal else _BATCH_SIZE)
    assert config.batch_size is not None
    steps_an_epoch = math.ceil(len(inputs.train) / config.batch_size)
    fill(config, epochs=_epochs(config, steps_an_epoch, is_pretrained, is_frugal))
    assert config.epochs is not None
    fill(model, fit_head=(is_pretrained and model.keep_classes is None) or config.preset == "probe")
    # New statistics would change the features under the head that was just fitted to them.
    fill(model, batchnorm="hold" if is_pretrained else "update")
    is_tail_alone = False
    if is_frugal and config.epochs:
        replace_defaults(config, validate_every=max(2, math.ceil(config.epochs / 4)))
        if len(stages) > 2 and not {"freeze", "unfreeze", "freeze_stages"} & model.model_fields_set:
            model.freeze_stages, is_tail_alone = _stages_to_freeze(grafted, stages), True
        if config.image_size is None:
            replace_defaults(config, early_size=_smaller_size(grafted))
    fill(config, early_epochs=config.epochs * 3 // 4 if config.early_size else 0)
    height, width = grafted.preprocessing.size
    fill(config, image_size=height if height == width else None)

    is_sgd = optim.name.lower().endswith("sgd")
    steps = config.epochs * steps_an_epoch
    is_boosted = is_tail_alone and optim.lr is None and not is_sgd and steps >= _FEWEST_BOOSTED_STEPS
    adam_rate = _rate_for(grafted, _LAST_STAGES_BOOST if is_boosted else 1) if is_pretrained else 1e-3
    if is_boosted:
        replace_defaults(optim, lr_scales=dict.fromkeys(head_names(grafted.module), _HEAD_RATE))
    if is_frugal and steps:
        replace_defaults(optim, warmup=min(max(round(_FEWEST_WARMUP_STEPS / steps, 2), optim.warmup), 0.5))
    fill(optim, lr=(2e-3 if is_pretrained else 2e-2) if is_sgd else adam_rate, weight_decay=1e-4 if is_sgd else 0.05)
    fill(optim, label_smoothing=0.1, class_weights="sqrt" if _is_unbalanced(inputs) else "none")
    if is_pretrained and not is_frugal and len(stages) > 1:
        # The stem, which is the most general part, ends with a tenth of the head's rate.
        replace_defaults(optim, layer_decay=round(0.1 ** (1 / len(stages)), 2))
    return config


def _is_frugal(config: Config, world: World) -> bool:
    """On a CPU, the default spends its arithmetic only where it buys the most accuracy."""
    return world.device.type == "cpu" and config.preset != "full"


def _even_batch_size(images: int) -> int:
    """The largest size whose last batch is half full. A step on a few images is noise that a short run cannot undo."""
    sizes = range(_BATCH_SIZE, _BATCH_SIZE // 2, -1)
    return next((size for size in sizes if images <= size or not 0 < images % size < size / 2), _BATCH_SIZE)


def _epochs(config: Config, steps_an_epoch: int, is_pretrained: bool, is_frugal: bool) -> int:
    """Enough epochs for a number of steps, within bounds."""
    if config.preset == "probe":
        return 0
    if is_frugal:
        # The default model's features are already general, and need less of a change.
        steps, fewest, most = (20, 1, 8) if config.model.name == MODEL else (40, 2, 8)
    elif is_pretrained:
        steps, fewest, most = (400, 10, 30) if config.preset == "full" else (200, 3, 20)
    else:
        steps, fewest, most = 100, 10, 30
    return min(max(math.ceil(steps / steps_an_epoch), fewest), most)


def _stages(grafted: Graft) -> list[list[str]]:
    try:
        return list_stages(grafted.module)
    except ModelError:
        return []


def _stages_to_freeze(grafted: Graft, stages: list[list[str]]) -> int:
    """All but the last sixth. Stages can be as small as one norm layer, so a tenth of the weights must remain too."""
    counts = {plain_name(name): tensor.numel() for name, tensor in unwrap(grafted.module).named_parameters()}
    sizes = [sum(counts[name] for name in stage) for stage in stages]
    first_trained = len(stages) - max(1, round(len(stages) / 6))
    while first_trained > 1 and sum(sizes[first_trained:]) < sum(sizes) / 10:
        first_trained -= 1
    return first_trained - 1


def _smaller_size(grafted: Graft) -> int | None:
    """Half the pixels, if the model can take that. Random crops enlarge their subject by about as much."""
    height, width = grafted.preprocessing.size
    side = 32 * round(height / math.sqrt(2) / 32)
    if height != width or side < 128:
        return None
    try:
        require_size(grafted.module, grafted.name, len(grafted.preprocessing.mean), side)
    except ModelError:
        return None
    return side


def _rate_for(grafted: Graft, boost: int) -> float:
    matrices = [tensor for tensor in grafted.module.parameters() if tensor.ndim > 1 and tensor.numel() > 1]
    typical = statistics.median(
        [tensor.detach().float().std().item() for tensor in matrices[len(matrices) // 2 :]] or [1]
    )
    rate = min(max(_STEP_OVER_WEIGHT * typical, 2e-5), 1e-3) if math.isfinite(typical) else 1e-4
    return float(f"{boost * rate:.0e}")


def _is_unbalanced(inputs: Inputs) -> bool:
    assert inputs.train.labels is not None
    counts = np.unique(inputs.train.labels, return_counts=True)[1]
    return bool(counts.max() > _UNBALANCED * counts.min())
