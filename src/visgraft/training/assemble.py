"""Builds the parts of a run from its settings. Every mistake in them shows here, before anything is written."""

from functools import partial
from typing import Any

import torch

from visgraft.augment import Pipeline
from visgraft.augment.declared import build_ops
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.loading.loader import Loader
from visgraft.models.build import Graft, graft_detector, graft_model
from visgraft.models.spec import ModelSpec
from visgraft.models.trial import blaming_the_size
from visgraft.runs.tensorboard import require_tensorboard
from visgraft.tasks.classify import Classification, class_weights
from visgraft.tasks.detect import Detection
from visgraft.tasks.placement import place
from visgraft.tasks.task import Task
from visgraft.training.freezing import FreezeSchedule
from visgraft.training.head_fit import fit_head, fittable_head
from visgraft.training.inputs import Inputs
from visgraft.training.loop import Loop
from visgraft.training.stepper import Stepper

_LOAD_OPTIONS = {"weights_ema": "ema", "checksum": "checksum", "rename": "rename", "skip": "skip"}


def graft(config: Config, weights: Any, inputs: Inputs, trust_code: bool) -> Graft:
    """The model with its starting weights. `weights` stands in for `model.weights` when it is a live mapping."""
    settings = config.model
    source = weights if weights is not None else settings.weights or settings.pretrained
    options = {name: value for field, name in _LOAD_OPTIONS.items() if (value := getattr(settings, field))}
    if settings.keep_classes is not None:
        options["keep_classes"] = settings.keep_classes
    if options and source is False:
        raise ConfigError(f"the option {min(options)} is for loading weights, but model.pretrained is false.")
    options |= {
        "weights": source,
        "image_size": config.image_size,
        "options": settings.options,
        "trust_code": trust_code,
    }
    assert settings.name is not None
    if inputs.has_boxes:
        return graft_detector(settings.name, classes=inputs.train.classes, **options)
    return graft_model(settings.name, num_classes=len(inputs.train.classes), **options)


def assemble(config: Config, grafted: Graft, inputs: Inputs, world: World) -> Loop:
    """`config` must be resolved."""
    model = grafted.module
    assert config.epochs is not None
    assert config.batch_size is not None
    task = _task(config, grafted, inputs, layout=place(model, world.device))
    freezing = FreezeSchedule(model, config.model)

    loader = partial(
        Loader, seed=world.seed, workers=config.workers, cache=config.data.cache, rank=world.rank,
        world_size=world.size, pin_memory=world.device.type == "cuda",
    )  # fmt: skip
    budgets = _cache_budgets(config, inputs)
    train_loader = loader(
        inputs.train, _augmentation(config, task), config.batch_size, drop_last=config.drop_last,
        cache_bytes=budgets[0], group_by_aspect=inputs.has_boxes, device=world.device if config.data.offload else "cpu",
    )  # fmt: skip
    early_task = task
    if config.early_size is not None:
        if not isinstance(task, Classification):
            raise ConfigError("early_size is for classification, but the data has boxes. Leave it out.")
        early_task = task.at_size(config.early_size)
    early_loader = train_loader.with_pipeline(_augmentation(config, early_task))
    # Accumulation is for batches that do not fit in memory, so evaluation keeps to the same pieces.
    piece = -(-config.batch_size // config.optim.accumulate)
    val_loader = loader(inputs.val, task.evaluation_pipeline(), piece, shuffle=False, cache_bytes=budgets[1])
    examples = (_first_image(each) for each in (early_loader, train_loader, val_loader))
    for example in {example.shape: example for example in examples}.values():
        with torch.no_grad(), blaming_the_size(grafted.name, example):
            task.outputs(model.eval(), example.to(world.device))
    if config.tensorboard:
        require_tensorboard()

    stepper = Stepper(model, task, config, world, config.epochs * len(train_loader))
    fit = None
    if config.model.fit_head and isinstance(early_task, Classification):
        if head := fittable_head(model, early_task, world.device):
            fit = partial(fit_head, model, head, early_task, inputs.train, world, piece, config.workers)
        elif config.epochs:
            log.info("The model has no single, trainable linear head to fit first, so fine-tuning starts at once.")
        else:
            raise ConfigError(
                f"{config.model.name} has no head to fit, and there are no epochs, so nothing would be trained. "
                "Fitting needs one linear layer that gives the scores and is not frozen. Give --epochs."
            )
    return Loop(config, world, task, stepper, freezing, train_loader, early_loader, val_loader, fit)


def _augmentation(config: Config, task: Task) -> Pipeline:
    return task.training_pipeline(build_ops(config.augment or [], task.op_defaults()))


def _first_image(loader: Loader) -> torch.Tensor:
    """A batch of one, as the model will get it."""
    blank_labels = torch.zeros(1, len(loader.dataset.classes))
    return loader.pipeline([loader.dataset.image(0, loader.min_side)], labels=blank_labels)[0]


def _task(config: Config, grafted: Graft, inputs: Inputs, layout: str) -> Task:
    spec = ModelSpec(
        model=grafted.name, options=grafted.options, task="detect" if inputs.has_boxes else "classify",
        classes=inputs.train.classes, preprocessing=grafted.preprocessing,
    )  # fmt: skip
    if inputs.has_boxes:
        return Detection(spec, grafted.module, layout=layout)
    assert inputs.train.labels is not None
    weights = class_weights(inputs.train.labels, len(spec.classes), config.optim.class_weights)
    return Classification(
        spec, layout=layout, label_smoothing=config.optim.label_smoothing or 0.0, class_weights=weights
    )


def _cache_budgets(config: Config, inputs: Inputs) -> list[int | None]:
    """The user's budget, shared between training and validation by their sizes."""
    gib, counts = config.data.cache_gib, inputs.counts.values()
    return [None if gib is None else int(gib * 2**30 * count / sum(counts)) for count in counts]
