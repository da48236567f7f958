"""The passes of a ladder's frozen model over the training images, and the activations that they leave behind."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from visgraft.config.schema import Config
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.stages import list_stages, stage_layers
from visgraft.models.tail import Tail, find_tail
from visgraft.tasks.tuning import frozen_for_last_blocks
from visgraft.training.activations import Activations, cache_memory
from visgraft.training.assemble import Loaders
from visgraft.training.features import Features
from visgraft.training.inputs import Inputs
from visgraft.training.ladder.heads import run_backbone
from visgraft.training.ladder.models import Built, Size


@dataclass
class Backbone:
    """`sample` is the part of the training images that heads are fitted on."""

    config: Config
    inputs: Inputs
    sample: Dataset
    world: World
    _caches: dict[Size, Activations] = field(default_factory=dict)
    _own_features: dict[Size, Tensor] = field(default_factory=dict)

    def close(self) -> None:
        for cache in self._caches.values():
            cache.close()

    def cut(self, built: Built) -> int | None:
        """The stage from whose cached input the last blocks of that model can train, if they can."""
        found = self._tail(built)
        return found[0] if found else None

    def features(self, built: Built, watch: Callable[[int], Callable[[], None]] | None = None) -> Features:
        """One pass, which also fills the cache. `watch` gets the number of batches, and gives what follows each."""
        world = self.world
        loader = Loaders(self.config, self.inputs, world).in_order(self.sample, built.objective.framing, "off")
        with ExitStack() as hooks:
            if found := self._tail(built):
                memory = cache_memory(self.config.data.cache, self.config.data.cache_gib)
                cache = self._caches[built.size] = Activations(len(self.sample), found[2], memory)
                seen = hooks.enter_context(found[1].recording())
            tick = watch and watch(len(loader))

            def after_batch(indices: NDArray[np.intp]) -> None:
                if found:
                    cache.put(indices, seen, world)
                if tick:
                    tick()

            features = run_backbone(built, loader, world, not self.config.model.own_head, after_batch)
        self._own_features[built.size] = features.parts[0]
        return features

    def own_features(self, size: Size, build: Callable[[], Built]) -> Tensor:
        """What the model's own head reads. A continued run makes them again from the same batches."""
        return self._own_features[size] if size in self._own_features else self.features(build()).parts[0]

    def activations(self, built: Built) -> Activations | None:
        """For a model whose earlier stages never trained. A continued run makes them again from the same batches.

        None if the data has outgrown the cache meanwhile.
        """
        if built.size not in self._caches and self._tail(built):
            self.features(built)
        return self._caches.get(built.size)

    def _tail(self, built: Built) -> tuple[int, Tail, Tensor] | None:
        """The first stage that trains, the tail from there and one input for it."""
        config, model = self.config, built.model
        is_due = "last_blocks" in (config.stages or ()) and len(self.sample) == len(self.inputs.train)
        # The user's own ops must reach every stage. A norm that updates would learn from the tail's blank image.
        if not is_due or config.augment or config.compile or config.model.batchnorm == "update":
            return None
        if (count := frozen_for_last_blocks(model)) is None:
            return None
        parameters = dict(model.named_parameters(remove_duplicate=False))
        frozen = {parameters[name] for stage in list_stages(model)[: count + 1] for name in stage}
        cut = next((at for at, stage in enumerate(stage_layers(model)) if frozen.isdisjoint(stage[0].parameters())), 0)
        found = cut and find_tail(model, cut, built.objective.framing.example(self.world.device))
        return (cut, *found) if found and Activations.fit(len(self.sample), found[1]) else None
