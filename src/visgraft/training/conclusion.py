"""The last validation of a run, from which its model learns when it can be trusted."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.config.schema import Config
from visgraft.core.console import progress
from visgraft.core.errors import ModelError
from visgraft.core.products import quick_products
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.models.embedding import Recorder, recorder
from visgraft.models.spec import ModelSpec
from visgraft.runs.saved_model import SavedModel
from visgraft.tasks.evaluate import evaluate, in_dataset_order, of_all_ranks
from visgraft.tasks.explaining import Explainer, Neighbours
from visgraft.tasks.figures import Evaluation
from visgraft.tasks.review import centres_of, distances_from, familiar_by, risks_of, watching
from visgraft.tasks.task import Objective
from visgraft.training.assemble import Loaders
from visgraft.training.ending import MOST_EXPLAINED, count_to_note
from visgraft.training.head_fit import manageable_part
from visgraft.training.inputs import Inputs
from visgraft.training.loop import Batches
from visgraft.training.program import Outcome

# Of the training images.
_MOST_KEPT = 2000


@dataclass(frozen=True)
class Conclusion:
    """`model` is the one that the run ends with. Every rank calls each method."""

    model: nn.Module
    objective: Objective[Any]
    config: Config
    inputs: Inputs
    world: World

    def _sample(self) -> Dataset:
        """The training images that are worth a pass of their own."""
        most = _MOST_KEPT if self.config.time_limit is None else count_to_note(len(self.inputs.val))
        return manageable_part(self.inputs.train, self.world.seed, min(most, _MOST_KEPT))

    def features(self, module: nn.Module, batches: Batches) -> Tensor:
        """What the head reads as `module`, which is the model or its tail, runs on unshuffled `batches`."""
        assert self._head is not None
        world, own, record = self.world, [], self._head[0]
        with (
            torch.no_grad(), world.autocast(), quick_products(world.device), self.objective.own.around_the_model(),
            progress("Noting the training images", len(batches)) as advance,
        ):  # fmt: skip
            for indices, batch in zip(batches.sampler.batches(0), batches.epoch(0), strict=True):
                if len(batch):
                    with record() as seen:
                        self.objective.outputs(module.eval(), batch.to(world.device, non_blocking=True))
                    own.append((indices, {"features": seen[-1].cpu().numpy()}))
                advance()
        return torch.from_numpy(in_dataset_order(of_all_ranks(own, world))["features"])

    def outcome(
        self, saved: SavedModel, steps: int, known: Callable[[], Neighbours | None]
    ) -> tuple[Outcome, Evaluation]:
        """Also gives the evaluation of the uncalibrated model. `known` may have the training features at hand."""
        objective, world, val, task = self.objective, self.world, self.inputs.val, self.inputs.task
        # A run of the first release ends with the file that it would have ended with.
        learns = not task.is_dense and objective.spec.pixel_rules.revision > 1
        record, width = self._head if learns and self._head else (None, 0)
        neighbours = self._neighbours(known(), width) if record else None
        centres = world.on_main(lambda: centres_of(neighbours.features, len(val.classes))) if neighbours else None

        def watch(forward: Callable[[], Any], images: Tensor) -> tuple[Any, dict[str, Tensor]]:
            if record and centres is not None:
                outputs, noted = watching(record, centres, forward, images)
            else:
                outputs, noted = forward(), {}
            return outputs, noted | (objective.for_confidence(outputs) if learns else {})

        loader = Loaders(self.config, self.inputs, world).in_order(val, objective.framing, "off")
        plain = evaluate(objective, self.model, loader, world.device, world, watch)

        def settle() -> tuple[ModelSpec, Evaluation]:
            spec, found = objective.spec, plain
            if learns and np.isfinite(plain.loss):
                spec, found = self._with_risks(plain)
                if neighbours and centres is not None:
                    own = distances_from(centres, neighbours.features).numpy()
                    spec = replace(spec, familiar=familiar_by(centres, own, found.predictions))
            presenter = task.presenter(spec)
            metrics = presenter.completed(found.metrics, found.predictions, val)
            return presenter.settled(found.predictions, val), replace(found, metrics=metrics)

        spec, found = world.on_main(settle)
        most = None if self.config.time_limit is None else MOST_EXPLAINED
        explainer = Explainer(self.model, objective, task.presenter(spec), world.device, neighbours, most)
        saved = replace(saved, metadata=spec.to_metadata())
        return Outcome(saved, spec, found.metrics, found.predictions, steps, explainer), plain

    def _with_risks(self, plain: Evaluation) -> tuple[ModelSpec, Evaluation]:
        scale, found = self.objective.fit_confidence(plain, self.inputs.val)
        spec = replace(self.objective.spec, output_scale=scale)
        outcomes = self.inputs.task.presenter(spec).outcomes(found.predictions, self.inputs.val)
        return replace(spec, risks=outcomes and risks_of(*outcomes, found.metrics.get("ece"))), found

    @cached_property
    def _head(self) -> tuple[Recorder, int] | None:
        """What records the features, and their number. None if the last layer does not read a row an image."""
        example = self.objective.framing.example(self.world.device)
        with suppress(ModelError), torch.no_grad():
            with (record := recorder(self.model.eval(), example))() as seen:
                self.model(example)
            return (record, seen[-1].shape[1]) if seen and seen[-1].ndim == 2 and len(seen[-1]) == 1 else None
        return None

    def _neighbours(self, known: Neighbours | None, width: int) -> Neighbours | None:
        if known is None:
            sample = self._sample()
            loader = Loaders(self.config, self.inputs, self.world).in_order(sample, self.objective.framing, "off")
            known = Neighbours(sample, self.features(self.model, loader))
        kept = manageable_part(known.images, self.world.seed, _MOST_KEPT)
        rows = kept.indices if isinstance(kept, Subset) and kept is not known.images else slice(None)
        # A wider head has its own input first.
        features = F.normalize(known.features[rows, :width], dim=1).half()
        return Neighbours(kept, features) if features.isfinite().all() else None
