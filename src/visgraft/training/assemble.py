"""Builds the parts of a run from its settings. Every mistake in them shows here, before anything is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.devices import has_bf16_cpu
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
from visgraft.tasks.tuning import BATCH_SIZE
from visgraft.training.inputs import Inputs
from visgraft.training.losses import named_loss
from visgraft.weights.plan import WeightPlan

Ops = Sequence[str | Mapping[str, object]]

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


def use_bf16(settings: Config, world: World) -> None:
    if settings.cpu_bf16 and settings.precision == "auto" and world.device.type == "cpu":
        # Ranks must agree, and their machines may differ.
        world.precision = "fp32" if world.any(not has_bf16_cpu()) else "bf16"


def spec_of(grafted: Graft, inputs: Inputs) -> ModelSpec:
    return ModelSpec(
        model=grafted.name, options=grafted.options, task=inputs.task.name, classes=inputs.train.classes,
        preprocessing=grafted.preprocessing, pixel_rules=inputs.train.pixel_rules, license=grafted.license,
    )  # fmt: skip


def prepared(spec: ModelSpec, model: nn.Module, config: Config, inputs: Inputs, world: World) -> Objective[Any]:
    """Moves `model` to the device, tries it on an image, and gives what trains it."""
    objective = inputs.task.objective(spec, model, inputs.task.framing(spec, model, place(model, world.device)))
    loader = Loaders(config, inputs, world).in_order(inputs.val, objective.training_framing, "off")
    require_fit(model, objective, [loader], world)
    objective.own, objective.named_loss = inputs.own, named_loss(config.optim, inputs.task)
    objective.prepare(model, config, inputs.train)
    if config.tensorboard:
        require_tensorboard()
    return objective


def require_fit(model: nn.Module, objective: Objective[Any], loaders: Sequence[Loader], world: World) -> None:
    """Raise unless the model takes what these loaders give."""
    for example in {each.images.shape: each for each in map(_first_image, loaders)}.values():
        with torch.no_grad(), blaming_the_size(objective.spec.model, example.images):
            objective.outputs(model.eval(), example.to(world.device))


@dataclass(frozen=True)
class Loaders:
    """Makes the loaders of a run, for its data or a part of it."""

    config: Config
    inputs: Inputs
    world: World

    def training(self, dataset: Dataset, framing: Framing) -> Loader:
        config, device = self.config, self.world.device if self.config.data.offload else "cpu"
        options = {
            "drop_last": config.drop_last,
            "group_by_aspect": framing.pads,
            "pad": framing.pads,
            "device": device,
        }
        loader = self._loader(dataset, framing, config.augment or (), 1, config.data.cache, **options)
        if self.inputs.epoch_length and dataset is self.inputs.train:
            loader.sampler.set_epoch_length(self.inputs.epoch_length)
        return loader

    def in_order(self, dataset: Dataset, framing: Framing, cache: str | None = None) -> Loader:
        # Accumulation is for batches that do not fit in memory, so evaluation keeps to the same pieces.
        pieces, cache = self.config.optim.accumulate, cache or self.config.data.cache
        return self._loader(dataset, framing, (), pieces, cache, shuffle=False, pad=self.inputs.task.is_dense)

    def _loader(self, dataset: Dataset, framing: Framing, ops: Ops, pieces: int, cache: str, **options: Any) -> Loader:
        config, world, gib = self.config, self.world, self.config.data.cache_gib
        # The user's budget is shared between the datasets by their sizes.
        budget = None if gib is None else int(gib * 2**30 * len(dataset) / sum(self.inputs.counts.values()))
        return Loader(
            dataset, framing.pipeline(ops), -(-(config.batch_size or BATCH_SIZE) // pieces), world.seed,
            workers=config.workers, cache=cache, cache_bytes=budget, rank=world.rank, world_size=world.size,
            pin_memory=world.device.type == "cuda", **options,
        )  # fmt: skip


def _first_image(loader: Loader) -> Batch:
    """A batch of one, as the model will get it."""
    blank_labels = torch.zeros(1, len(loader.dataset.classes))
    images = loader.pipeline([loader.dataset.image(0, loader.min_side)], labels=blank_labels)[0]
    return Batch(images, None, [loader.dataset.key(0)], torch.tensor([images.shape[2:]]))
