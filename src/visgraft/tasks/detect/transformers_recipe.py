"""The recipe for a detector from transformers. docs/transformers-detectors.md gives the reasons."""

from torch import nn

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.models.detector_head import class_tensors
from visgraft.tasks import optimizers, tuning
from visgraft.tasks.dense_recipe import BACKBONE
from visgraft.tasks.framing import ONE_SIDE

AUGMENT = ("HorizontalFlip",)
EPOCHS = 4
# On a CPU, the model's own 800 pixels would turn minutes into hours.
CPU_IMAGE_SIZE = 480
_HEAD_RATE, _HEAD_BUDGET = 3e-3, (2000, 3, 10)
# Or Adam would turn the faint gradient of a class that the images lack into full steps, and unlearn it.
_HEAD_EPS = 1e-3


def with_size(request: Request, world: World) -> Request:
    if isinstance(request.settings.image_size, list):
        raise ConfigError(ONE_SIDE)
    if request.settings.tile_size:
        raise ConfigError("tile_size is for our own detector. Leave it out, or give --model a backbone.")
    return request.with_defaults({"image_size": CPU_IMAGE_SIZE if world.device.type == "cpu" else None})


def common_settings(settings: Config, world: World) -> dict[str, object]:
    return {
        # A detector learns from steps more than from images, so batches are small.
        "batch_size": max(2, world.size),
        "model.fit_head": False,
        "model.batchnorm": "hold" if _is_pretrained(settings) else "update",
        "optim.weight_decay": optimizers.weight_decay_for(settings.optim, 1e-4),
        "optim.label_smoothing": 0.0,
        "optim.clip": None if optimizers.is_sgd(settings.optim) else 0.1,
        "optim.warmup": 0.05,
    }


def fine_tune_settings(settings: Config, model: nn.Module) -> dict[str, object]:
    is_pretrained, is_sgd = _is_pretrained(settings), optimizers.is_sgd(settings.optim)
    names = [name for name, _ in model.named_parameters()]
    # Adam moves each weight by about the learning rate a step, which would take a new head thousands of steps.
    scales = {name.rpartition(".")[0]: 20.0 for name in class_tensors(names) if is_pretrained and not is_sgd}
    has_trained_backbone = is_pretrained and any(BACKBONE in name.split(".") for name in names)
    return {
        "augment": list(AUGMENT),
        "model.freeze": [BACKBONE] if has_trained_backbone and settings.model.freeze_stages is None else [],
        "optim.lr": 1e-4 * (20 if is_sgd else 1),
        "optim.lr_scales": scales | ({BACKBONE: 0.1} if has_trained_backbone else {}),
    }


def head_stage(settings: Config, images: int) -> tuple[dict[str, object], int]:
    """Only the class layer runs on cached queries, so nothing else needs to be frozen."""
    own: dict[str, object] = {
        "augment": [],
        "optim.lr": _HEAD_RATE,
        "optim.lr_scales": {},
        "optim.ema": None,
        "batch_size": 4,
    }
    if settings.optim.name == "adamw":
        own["optim.options"] = {"eps": _HEAD_EPS} | settings.optim.options
    return own, images * tuning.epochs_for(images, *_HEAD_BUDGET)


def _is_pretrained(settings: Config) -> bool:
    return settings.model.pretrained or settings.model.weights is not None
