"""Builds the parts of a run from its settings. Every mistake in them shows here, before anything is written."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.console import log
from visgraft.core.errors import ConfigError
from visgraft.core.sample import Pixels
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.loading.loader import Loader
from visgraft.models.build import Graft
from visgraft.models.first_release import as_first_release
from visgraft.models.spec import ModelSpec
from visgraft.models.trial import blaming_the_size
from visgraft.runs.tensorboard import require_tensorboard
from visgraft.tasks.framing import Framing
from visgraft.tasks.placement import place
from visgraft.tasks.task import GraftOptions, Objective
from visgraft.training.best import Best
from visgraft.training.freezing import FreezeSchedule
from visgraft.training.head_fit import fit_head, manageable_part
from visgraft.training.inputs import Inputs
from visgraft.training.loop import Loaders, Loop
from visgraft.training.optimizers import schedule
from visgraft.training.stepper import Stepper
from visgraft.weights.plan import WeightPlan

_LOAD_OPTIONS = {"weights_ema": "ema", "checksum": "checksum", "rename": "rename", "skip": "skip"}
_EXAMPLES = 8


def graft(
    config: Config, weights: Any, inputs: Inputs, trust_code: bool, earlier: WeightPlan | None, chosen: GraftOptions
) -> Graft:
    """The model with its starting weights.

    `weights` stands in for `model.weights` when it is a live mapping. `earlier` is the plan of a run that goes on,
    and `chosen` holds the `input_options` of a new one.
    """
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
        "check": settings.check,
        "examples": partial(_examples, inputs.train),
        "earlier": earlier,
    }
    with as_first_release(inputs.train.pixel_rules.revision == 1):
        return inputs.task.recipe.graft(config, inputs.train.classes, {**options, **chosen})


def _examples(dataset: Dataset) -> list[Pixels]:
    return [dataset.image(index) for index in range(0, len(dataset), -(-len(dataset) // _EXAMPLES))]


def assemble(config: Config, grafted: Graft, inputs: Inputs, world: World) -> Loop:
    """`config` must be resolved."""
    model, task = grafted.module, inputs.task
    assert config.epochs is not None
    spec = ModelSpec(
        model=grafted.name, options=grafted.options, task=task.name, classes=inputs.train.classes,
        preprocessing=grafted.preprocessing, pixel_rules=inputs.train.pixel_rules, license=grafted.license,
    )  # fmt: skip
    framing = task.framing(spec, model, place(model, world.device))
    early_framing = framing if config.early_size is None else framing.at_side(config.early_size)
    objective = task.objective(spec, model, framing)
    freezing = FreezeSchedule(model, config.model)

    loaders = _loaders(config, inputs, framing, early_framing, world)
    examples = map(_first_image, (loaders.early, loaders.train, loaders.val))
    for example in {example.images.shape: example for example in examples}.values():
        with torch.no_grad(), blaming_the_size(grafted.name, example.images):
            objective.outputs(model.eval(), example.to(world.device))
    objective.prepare(model, config, inputs.train)
    if config.tensorboard:
        require_tensorboard()

    rates = partial(schedule, total=config.epochs * len(loaders.train), warmup=config.optim.warmup)
    stepper = Stepper(model, objective, config, world, rates)
    fit = _head_fit(config, model, objective, early_framing, loaders.plain, world) if config.model.fit_head else None
    best = Best(task.metrics[0] if config.final_model == "best" else None)
    return Loop(config, world, objective, task.metrics, stepper, freezing, loaders, fit, best)


def _loaders(config: Config, inputs: Inputs, framing: Framing, early_framing: Framing, world: World) -> Loaders:
    assert config.batch_size is not None
    loader = partial(
        Loader, seed=world.seed, workers=config.workers, cache=config.data.cache, rank=world.rank,
        world_size=world.size, pin_memory=world.device.type == "cuda", pad=framing.pads,
    )  # fmt: skip
    # The user's budget is shared between training and validation by their sizes.
    gib, counts = config.data.cache_gib, inputs.counts.values()
    budgets = [None if gib is None else int(gib * 2**30 * count / sum(counts)) for count in counts]
    train = loader(
        inputs.train, framing.pipeline(config.augment or ()), config.batch_size, drop_last=config.drop_last,
        cache_bytes=budgets[0], group_by_aspect=framing.pads, device=world.device if config.data.offload else "cpu",
    )  # fmt: skip
    if inputs.epoch_length:
        train.sampler.set_epoch_length(inputs.epoch_length)
    # Accumulation is for batches that do not fit in memory, so evaluation keeps to the same pieces.
    in_order = partial(loader, batch_size=-(-config.batch_size // config.optim.accumulate), shuffle=False)
    return Loaders(
        train=train,
        early=train.with_pipeline(early_framing.pipeline(config.augment or ())),
        val=in_order(inputs.val, framing.pipeline(), cache_bytes=budgets[1]),
        plain=lambda each: in_order(manageable_part(inputs.train, world.seed), each.pipeline(), cache="off"),
    )


def _first_image(loader: Loader) -> Batch:
    """A batch of one, as the model will get it."""
    blank_labels = torch.zeros(1, len(loader.dataset.classes))
    images = loader.pipeline([loader.dataset.image(0, loader.min_side)], labels=blank_labels)[0]
    return Batch(images, None, [loader.dataset.key(0)], torch.tensor([images.shape[2:]]))


def _head_fit(
    config: Config,
    model: nn.Module,
    objective: Objective[Any],
    framing: Framing,
    plain: Callable[[Framing], Loader],
    world: World,
) -> Callable[[], None] | None:
    if head := objective.head(model, framing.example(world.device)):
        return lambda: fit_head(model, head, objective, plain(framing), world)
    if not config.epochs:
        raise ConfigError(
            f"{config.model.name} has no head to fit, and there are no epochs, so nothing would be trained. "
            "Fitting needs one linear layer that gives the scores and is not frozen. Give --epochs."
        )
    log.info("The model has no single, trainable linear head to fit first, so fine-tuning starts at once.")
    return None
