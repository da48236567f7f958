"""The recipe for our own heads on a backbone's feature maps. docs/dense.md gives the reasons."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Sequence
from operator import attrgetter

from torch import nn

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft
from visgraft.models.dense.graft import graft_dense
from visgraft.models.resolving import describe_model
from visgraft.tasks import tuning
from visgraft.tasks.figures import Metrics
from visgraft.tasks.input_shape import sampled_sizes, typical_aspect
from visgraft.tasks.optimizers import is_sgd, weight_decay_for
from visgraft.tasks.score_recipe import MODEL, MODEL_FROM_SCRATCH, WEIGHTS
from visgraft.tasks.task import GraftOptions, Recipe

Size = tuple[int, int]

STAGES = ("head", "all_layers")
BACKBONE = "backbone"
SMALLEST_SIDE = 224
_BATCH_SIZE, _FEW_IMAGES = 4, 200
_FINE_TUNE_RATE, _TUNING_RATE = 7.5e-3, 3e-3
# The images that a stage aims to show, and its fewest and most epochs.
_HEAD_BUDGET, _FINE_TUNE_BUDGET = (700, 4, 60), (4000, 3, 40)
# The pixels that the first round of tuning shows the backbone.
_TUNING_PIXELS, _MOST_TUNING_EPOCHS = 80e6, 10
_ON_AN_ACCELERATOR = 4
_OF_ONE_SCHEDULE = ("model.freeze", "model.unfreeze", "model.freeze_stages")
# Whoever gives one of these expects a fine-tune, which the ladder might never come to.
_OF_A_FINE_TUNE = ("epochs", "optim.lr", "augment", "optim.lr_scales", *_OF_ONE_SCHEDULE)
# No op flips or shifts a hue, since either may be what tells two classes apart.
WARP = {"name": "RandomAffine", "degrees": 0, "translate": [0.1, 0.1], "scale": [0.75, 1.3], "fill": 114}
JITTER = {"name": "ColorJitter", "brightness": 0.2, "contrast": 0.2}


class DenseRecipe(Recipe):
    """`good_enough` has words for what is `reached`, and the figure from which a CPU leaves the backbone frozen.

    From the figure `well_learnt` on, the head gets no second round.
    """

    good_enough: tuple[str, float]
    well_learnt: float
    head_rate: float
    augment: Sequence[str | dict[str, object]] = (WARP, JITTER)
    unusable: Sequence[str] = (
        "preset", "early_size", "model.fit_head", "model.own_head", "optim.label_smoothing", "optim.class_weights",
        "framing",
    )  # fmt: skip

    @abstractmethod
    def sizes(self, request: Request, train: Dataset, on_cpu: bool) -> dict[str, object]:
        """The `image_size` for the data, and any `tile_size`."""

    @abstractmethod
    def reached(self, figures: Metrics) -> float:
        """What `good_enough` and `well_learnt` are compared with."""

    def choose_model(self, request: Request, train: Dataset, world: World, has_own_weights: bool) -> Request:
        model = request.settings.model
        if model.name is None and model.pretrained:
            request = request.with_defaults(
                {"model.name": MODEL, "model.weights": None if has_own_weights else WEIGHTS}
            )
        request = request.with_defaults({"model.name": request.settings.model.name or MODEL_FROM_SCRATCH})
        if stored := _stored_sizes(request):
            return request.with_defaults(stored)
        return request.with_defaults(self.sizes(request, train, world.device.type == "cpu"))

    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        assert settings.model.name and settings.task and settings.image_size
        tile = both_sides(settings.tile_size) if settings.tile_size else None
        sizes = {"image_size": both_sides(settings.image_size), "tile_size": tile}
        return graft_dense(settings.model.name, task=settings.task, classes=classes, **{**options, **sizes})

    def fill(self, request: Request, graft: Graft, train: Dataset, world: World) -> Request:
        settings, is_pretrained = request.settings, graft.is_pretrained
        if "image_size" in request.given and both_sides(settings.image_size or 0) != graft.preprocessing.size:
            log.info("The input is %dx%d, the nearest size that the model's maps cover.", *graft.preprocessing.size)
        request = request.with_defaults({
            "image_size": graft.options["image_size"],
            "tile_size": graft.options.get("tile_size"),
            "cpu_bf16": is_pretrained,
            "batch_size": self.batch_size(len(train), world),
            "model.fit_head": False,
            "model.batchnorm": "hold" if is_pretrained else "update",
            "optim.name": "muon",
            "optim.clip": 1.0,
        })  # fmt: skip
        settings = request.settings
        request = request.with_defaults({"optim.weight_decay": weight_decay_for(settings.optim, 0.05)})
        if stages := self.stages(request, is_pretrained):
            return request.with_defaults({"stages": stages})
        assert request.settings.batch_size
        batch_size, on_cpu = request.settings.batch_size, world.device.type == "cpu"
        epochs = _epochs(len(train), _FINE_TUNE_BUDGET, on_cpu) if settings.epochs is None else settings.epochs
        return request.with_defaults({
            "epochs": epochs, "augment": list(self.augment),
            "validate_every": 1 if settings.patience else max(1, epochs // 4),
            **_rates(settings, graft.module if is_pretrained and not graft.is_live else None, _FINE_TUNE_RATE),
            "optim.warmup": tuning.warmup_for(settings.optim, max(epochs, 1) * math.ceil(len(train) / batch_size)),
        })  # fmt: skip

    def batch_size(self, images: int, world: World) -> int:
        """A short run gains more from steps than from smooth gradients."""
        is_large = world.device.type != "cpu" and images > _FEW_IMAGES
        return max(_BATCH_SIZE * (1 + is_large), world.size)

    def stages(self, request: Request, is_pretrained: bool) -> list[str] | None:
        """Those that the run may climb, or None for one schedule."""
        settings = request.settings
        is_set = {name: attrgetter(name)(settings) not in (None, [], {}) for name in _OF_A_FINE_TUNE}
        if not settings.stages:
            asks_for_more = any(is_set.values()) or "stages" in request.given or settings.augment == []
            return list(STAGES) if is_pretrained and not asks_for_more else None
        if others := [stage for stage in settings.stages if stage not in STAGES]:
            raise ConfigError(f"the task {settings.task} has no stage {others[0]}. Use {' and '.join(STAGES)}.")
        if refused := [name for name in _OF_ONE_SCHEDULE if is_set[name]] + ["epochs=0"] * (settings.epochs == 0):
            raise ConfigError(f"stages and {refused[0]} do not go together. Leave out one of them, or set stages=null.")
        return list(settings.stages)

    def head_stage(
        self, settings: Config, model: nn.Module, images: int, on_cpu: bool
    ) -> tuple[dict[str, object], int]:
        """The settings, by dotted name, for training from cached features, and how many images that shows."""
        rate = self.head_rate * (10 if is_sgd(settings.optim) else 1)
        own = {"model.freeze": [BACKBONE], "augment": [], "optim.lr": rate, "optim.lr_scales": {}, "optim.ema": None}
        return own, images * _epochs(images, _HEAD_BUDGET, on_cpu)

    def tuning_stage(
        self, settings: Config, model: nn.Module, images: int, on_cpu: bool
    ) -> tuple[dict[str, object], int]:
        """The same for the first round that trains every layer."""
        pixels = math.prod(both_sides(settings.tile_size or settings.image_size or SMALLEST_SIDE))
        budget = _TUNING_PIXELS * (1 if on_cpu else _ON_AN_ACCELERATOR**2)
        own = {"augment": list(self.augment) if settings.augment is None else settings.augment}
        return own | _rates(settings, model, _TUNING_RATE), min(round(budget / pixels), _MOST_TUNING_EPOCHS * images)


def _stored_sizes(request: Request) -> dict[str, object]:
    """A head that goes on must see objects as large as it knows them."""
    settings = request.settings
    if {"image_size", "tile_size"} & request.given or not settings.model.pretrained or settings.model.weights:
        return {}
    earlier = describe_model(settings.model.name or "", own_weights=False, trust_code=True)
    if not (earlier.is_stored and earlier.task == settings.task):
        return {}
    return {"image_size": list(earlier.preprocessing["size"]), "tile_size": earlier.options.get("tile_size")}


def both_sides(size: int | Sequence[int]) -> Size:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def typical_side(train: Dataset) -> float:
    """That of a square with as many pixels as the median image."""
    return statistics.median([math.sqrt(height * width) for height, width in sampled_sizes(train)] or [SMALLEST_SIDE])


def shaped(side: float, train: Dataset) -> list[int]:
    """A height and a width in the images' typical shape, with as many pixels as a square of `side`."""
    stretch = math.sqrt(typical_aspect(train))
    return [round(side / stretch), round(side * stretch)]


def _epochs(images: int, budget: tuple[int, int, int], on_cpu: bool) -> int:
    shown, fewest, most = budget
    return tuning.epochs_for(images, shown * (1 if on_cpu else _ON_AN_ACCELERATOR), fewest, most)


def _rates(settings: Config, pretrained: nn.Module | None, rate: float) -> dict[str, object]:
    """`optim.lr` is that of the neck and head, and a pretrained backbone takes a share of it."""
    optim = settings.optim
    rate *= 10 if is_sgd(optim) else 1
    backbone = tuning.rate_for(optim, pretrained.get_submodule(BACKBONE), is_boosted=False) if pretrained else rate
    scales = {BACKBONE: float(f"{backbone / rate:.2g}")} if pretrained else {}
    return {"optim.lr": optim.lr or rate, "optim.lr_scales": optim.lr_scales or scales}
