"""The default recipe for detection. docs/detection.md gives the reasons."""

from collections.abc import Sequence

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft, graft_detector
from visgraft.models.detector_head import class_tensors
from visgraft.models.detector_processors import read_processor, resized
from visgraft.models.spec import Preprocessing
from visgraft.tasks import optimizers
from visgraft.tasks.framing import ONE_SIDE
from visgraft.tasks.task import GraftOptions, Recipe

MODEL = "hf:facebook/detr-resnet-50"

# On a CPU, the model's own 800 pixels would turn minutes into hours.
_CPU_IMAGE_SIZE = 480
_BACKBONE = "backbone"


class DetectRecipe(Recipe):
    augment = ("HorizontalFlip",)
    unusable = (
        "preset", "early_size", "model.fit_head", "stages", "model.own_head", "optim.label_smoothing",
        "optim.class_weights",
        "framing",
    )  # fmt: skip

    def choose_model(self, request: Request, world: World, has_own_weights: bool) -> Request:
        if isinstance(request.settings.image_size, list):
            raise ConfigError(ONE_SIDE)
        side = _CPU_IMAGE_SIZE if world.device.type == "cpu" else None
        return request.with_defaults({"model.name": MODEL, "image_size": side})

    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        assert settings.model.name is not None
        return graft_detector(settings.model.name, classes=classes, **options)

    def preprocessing(self, request: Request, train: Dataset) -> Preprocessing:
        """DETR's, which spares fetching the detector."""
        assert not isinstance(request.settings.image_size, list)
        return resized(Preprocessing(**read_processor({}, "detr")), request.settings.image_size)

    def fill(self, request: Request, graft: Graft, train: Dataset, world: World) -> Request:
        model = request.settings.model
        is_pretrained = model.pretrained or model.weights is not None
        is_sgd = optimizers.is_sgd(request.settings.optim)
        names = [name for name, _ in graft.module.named_parameters()]
        # Adam moves each weight by about the learning rate a step, which would take a new head thousands of steps.
        scales = {name.rpartition(".")[0]: 20.0 for name in class_tensors(names) if is_pretrained and not is_sgd}
        has_trained_backbone = is_pretrained and any(_BACKBONE in name.split(".") for name in names)
        return request.with_defaults({
            "epochs": 4,
            # A detector learns from steps more than from images, so batches are small.
            "batch_size": max(2, world.size),
            "augment": list(self.augment),
            "validate_every": 4,
            "model.fit_head": False,
            "model.batchnorm": "hold" if is_pretrained else "update",
            "model.freeze": [_BACKBONE] if has_trained_backbone and model.freeze_stages is None else [],
            "optim.lr": 1e-4 * (20 if is_sgd else 1),
            "optim.lr_scales": scales | ({_BACKBONE: 0.1} if has_trained_backbone else {}),
            "optim.weight_decay": optimizers.weight_decay_for(request.settings.optim, 1e-4),
            "optim.label_smoothing": 0.0,
            "optim.clip": None if is_sgd else 0.1,
            "optim.warmup": 0.05,
        })  # fmt: skip
