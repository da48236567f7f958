"""The stages that train nothing: one pass of the frozen model, and the best of the heads that can be fitted to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.loading.loader import Loader
from visgraft.models.head import name_of
from visgraft.models.pooling import Pooling
from visgraft.tasks.evaluate import truth_rows
from visgraft.tasks.figures import Metric
from visgraft.tasks.linear_head import FittedHead
from visgraft.training.features import POOLINGS, Features, gather_features, poolable_stages
from visgraft.training.head_fit import fit_head
from visgraft.training.ladder.figures import LEAST_GAIN, Folds, Indices, Merits, is_better, measure, scored
from visgraft.training.ladder.models import Built, Variant
from visgraft.training.ladder.rules import Trial, shift_of

# Among fewer images, a head wins by luck as often as by merit.
_FEWEST_TO_CHOOSE = 40
# A fitted head leans hard on directions in which the features hardly vary. The first steps move them far in just
# those, and at its full strength the loss would then explode.
_DAMPING = 0.2


def run_backbone(
    built: Built, loader: Loader, world: World, pools: bool, after_batch: Callable[[Indices], None] | None = None
) -> Features:
    """With `pools`, it also gives those of earlier stages, if the model's head could be widened to read them."""
    head, example = built.head(world.device), built.objective.framing.example(world.device)
    is_plain = Pooling.from_options(built.objective.spec.options) is None
    stages = poolable_stages(built.model.eval(), head, example) if pools and is_plain else ()
    return gather_features(built.model, head, built.objective, loader, world, stages, after_batch or (lambda _: None))


def _wins(new: Merits, old: Merits, new_second: Merits, old_second: Merits) -> bool:
    """The second merits are those of the tie-breaker, if there is one."""
    is_tied = bool(new_second) and abs(new[0] - old[0]) < LEAST_GAIN
    return is_better(new_second, old_second) if is_tied else is_better(new, old)


@dataclass(frozen=True)
class Heads:
    """Fits heads to the `features` that `frozen` gave for `sample`. It needs only one rank."""

    frozen: Variant
    built: Built
    features: Features
    sample: Dataset
    folds: Folds
    world: World

    def best(self, stage: str, step: int, metric: Metric) -> tuple[Trial, Variant]:
        """The simplest that no other clearly beats."""
        groups, is_held_out = self.folds.of(self.sample)
        truth, objective, everything = truth_rows(self.sample), self.built.objective, np.arange(len(self.sample))
        chosen: tuple[Trial, FittedHead] | None = None
        own, tie_breaker, its_second = None, metric.tie_breaker, list[float]()
        for kind in POOLINGS if self.features.stages and len(self.sample) >= _FEWEST_TO_CHOOSE else POOLINGS[:1]:
            head = fit_head(objective, self.features.of_kind(kind), truth, groups, self.world)
            objective.load_state_dict(head.settled)
            found = scored(objective, head.left_out, self.sample)
            figure, on_all = measure(objective, metric, found, self.sample, everything, groups)
            fold = np.flatnonzero(is_held_out)
            on_fold = measure(objective, metric, found, self.sample, fold, groups)[1] if len(fold) else on_all
            own = own or (on_all, on_fold)
            shift = shift_of(on_all, own[0])
            second = measure(objective, tie_breaker, found, self.sample, everything, groups)[1] if tie_breaker else []
            if chosen is None or _wins(on_all, chosen[0].on_all or [], second, its_second):
                its_second = second
                trial = Trial(stage, self.frozen.size, step, True, figure, kind, on_fold, on_all, own[1], shift)
                chosen = trial, replace(head, left_out=head.left_out[:0])
        assert chosen is not None
        return chosen[0], self._variant(chosen[1], self.features.pooling(chosen[0].pooling), step)

    def to_tune(self) -> Variant:
        """With the model's own head, which has not seen the held-out images. Its scores keep their mean."""
        groups, is_held_out = self.folds.of(self.sample)
        own, truth = self.features.parts[0][torch.from_numpy(~is_held_out)], truth_rows(self.sample)[~is_held_out]
        head = fit_head(self.built.objective, [own], truth, groups[~is_held_out], self.world, to_tune=True)
        damped = head.weight * _DAMPING
        head = replace(head, weight=damped, bias=head.bias + (head.weight - damped) @ own.mean(dim=0))
        return self._variant(head, None, 0)

    def _variant(self, head: FittedHead, pooling: Pooling | None, step: int) -> Variant:
        objective, layer = self.built.objective, self.built.head(self.world.device).layer
        objective.load_state_dict(head.settled)
        spec, name = objective.spec, name_of(self.built.model, layer)
        spec = replace(spec, options=spec.options | (pooling.as_options() if pooling else {}))
        weight = head.weight if pooling else head.weight.view(layer.weight.shape)
        tensors = {**self.frozen.tensors, f"{name}.weight": weight, f"{name}.bias": head.bias}
        return Variant(spec.to_metadata(), tensors, head.settled, step)
