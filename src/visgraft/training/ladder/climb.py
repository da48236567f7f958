"""Runs the stages in turn, and keeps the best model. The validation images have no say until it is chosen."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from visgraft.config.request import with_values
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.figures import figure
from visgraft.data.views import Subset
from visgraft.models.build import Graft
from visgraft.runs.run import Run
from visgraft.tasks.evaluate import evaluate, truth_rows
from visgraft.tasks.tuning import last_stage_settings, stage_settings
from visgraft.training.activations import Activations
from visgraft.training.assemble import Loaders, prepared, spec_of
from visgraft.training.clock import MARGIN, Clock
from visgraft.training.ending import seconds_to_validate, seconds_to_write
from visgraft.training.features import Features
from visgraft.training.flips import without_harmful_flip
from visgraft.training.head_fit import groups_of, manageable_part
from visgraft.training.inputs import Inputs
from visgraft.training.ladder.figures import Folds, is_better, measure, scored
from visgraft.training.ladder.heads import Heads, run_backbone
from visgraft.training.ladder.models import Built, Models, Regraft, Variant, copied, other_size
from visgraft.training.ladder.rules import WORDS, Standing, Trial, shift_of
from visgraft.training.ladder.state import LadderState
from visgraft.training.ladder.tuning import Stage, cached_tail, tuning_loop
from visgraft.training.loop import Loop, figures_of
from visgraft.training.metrics_writer import MetricsWriter
from visgraft.training.optimizers import build_optimizer
from visgraft.training.program import Outcome, Program

_NO_TIME = "the time limit leaves too little"
# A smaller share of the images is not worth a stage of its own.
_LEAST_SHARE_HELD_OUT = 0.05
# Under a time limit, a stage that cannot take this share of its steps is left out, and the last one gets the other.
_LEAST_STEPS, _FOR_ALL_IMAGES = 0.25, 0.2


class Ladder(Program):
    def __init__(self, config: Config, grafted: Graft, inputs: Inputs, clock: Clock, regraft: Regraft) -> None:
        assert config.stages
        self.config, self._inputs, self._clock, self._world, self._regraft = config, inputs, clock, clock.world, regraft
        self._metric, self._loaders = inputs.task.metric(config.select_by), Loaders(config, inputs, clock.world)
        self._sample = manageable_part(inputs.train, self._world.seed)
        spec = spec_of(grafted, inputs)
        self._state = LadderState(
            copied(grafted.module.state_dict()), [*config.stages[1:]], Variant(spec.to_metadata())
        )
        self._untrained = Built(grafted.module, prepared(spec, grafted.module, config, inputs, self._world))
        self._caches: dict[tuple[int, int], tuple[int, Activations]] = {}
        # A mistake in a later stage's settings must show now.
        tuning = with_values(config, self._settings("all_layers", self._untrained, len(inputs.train)))
        self._untrained.objective.framing.pipeline(self._ops(self._untrained))
        build_optimizer(grafted.module, tuning.optim)

    @property
    def extent(self) -> str:
        return "the head, then more while it pays," if self._state.ahead else "the head"

    def finish(self, run: Run, on_resume: Callable[[int], bool]) -> Outcome:
        state = self._state
        step = run.resume(ladder=state)
        self._models = Models(self.config, self._inputs, self._world, state.first)
        on_resume(step)
        if state.trials:
            log.info("Continuing from step %d, after %s.", step, WORDS[state.trials[-1].stage])
            self._clock.go_on_from(state.seconds.get("spent", 0.0))
        with closing(MetricsWriter(run, self._world, self.config.tensorboard, step)) as writer:
            try:
                self._climb(run, writer)
            finally:
                for _, cache in self._caches.values():
                    cache.close()
            return self._outcome(writer)

    def _climb(self, run: Run, writer: MetricsWriter) -> None:
        state = self._state
        if not state.trials:
            self._fit_first_head(writer)
        elif state.stage:
            self._tune(state.stage, self._models.build(state.stage.start), run, writer)
        while name := self._next_stage():
            if name == "resolution":
                self._save(run)
                self._raise_resolution(writer)
            else:
                self._tune(*self._begin(name), run, writer)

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
        state = self._state
        pixels = math.prod(state.other.size) / math.prod(state.frozen.size) if state.other else 0.0
        if objection := self._standing(has_larger_images=pixels > 1).objection(name):
            return objection
        if self._clock.limit is not None and name == "resolution":
            cost = (state.seconds["pass"] + state.seconds["ending"]) * pixels * MARGIN
            return _NO_TIME if cost > self._clock.left() else None
        return None

    def _standing(self, has_larger_images: bool) -> Standing:
        return Standing(
            self._state.trials, self._metric.higher_is_better, self._fold_size(),
            len(self._sample) < len(self._inputs.train), has_larger_images, self._world.device.type != "cpu",
        )  # fmt: skip

    def _fold_size(self) -> int:
        assert self._state.folds is not None
        return int(self._state.folds.is_held_out.sum())

    def _fit_first_head(self, writer: MetricsWriter) -> None:
        state, built, world, clock = self._state, self._untrained, self._world, self._clock
        ending = seconds_to_validate(built.model, built.objective, self._inputs.val, clock) + seconds_to_write(
            built.model
        )
        before, features = clock.spent(), self._features(state.frozen, built, ending)

        def draw() -> Folds:
            groups = groups_of(features.of_kind("mean"), truth_rows(self._sample), world)
            return Folds.draw(self._sample, groups, world.seed)

        state.folds, state.is_cached = world.on_main(draw), state.frozen.size in self._caches
        heads = Heads(state.frozen, built, features, self._sample, state.folds, world)
        trial, state.best = world.on_main(lambda: heads.best("head", 0, self._metric))
        self._record(trial, writer)
        state.seconds = {"pass": clock.spent() - before, "ending": ending}
        standing = self._standing(has_larger_images=True)
        if all(standing.objection(name) for name in state.ahead):
            state.passed, state.ahead = {name: standing.objection(name) or "" for name in state.ahead}, []
            return
        state.start = world.on_main(heads.to_tune)
        # It is made now, since the file of the starting weights may be gone when a later stage needs it.
        size = "resolution" in state.ahead and other_size(self._inputs, built.model, built.objective.framing)
        if size and (size > state.frozen.size or world.device.type == "cpu"):
            state.other = self._models.at_size(size, self._regraft, built.objective.spec)

    def _raise_resolution(self, writer: MetricsWriter) -> None:
        state, world = self._state, self._world
        assert state.other and state.folds
        built = self._models.build(state.other)
        heads = Heads(state.other, built, self._features(state.other, built), self._sample, state.folds, world)
        trial, variant = world.on_main(lambda: heads.best("resolution", state.step, self._metric))
        pays, best = is_better(trial.on_all or (), state.trials[0].on_all or ()), self._standing(True).best
        # No tuned model has figures on all the images, and on the few held out it must hold its lead to stay.
        is_kept = pays and (best.on_all is not None or not is_better(best.on_fold or (), trial.on_fold or ()))
        del state.ahead[0]
        if is_kept:
            state.best, state.best_stage = variant, None
        if pays:
            state.frozen, state.start = state.other, world.on_main(heads.to_tune)
            state.is_cached = state.frozen.size in self._caches
            state.ahead[:0] = ["last_blocks"] * ("last_blocks" in (self.config.stages or ()))
        state.other = None
        self._record(replace(trial, is_kept=is_kept), writer)

    def _features(self, frozen: Variant, built: Built, ending: float | None = None) -> Features:
        """With the `ending` of the first model, it refuses a time limit that is too short."""
        loader = self._loaders.in_order(self._sample, built.objective.framing, "off")
        tail = None
        if "last_blocks" in (self.config.stages or ()) and self._may_cache():
            count = self._settings("last_blocks", built, len(self._sample))["model.freeze_stages"]
            tail = cached_tail(built, count, len(self._sample), self._world)
        if tail:
            self._caches[frozen.size] = tail[0], Activations(len(self._sample), tail[2])
        watch = (lambda _: None) if ending is None else self._clock.watch_pass(len(loader), ending)
        caching = (tail[1], self._caches[frozen.size][1]) if tail else None
        return run_backbone(built, loader, self._world, not self.config.model.own_head, caching, watch)

    def _may_cache(self) -> bool:
        """The user's own ops must reach every stage that trains."""
        return len(self._sample) == len(self._inputs.train) and not (self.config.augment or self.config.compile)

    def _cache(self) -> tuple[int, Activations] | None:
        """At the size that the ladder has come to. A continued run fills it again from the same batches."""
        frozen = self._state.frozen
        if frozen.size not in self._caches and self._state.is_cached:
            self._features(frozen, self._models.build(frozen))
        return self._caches.get(frozen.size)

    def _settings(self, name: str, built: Built, images: int) -> dict[str, object]:
        return stage_settings(name, self.config, built.model, images, self._world.device.type == "cpu")

    def _ops(self, built: Built) -> list[str | dict[str, object]]:
        given = self.config.augment
        return self._inputs.task.recipe.default_augment(built.objective.spec.preprocessing) if given is None else given

    def _begin(self, name: str) -> tuple[Stage, Built]:
        state, images = self._state, len(self._inputs.train)
        assert state.start and state.best
        if name == "all_images":
            assert state.best_stage
            before = with_values(self.config, state.best_stage.settings)
            settings = {
                **state.best_stage.settings,
                **last_stage_settings(before, images, bool(self.config.batch_size)),
            }
            return Stage(name, state.best, settings, state.best_stage.cut, state.step), self._models.build(state.best)
        is_smaller = name == "all_layers" and state.other is not None and state.other.size < state.frozen.size
        start = state.start.at_size_of(state.other) if is_smaller and state.other else state.start
        built = self._models.build(start)
        settings = self._settings(name, built, images - self._fold_size())
        cache = self._cache() if name == "last_blocks" else None
        if cache is None and self.config.augment is None:
            ops, workers = self._ops(built), self.config.workers
            settings["augment"] = without_harmful_flip(
                ops, built.model, built.objective, self._inputs.train, self._world, workers
            )
        return Stage(name, start, settings, cache and cache[0], state.step), built

    def _tune(self, stage: Stage, built: Built, run: Run, writer: MetricsWriter) -> None:
        state = self._state
        assert state.folds
        cache = self._cache() if stage.cut else None
        loop = tuning_loop(
            stage, built, cache and cache[1], self.config, self._inputs, state.folds, self._metric, self._clock
        )
        reserve = self._reserve(stage)
        if state.loop:
            loop.load_state_dict(state.loop)
        else:
            planned = loop.span.steps
            loop.fit_to_clock(reserve, 1.0 if stage.name == "all_images" else 1 - _FOR_ALL_IMAGES)
            if stage.name != "all_images":
                del state.ahead[0]
            if loop.span.steps < _LEAST_STEPS * planned:
                state.passed[stage.name] = _NO_TIME
                return
            state.stage = stage
            log.info("Tuning %s at %dx%d for %d steps.", WORDS[stage.name], *stage.start.size, loop.span.steps)
            self._save(run, loop)
        loop.train(run, writer, lambda: self._save(run, loop), reserve)
        state.stage, state.loop, state.step = None, None, stage.first_step + loop.span.steps
        self._judge(stage, loop, built)

    def _reserve(self, stage: Stage) -> float:
        """The seconds that ending the run takes, with this stage's model or the best so far."""
        state = self._state
        assert state.best
        pixels = max(math.prod(each.size) for each in (stage.start, state.best)) / math.prod(state.trials[0].size)
        return state.seconds["ending"] * max(pixels, 1) * MARGIN

    def _judge(self, stage: Stage, loop: Loop, built: Built) -> None:
        state, objective = self._state, built.objective
        assert state.folds
        model = loop.best.so_far(loop.span.steps, objective.spec, loop.stepper.evaluated)
        tensors, step = self._models.differences(model.weights), stage.first_step + model.step
        variant = Variant(model.metadata, tensors, stage.start.settled, step)
        trial = Trial(stage.name, variant.size, state.step, is_kept=not loop.was_cut_short)
        if loop.validation is None:
            state.passed |= {stage.name: _NO_TIME} if loop.was_cut_short else {}
        else:
            groups, is_held_out = state.folds.of(self._inputs.train)
            fold = Subset(self._inputs.train, is_held_out)
            found = scored(objective, torch.from_numpy(loop.best.predictions["scores"]), fold)
            value, merits = measure(objective, self._metric, found, fold, np.arange(len(fold)), groups[is_held_out])
            own = [each.own_on_fold for each in state.trials if each.own_on_fold and each.size == state.frozen.size]
            is_kept, shift = is_better(merits, self._standing(True).best.on_fold or ()), shift_of(merits, own[-1])
            trial = replace(trial, is_kept=is_kept, figure=value, on_fold=merits, shift=shift)
            if shift and variant.size == state.frozen.size:
                state.start = variant
        if trial.is_kept:
            state.best, state.best_stage = variant, stage
        self._record(trial)

    def _record(self, trial: Trial, writer: MetricsWriter | None = None) -> None:
        self._state.trials.append(trial)
        if trial.figure is None:
            return
        if writer:
            writer.note(trial.step, stage=trial.stage, **{f"held_out_{self._metric.name}": trial.figure})
        verdict = (
            "" if trial.stage == "head" else ", which is better" if trial.is_kept else ", which is not clearly better"
        )
        pooling = "" if trial.pooling == "own" else " and features of earlier stages"
        log.info(
            "With %s%s: %s %s on held-out training images%s.",
            WORDS[trial.stage], pooling, self._metric.name, figure(trial.figure), verdict,
        )  # fmt: skip

    def _save(self, run: Run, loop: Loop | None = None) -> bool:
        state = self._state
        assert state.best
        state.loop, state.seconds["spent"] = loop.state_dict() if loop else None, self._clock.spent()
        step = loop.span.first + loop.done if loop else state.step
        return run.save(step, ladder=state, **self._models.saved(state.best).as_state())

    def _outcome(self, writer: MetricsWriter) -> Outcome:
        state, untrained = self._state, self._untrained
        assert state.best
        for objection in dict.fromkeys(state.passed.values()):
            stages = [WORDS[name] for name, each in state.passed.items() if each == objection]
            log.info("Not trying %s: %s.", " or ".join(stages), objection)
        is_alike = state.best.spec.options == Variant(untrained.objective.spec.to_metadata()).spec.options
        built = self._models.build(state.best, untrained.model if is_alike else None)
        loader = self._loaders.in_order(self._inputs.val, built.objective.framing, "off")
        evaluation = evaluate(built.objective, built.model, loader, self._world.device, self._world)
        writer.note(state.step, **figures_of(evaluation, self._inputs.task.metrics, "val", "Final model"))
        for note in evaluation.notes:
            log.warning("%s", note)
        details = {"stages": [each.in_summary() for each in state.trials], "not_tried": state.passed}
        return Outcome(
            self._models.saved(state.best), built.objective.spec, evaluation.metrics, evaluation.predictions,
            state.step, details=details,
        )  # fmt: skip
