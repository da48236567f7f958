"""Runs the stages in turn, and keeps the best model. The validation images have no say until it is chosen."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visgraft.config.request import with_values
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.data.sampler import Sampler
from visgraft.data.views import Subset
from visgraft.models.build import Graft
from visgraft.models.tail import Tail
from visgraft.runs.run import Run
from visgraft.tasks.evaluate import truth_rows
from visgraft.tasks.explaining import Neighbours
from visgraft.tasks.task import Objective
from visgraft.tasks.tuning import BATCH_SIZE, last_stage_settings, stage_settings
from visgraft.training.activations import ActivationLoader
from visgraft.training.assemble import Loaders
from visgraft.training.clock import Clock
from visgraft.training.conclusion import Conclusion
from visgraft.training.ending import seconds_to_conclude, seconds_to_validate
from visgraft.training.flips import FLIP, allows_a_flip
from visgraft.training.head_fit import groups_of, manageable_part
from visgraft.training.inputs import Inputs
from visgraft.training.ladder.backbone import Backbone
from visgraft.training.ladder.budget import NO_TIME, Budget
from visgraft.training.ladder.figures import Folds, is_better, measure, scored
from visgraft.training.ladder.heads import Heads
from visgraft.training.ladder.models import Built, Regraft, Variant, other_size
from visgraft.training.ladder.rules import WORDS, Standing, Trial, shift_of
from visgraft.training.ladder.staged import Staged
from visgraft.training.ladder.tuning import Stage, on_the_fold, tuning_loop
from visgraft.training.loop import Loop
from visgraft.training.metrics_writer import MetricsWriter
from visgraft.training.optimizers import build_optimizer
from visgraft.training.schedules import schedule_of

# A smaller share of the images is not worth a stage of its own.
_LEAST_SHARE_HELD_OUT = 0.05


class Ladder(Staged):
    def __init__(self, config: Config, grafted: Graft, inputs: Inputs, clock: Clock, regraft: Regraft) -> None:
        super().__init__(config, grafted, inputs, clock)
        self._regraft, self._sample = regraft, manageable_part(inputs.train, self._world.seed)
        self._backbone = Backbone(config, inputs, self._sample, self._world)
        self._budget = Budget(clock, self._state, len(self._sample))
        # A mistake in a later stage's settings must show now.
        tuning = with_values(config, self._settings("all_layers", self._untrained, len(inputs.train)))
        self._untrained.objective.framing.pipeline(self._ops(self._untrained))
        build_optimizer(grafted.module, tuning.optim)
        schedule_of(tuning.optim)

    def close(self) -> None:
        self._backbone.close()

    def _climb(self, run: Run, writer: MetricsWriter) -> None:
        state = self._state
        if self._has_new_data:
            with self._clock.paused():
                self._measure_again()
        if not state.trials:
            self._fit_first_head(writer)
        elif state.stage and state.loop:
            with self._clock.paused():
                loop, objective = self._continued(state.stage, state.loop)
            self._tune(state.stage, loop, objective, run, writer)
        elif self._next_stage() == "resolution":  # Its checkpoint is the one that was just read.
            self._raise_resolution(writer)
        while self._may_go_on(run, writer) and (name := self._next_stage()):
            if name == "resolution":
                self._save(run)
                self._raise_resolution(writer)
            else:
                self._try(name, run, writer)

    def _training_features(self, final: Conclusion) -> Neighbours | None:
        state, world, sample = self._state, self._world, self._sample
        if state.best_stage is None:
            frozen = state.frozen
            return Neighbours(sample, self._backbone.own_features(frozen.size, lambda: self._models.build(frozen)))
        cut = state.best_stage.cut
        if not (cache := cut and self._backbone.activations(Built(final.model, final.objective))):
            return None
        sampler = Sampler(len(sample), BATCH_SIZE, shuffle=False, rank=world.rank, world_size=world.size)
        batches = ActivationLoader(cache, np.arange(len(sample)), truth_rows(sample), sampler)
        tail = Tail(final.model, cut, final.objective.framing.example(world.device))
        return Neighbours(sample, final.features(tail, batches))

    def _next_stage(self) -> str | None:
        state = self._state
        while state.ahead:
            name = state.ahead[0]
            objection = self._objection(name)
            if objection is None:
                return name
            state.passed[state.ahead.pop(0)] = objection
        is_worth = self._fold_size() >= _LEAST_SHARE_HELD_OUT * len(self._inputs.train)
        is_due = state.best_stage and state.best_stage.name != "all_images" and "all_images" not in state.passed
        return "all_images" if is_due and is_worth else None

    def _objection(self, name: str) -> str | None:
        other = self._state.other
        if objection := self._standing(bool(other and other.size > self._state.frozen.size)).objection(name):
            return objection
        return NO_TIME if name == "resolution" and other and not self._budget.allows_a_pass(other.size) else None

    def _standing(self, has_larger_images: bool) -> Standing:
        assert self._state.folds is not None
        held_out = truth_rows(self._sample)[self._state.folds.of(self._sample)[1]]
        return Standing(
            self._state.trials, self._metric.higher_is_better, len(held_out),
            len(self._sample) < len(self._inputs.train), has_larger_images, self._world.device.type != "cpu",
            self._metric.effective_count(held_out),
        )  # fmt: skip

    def _fold_size(self) -> int:
        """In the data as it is now."""
        assert self._state.folds is not None
        return int(self._state.folds.of(self._sample)[1].sum())

    def _fit_first_head(self, writer: MetricsWriter) -> None:
        state, built, world, clock = self._state, self._untrained, self._world, self._clock
        validation = seconds_to_validate(built.model, built.objective, self._inputs.val, clock)
        ending = partial(seconds_to_conclude, validation, self._inputs, built.model)
        watch = partial(clock.watch_pass, afterwards=ending(is_tuned=False))
        before, features = clock.spent(), self._backbone.features(built, watch)

        def draw() -> Folds:
            groups = groups_of(features.of_kind("mean"), truth_rows(self._sample), world)
            return Folds.draw(self._sample, groups, world.seed)

        state.folds = world.on_main(draw)
        heads = Heads(state.frozen, built, features, self._sample, state.folds, world)
        trial, state.best = world.on_main(lambda: heads.best("head", 0, self._metric))
        self._record(trial, writer)
        state.seconds = {"pass": clock.spent() - before, "ending": ending()}
        standing = self._standing(has_larger_images=True)
        if all(standing.objection(name) for name in state.ahead):
            state.passed, state.ahead = {name: standing.objection(name) or "" for name in state.ahead}, []
            return
        state.start = world.on_main(heads.to_tune)
        # It is made now, since the file of the starting weights may be gone when a later stage needs it.
        size = "resolution" in state.ahead and other_size(self._inputs, built.model, built.objective.framing)
        if size and (size > state.frozen.size or world.device.type == "cpu"):
            state.other = self._models.at_size(size, self._regraft, built.objective.spec)

    def _measure_again(self) -> None:
        """On data that has changed: the head is fitted anew, and a tuned model must beat it again."""
        state, world, train = self._state, self._world, self._inputs.train
        assert state.folds and state.best
        tuned, stage, built = state.best, state.best_stage, self._models.build(state.frozen)
        heads = Heads(state.frozen, built, self._backbone.features(built), self._sample, state.folds, world)
        trial, state.best = world.on_main(lambda: heads.best("head", state.step, self._metric))
        state.start, state.best_stage = world.on_main(heads.to_tune), None
        state.data = self._inputs.fingerprints["train"]
        self._record(trial)
        if stage and state.folds.of(train)[1].any():
            trial = self._tried_on_the_fold(Trial(stage.name, tuned.size, tuned.step, False), tuned)
            if trial.is_kept:
                state.best, state.best_stage = tuned, stage
            self._record(trial)
        # Nothing would judge that last stage, which goes on from a model that has now lost.
        if state.stage and state.loop and state.stage.name == "all_images" and not state.best_stage:
            state.step, state.stage, state.loop = state.stage.first_step + state.loop["done"], None, None

    def _raise_resolution(self, writer: MetricsWriter) -> None:
        state, world = self._state, self._world
        assert state.other and state.folds
        built = self._models.build(state.other)
        heads = Heads(state.other, built, self._backbone.features(built), self._sample, state.folds, world)
        trial, variant = world.on_main(lambda: heads.best("resolution", state.step, self._metric))
        first = [each for each in state.trials if each.stage == "head"][-1]
        pays, best = is_better(trial.on_all or (), first.on_all or ()), self._standing(True).best
        # No tuned model has figures on all the images, and on the few held out it must hold its lead to stay.
        is_kept = pays and (best.on_all is not None or not is_better(best.on_fold or (), trial.on_fold or ()))
        del state.ahead[0]
        if is_kept:
            state.best, state.best_stage = variant, None
        if pays:
            state.frozen, state.start = state.other, world.on_main(heads.to_tune)
            state.ahead[:0] = ["last_blocks"] * ("last_blocks" in (self.config.stages or ()))
        state.other = None
        self._record(replace(trial, is_kept=is_kept), writer)

    def _settings(self, name: str, built: Built, images: int) -> dict[str, object]:
        return stage_settings(name, self.config, built.model, images, self._world.device.type == "cpu")

    def _ops(self, built: Built) -> list[str | dict[str, object]]:
        given = self.config.augment
        return self._inputs.task.recipe.default_augment(built.objective.spec.preprocessing) if given is None else given

    def _try(self, name: str, run: Run, writer: MetricsWriter) -> None:
        state = self._state
        del state.ahead[:1]
        if begun := self._begin(name):
            stage, built = begun
            loop = self._loop(stage, built)
            if self._budget.fit(loop, built.size, is_last=name == "all_images"):
                state.stage = stage
                log.info("Tuning %s at %dx%d for %d steps.", WORDS[name], *built.size, loop.span.steps)
                self._save(run, loop)
                self._tune(stage, loop, built.objective, run, writer)
                return
        state.passed[name] = NO_TIME

    def _begin(self, name: str) -> tuple[Stage, Built] | None:
        """None if there is no time for it."""
        state, images = self._state, len(self._inputs.train)
        earlier = state.best_stage if name == "all_images" else None
        start = state.best if earlier else state.start
        assert start
        if name == "all_layers" and state.other and state.other.size < state.frozen.size:
            start = start.at_size_of(state.other)
        if not self._budget.allows_a_trial(start.size, is_cached=True):
            return None
        built = self._models.build(start)
        cut = earlier.cut if earlier else self._backbone.cut(built) if name == "last_blocks" else None
        if not self._budget.allows_a_trial(start.size, is_cached=cut is not None):
            return None
        if earlier:
            settings = last_stage_settings(self.config, earlier.settings, images)
        else:
            settings = self._settings(name, built, images - self._fold_size())
            if cut is None and self.config.augment is None:
                settings["augment"] = [op for op in self._ops(built) if op != FLIP or self._flips(built)]
        return Stage(name, start, settings, cut, state.step), built

    def _flips(self, built: Built) -> bool:
        state, train = self._state, self._inputs.train
        if state.flips is None:
            state.flips = allows_a_flip(built.model, built.objective, train, self._world, self.config.workers)
        return state.flips

    def _loop(self, stage: Stage, built: Built) -> Loop:
        assert self._state.folds
        with self._clock.paused():
            cache = self._backbone.activations(built) if stage.cut else None
        return tuning_loop(stage, built, cache, self.config, self._inputs, self._state.folds, self._metric, self._clock)

    def _continued(self, stage: Stage, saved: dict[str, Any]) -> tuple[Loop, Objective[Any]]:
        built = self._models.build(stage.start)
        loop = self._loop(stage, built)
        loop.load_state_dict(saved)
        if self._has_new_data and loop.validation:
            loop.best.rescore(loop.stepper.evaluated, loop.validation.evaluate)
        return loop, built.objective

    def _tune(self, stage: Stage, loop: Loop, objective: Objective[Any], run: Run, writer: MetricsWriter) -> None:
        state = self._state
        loop.train(run, writer, lambda: self._save(run, loop), self._budget.reserve(stage.start.size))
        state.stage, state.loop, state.step = None, None, stage.first_step + loop.span.steps
        model = loop.best.so_far(loop.span.steps, objective.spec, loop.stepper.evaluated)
        tensors, step = self._models.differences(model.weights), stage.first_step + model.step
        variant = Variant(model.metadata, tensors, stage.start.settled, step)
        trial = Trial(stage.name, variant.size, state.step, stage.name == "all_images" and not loop.was_cut_short)
        # A change of the data may have left no image to judge it by, or none when it was due.
        if loop.validation and loop.best.state:
            trial = self._judged(trial, objective, torch.from_numpy(loop.best.predictions["scores"]))
        is_spoilt = stage.name == "all_images" and trial.is_kept and self._is_spoilt(trial, variant)
        if is_spoilt:
            trial = replace(trial, is_kept=False)
            log.info("With all images the model did worse even on images that it has seen, so the one before stays.")
        if trial.is_kept:
            state.best, state.best_stage = variant, stage
        elif stage.name == "all_images":
            state.passed[stage.name] = NO_TIME
        self._record(trial)

    def _is_spoilt(self, trial: Trial, variant: Variant) -> bool:
        """It has now trained on the held-out images, so they can show no gain. They can still show a loss."""
        before, count = self._standing(True).best.on_fold, self._fold_size()
        if not (before and count and self._budget.allows_a_pass(variant.size, count)):
            return False
        return is_better(before, self._tried_on_the_fold(trial, variant).on_fold or ())

    def _tried_on_the_fold(self, trial: Trial, variant: Variant) -> Trial:
        assert self._state.folds
        train, built = self._inputs.train, self._models.build(variant)
        fold = Subset(train, self._state.folds.of(train)[1])
        loader = Loaders(self.config, self._inputs, self._world).in_order(fold, built.objective.framing, "off")
        scores = on_the_fold(built.objective, built.model, loader, fold, self._world).predictions["scores"]
        return self._judged(trial, built.objective, torch.tensor(scores))

    def _judged(self, trial: Trial, objective: Objective[Any], scores: Tensor) -> Trial:
        """By its `scores` on the held-out images."""
        state = self._state
        assert state.folds
        groups, is_held_out = state.folds.of(self._inputs.train)
        fold = Subset(self._inputs.train, is_held_out)
        found = scored(objective, scores, fold)
        value, merits = measure(objective, self._metric, found, fold, np.arange(len(fold)), groups[is_held_out])
        own = [each.own_on_fold for each in state.trials if each.own_on_fold and each.size == state.frozen.size]
        is_kept = is_better(merits, self._standing(True).best.on_fold or ())
        return replace(trial, is_kept=is_kept, figure=value, on_fold=merits, shift=shift_of(merits, own[-1]))
