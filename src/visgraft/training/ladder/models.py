"""The models of a ladder, each kept as the tensors in which it differs from the first."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from visgraft.config.schema import Config
from visgraft.core.errors import ModelError, WeightsError
from visgraft.core.world import World
from visgraft.models.build import Graft
from visgraft.models.input_sizes import size_multiple
from visgraft.models.providers import construct
from visgraft.models.spec import ModelSpec
from visgraft.models.trial import require_size
from visgraft.models.undrawn import Undrawn
from visgraft.runs.saved_model import SavedModel
from visgraft.tasks.framing import Framing
from visgraft.tasks.input_shape import sampled_sizes
from visgraft.tasks.linear_head import LinearHead
from visgraft.tasks.task import Objective
from visgraft.training.assemble import prepared, spec_of
from visgraft.training.inputs import Inputs

Size = tuple[int, int]
# Builds the run's first model again, for another input size.
Regraft = Callable[[Size], Graft]

# Images with this many times the input's side have detail to give. Below the other share, the input only enlarges them.
_LARGER, _SMALLER = 1.5, 0.8


@dataclass(frozen=True)
class Variant:
    """`metadata` is that of its `ModelSpec`, and `settled` is its objective's state. `step` is when it was made."""

    metadata: Mapping[str, str]
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    settled: Mapping[str, object] = field(default_factory=dict)
    step: int = 0

    @cached_property
    def spec(self) -> ModelSpec:
        spec = ModelSpec.from_metadata(self.metadata, "the checkpoint")
        assert spec is not None
        return spec

    @property
    def size(self) -> Size:
        return self.spec.preprocessing.size

    def at_size_of(self, other: "Variant") -> "Variant":
        """`other` is the first model at another size, so its tensors are those that depend on the size."""
        return replace(self, metadata=other.metadata, tensors={**self.tensors, **other.tensors})


@dataclass(frozen=True)
class Built:
    model: nn.Module
    objective: Objective[Any]

    @property
    def size(self) -> Size:
        return self.objective.spec.preprocessing.size

    def head(self, device: torch.device) -> LinearHead:
        head = self.objective.head(self.model, self.objective.framing.example(device))
        assert head is not None
        return head


@dataclass
class Models:
    """`first` holds the starting weights, so that no stage needs their source."""

    config: Config
    inputs: Inputs
    world: World
    first: Mapping[str, Tensor]

    def build(self, variant: Variant, reusing: nn.Module | None = None) -> Built:
        """On the device. `reusing` is a module of the variant's own shape, which has never trained."""
        spec = variant.spec
        with torch.random.fork_rng(devices=[]), Undrawn():
            torch.default_generator.manual_seed(self.world.seed)
            model = construct(spec.model, spec.options) if reusing is None else reusing
        model.load_state_dict(self.weights(variant))
        objective = prepared(spec, model, self.config, self.inputs, self.world)
        if variant.settled:
            objective.load_state_dict(variant.settled)
        return Built(model, objective)

    def weights(self, variant: Variant) -> dict[str, Tensor]:
        return {name: variant.tensors.get(name, value) for name, value in self.first.items()}

    def saved(self, variant: Variant) -> SavedModel:
        return SavedModel(variant.metadata, self.weights(variant), variant.step, is_best=True)

    def differences(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        copies = copied(weights)
        is_tensor = (name for name, value in copies.items() if isinstance(value, Tensor))
        return {name: copies[name] for name in is_tensor if not torch.equal(copies[name], self.first[name])}

    def at_size(self, size: Size, regraft: Regraft, like: ModelSpec) -> Variant | None:
        """The first model for that input, or None if it or its weights cannot take it."""
        try:
            with torch.random.fork_rng(devices=[]):
                grafted = regraft(size)
            require_size(grafted.module, grafted.name, len(grafted.preprocessing.mean), size)
        except (ModelError, WeightsError):
            return None
        weights, drawn = grafted.module.state_dict(), grafted.plan.initialised if grafted.plan else ()
        # A layer that has weights for each place would start anew at this size.
        if weights.keys() != self.first.keys() or any(weights[name].shape != self.first[name].shape for name in drawn):
            return None
        spec = replace(spec_of(grafted, self.inputs), license=like.license)
        loaded = {name: value for name, value in weights.items() if name not in drawn}
        return Variant(spec.to_metadata(), self.differences(loaded)) if spec.preprocessing.size == size else None


def copied(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each.to("cpu", copy=True) if isinstance(each, Tensor) else each for name, each in weights.items()}


def other_size(inputs: Inputs, model: nn.Module, framing: Framing) -> Size | None:
    """Twice the input's side for large images. For small ones, about their own, down to half the input's."""
    size = framing.preprocessing.size
    sides = [math.sqrt(height * width) for height, width in sampled_sizes(inputs.train)]
    ratio = statistics.median(sides) / math.sqrt(math.prod(size))
    if _SMALLER < ratio < _LARGER:
        return None
    other = framing.scaled(min(max(ratio, 0.5), 2), size_multiple(model, size)).preprocessing.size
    return None if other == size else other
