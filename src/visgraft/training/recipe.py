"""Works out every setting that the user left open. A value that the user gave is never changed."""

from typing import Any

from visgraft.config.schema import Config
from visgraft.core.world import World
from visgraft.models.build import Graft

MODEL = "resnet18"
DEMO_IMAGE_SIZE = 96

# Photo sets are small and their subjects large, so crops are gentler than ImageNet's 8%.
_AUGMENT: list[str | dict[str, Any]] = [{"name": "RandomResizedCrop", "scale": [0.35, 1.0]}, {"name": "HorizontalFlip"}]


def resolve_model(config: Config, world: World) -> None:
    """Fill in what must be known before the model is built."""
    _fill(config.model, name=MODEL)
    _fill(config, image_size=DEMO_IMAGE_SIZE if config.data.path == "demo" else None)


def resolve(config: Config, grafted: Graft, world: World) -> Config:
    """A copy of `config` that says what the run will do."""
    config = config.model_copy(deep=True)
    model, optim = config.model, config.optim
    is_pretrained = model.pretrained or model.weights is not None
    is_sgd = optim.name.lower().endswith("sgd")
    height, width = grafted.preprocessing.size
    _fill(config, epochs=5, batch_size=32)
    _fill(optim, label_smoothing=0.1)
    _fill(config, seed=world.seed, augment=_AUGMENT, image_size=height if height == width else None)
    _fill(model, fit_head=is_pretrained and model.keep_classes is None)
    # New statistics would change the features under the head that was just fitted to them.
    _fill(model, batchnorm="hold" if is_pretrained else "update")
    _fill(optim, lr=(1e-4 if is_pretrained else 1e-3) * (20 if is_sgd else 1), weight_decay=1e-4 if is_sgd else 0.05)
    return config


def _fill(section: Any, **values: Any) -> None:
    for name, value in values.items():
        if getattr(section, name) is None:
            setattr(section, name, value)
