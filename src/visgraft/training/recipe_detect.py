"""The default recipe for detection. docs/detection.md gives the reasons."""

from visgraft.config.schema import Config
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.models.build import Graft
from visgraft.models.detector_head import class_tensors
from visgraft.training.defaults import fill, replace_defaults

MODEL = "hf:facebook/detr-resnet-50"

# On a CPU, the model's own 800 pixels would turn minutes into hours.
_CPU_IMAGE_SIZE = 480
_BACKBONE = "backbone"


def resolve_model(config: Config, world: World) -> None:
    """Fill in what must be known before the model is built."""
    config.model.name = config.model.name or MODEL
    if config.image_size is None and world.device.type == "cpu":
        config.image_size = _CPU_IMAGE_SIZE


def resolve(config: Config, grafted: Graft, world: World) -> Config:
    """A copy of `config` that says what the run will do."""
    config = config.model_copy(deep=True)
    model, optim = config.model, config.optim
    for_classifiers = {
        "preset": config.preset != "default",
        "model.fit_head": model.fit_head,
        "optim.label_smoothing": optim.label_smoothing,
        "optim.class_weights": optim.class_weights not in (None, "none"),
    }
    if name := next(filter(for_classifiers.get, for_classifiers), None):
        raise ConfigError(f"{name} is for classification, but the data has boxes. Leave it out.")
    is_pretrained = model.pretrained or model.weights is not None
    is_sgd = optim.name.lower().endswith("sgd")
    # A detector learns from steps more than from images, so batches are small.
    fill(config, seed=world.seed, epochs=4, batch_size=max(2, world.size), augment=["HorizontalFlip"])
    fill(model, fit_head=False, batchnorm="hold" if is_pretrained else "update")
    fill(optim, lr=1e-4 * (20 if is_sgd else 1), weight_decay=1e-4, label_smoothing=0.0)
    replace_defaults(config, validate_every=4)
    replace_defaults(optim, clip=None if is_sgd else 0.1, warmup=0.05)
    names = [name for name, _ in grafted.module.named_parameters()]
    # Adam moves each weight by about the learning rate a step, which would take a new head thousands of steps.
    scales = {name.rpartition(".")[0]: 20.0 for name in class_tensors(names) if is_pretrained and not is_sgd}
    if is_pretrained and any(_BACKBONE in name.split(".") for name in names):
        scales[_BACKBONE] = 0.1
        if model.freeze_stages is None:
            replace_defaults(model, freeze=[_BACKBONE])
    replace_defaults(optim, lr_scales=scales)
    return config
