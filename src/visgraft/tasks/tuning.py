"""What to train in a pretrained model, for how long and how fast. docs/recipe.md gives the reasons."""

import math
import statistics
from collections.abc import Mapping

from torch import nn

from visgraft.config.request import with_values
from visgraft.config.schema import Config, OptimSettings
from visgraft.core.errors import ModelError
from visgraft.core.modules import plain_name, unwrap
from visgraft.models.head import head_names
from visgraft.models.stages import list_stages
from visgraft.tasks.optimizers import is_sgd

BATCH_SIZE = 32
# Adam moves each weight by about the learning rate a step, and checkpoints differ tenfold in the size of their weights.
_STEP_OVER_WEIGHT = 0.003
# The last stages alone can take longer steps, since no later layer depends on what they learnt before.
_LAST_STAGES_BOOST = 3
# The head must keep up with the features that change under it. This is over the rate without that boost.
_HEAD_RATE = 15.0
# Adam's first steps move every weight at the full rate, whatever its gradient, and a short run cannot recover.
_FEWEST_WARMUP_STEPS = 2
# The steps that a stage aims at, and its fewest and most epochs. An accelerator takes a multiple of each.
_BUDGETS = {"last_blocks": (100, 2, 15), "all_layers": (140, 2, 10)}
_ON_AN_ACCELERATOR = 3
# Of the epochs and of the rate of the stage that the last one goes on from.
_LAST_EPOCHS, _LAST_RATE = 0.5, 0.6


def stage_settings(name: str, settings: Config, model: nn.Module, images: int, on_cpu: bool) -> dict[str, object]:
    """For a stage of the ladder that trains on that many images, by dotted name. The user's own values hold."""
    batch_size = settings.batch_size or (even_batch_size(images) if on_cpu else BATCH_SIZE)
    budget = (each * (1 if on_cpu else _ON_AN_ACCELERATOR) for each in _BUDGETS[name])
    epochs = settings.epochs or epochs_for(math.ceil(images / batch_size), *budget)
    frozen = frozen_for_last_blocks(model) if name == "last_blocks" else None
    rate = settings.optim.lr or rate_for(settings.optim, model, is_boosted=frozen is not None)
    scales = {} if settings.optim.lr or is_sgd(settings.optim) else head_scales(model, is_boosted=frozen is not None)
    return {
        "batch_size": batch_size, "epochs": epochs, "model.freeze_stages": frozen, "optim.lr": rate,
        "optim.lr_scales": settings.optim.lr_scales or scales,
        "optim.warmup": warmup_for(settings.optim, epochs * math.ceil(images / batch_size)),
        "validate_every": 1 if settings.patience else epochs,
    }  # fmt: skip


def last_stage_settings(settings: Config, before: Mapping[str, object], images: int) -> dict[str, object]:
    """For going on with all images from the stage that did best, which had changed the run's settings by `before`."""
    earlier = with_values(settings, before)
    assert earlier.epochs and earlier.optim.lr
    batch_size, epochs = settings.batch_size or even_batch_size(images), max(1, round(earlier.epochs * _LAST_EPOCHS))
    return {
        **before, "batch_size": batch_size, "epochs": epochs, "optim.lr": earlier.optim.lr * _LAST_RATE,
        "optim.warmup": warmup_for(settings.optim, epochs * math.ceil(images / batch_size)),
    }  # fmt: skip


def epochs_for(steps_an_epoch: int, steps: int, fewest: int, most: int) -> int:
    """Enough epochs for a number of steps, within bounds."""
    return min(max(math.ceil(steps / steps_an_epoch), fewest), most)


def even_batch_size(images: int) -> int:
    """The largest size whose last batch is half full. A step on a few images is noise that a short run cannot undo."""
    sizes = range(BATCH_SIZE, BATCH_SIZE // 2, -1)
    return next((size for size in sizes if images <= size or not 0 < images % size < size / 2), BATCH_SIZE)


def warmup_for(optim: OptimSettings, steps: int) -> float:
    """A share that is not the default is the user's."""
    is_given = optim.warmup != OptimSettings().warmup
    return optim.warmup if is_given else min(max(round(_FEWEST_WARMUP_STEPS / steps, 2), optim.warmup), 0.5)


def stages_of(model: nn.Module) -> list[list[str]]:
    try:
        return list_stages(model)
    except ModelError:
        return []


def stages_to_freeze(model: nn.Module, trained_share: float) -> int | None:
    """All but that share. Stages can be as small as one norm layer, so a tenth of the weights must remain too."""
    if len(stages := stages_of(model)) <= 2:
        return None
    counts = {plain_name(name): tensor.numel() for name, tensor in unwrap(model).named_parameters()}
    sizes = [sum(counts[name] for name in stage) for stage in stages]
    first_trained = len(stages) - max(1, round(len(stages) * trained_share))
    while first_trained > 1 and sum(sizes[first_trained:]) < sum(sizes) / 10:
        first_trained -= 1
    return first_trained - 1


def frozen_for_last_blocks(model: nn.Module) -> int | None:
    return stages_to_freeze(model, 1 / 4)


def head_scales(model: nn.Module, *, is_boosted: bool) -> dict[str, float]:
    return dict.fromkeys(head_names(model), _HEAD_RATE / (_LAST_STAGES_BOOST if is_boosted else 1))


def rate_for(optim: OptimSettings, model: nn.Module, *, is_boosted: bool) -> float:
    """The peak learning rate. `is_boosted` is for training the last stages alone."""
    if is_sgd(optim):
        return 2e-3
    matrices = [tensor for tensor in model.parameters() if tensor.ndim > 1 and tensor.numel() > 1]
    spreads = [tensor.detach().float().std().item() for tensor in matrices[len(matrices) // 2 :]]
    typical = statistics.median(spreads or [1])
    rate = min(max(_STEP_OVER_WEIGHT * typical, 2e-5), 1e-3) if math.isfinite(typical) else 1e-4
    return float(f"{(_LAST_STAGES_BOOST if is_boosted else 1) * rate:.0e}")
