"""The ladder for boxes and masks: a head on cached maps, then every layer, in rounds, while that pays."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.config.request import with_values
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.rng import text_digests
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.models.build import Graft
from visgraft.runs.run import Run
from visgraft.runs.saved_model import SavedModel
from visgraft.tasks.dense_recipe import DenseRecipe
from visgraft.tasks.evaluate import Samples, evaluate
from visgraft.tasks.figures import Evaluation
from visgraft.tasks.tuning import warmup_for
from visgraft.training.activations import cache_memory
from visgraft.training.assemble import Loaders
from visgraft.training.best import Best
from visgraft.training.clock import MARGIN, Clock
from visgraft.training.ending import seconds_to_conclude, seconds_to_validate
from visgraft.training.freezing import FreezeSchedule
from visgraft.training.head_fit import groups_of, manageable_part
from visgraft.training.inputs import Inputs
from visgraft.training.ladder.budget import NO_TIME
from visgraft.training.ladder.cached_maps import CachedLoader, CachedMaps
from visgraft.training.ladder.figures import Folds
from visgraft.training.ladder.models import Built, Variant
from visgraft.training.ladder.rules import WORDS, Trial
from visgraft.training.ladder.staged import Staged
from visgraft.training.ladder.tuning import Stage
from visgraft.training.loop import Loop, Span, Validation
from visgraft.training.metrics_writer import MetricsWriter
from visgraft.training.optimizers import build_optimizer
from visgraft.training.schedules import schedule_of
from visgraft.training.stepper import Stepper

# More images than this barely improve a head, and an accelerator takes several times as many.
_MOST_IMAGES, _ON_AN_ACCELERATOR = 1500, 8
_FOLD_SHARE, _SMALLEST_FOLD = 0.12, 10
# An easy set is soon overfitted and a hard one needs twice as long, so the first round shows which this is.
_HEAD_ROUNDS = 2
# Each round of tuning is twice as long as the one before, and is run only if that one gained this much.
_MOST_ROUNDS, _LEAST_GAIN = 3, 0.03
# Of the steps and of the rate of the stage that the last one goes on from.
_LAST_STEPS, _LAST_RATE = 0.4, 0.4
# Under a time limit: the share of the time that each stage may take, and of its steps that a round must get.
_TIME_SHARES, _LEAST_STEPS = {"head": 0.6, "all_layers": 0.7, "all_images": 1.0}, 0.25


class DenseLadder(Staged):
    """A stage's `cut` is 0 if it trains from the cache."""

    def __init__(self, config: Config, grafted: Graft, inputs: Inputs, clock: Clock) -> None:
        super().__init__(config, grafted, inputs, clock)
        self._recipe, self._on_cpu = cast(DenseRecipe, inputs.task.recipe), self._world.device.type == "cpu"
        self._framing = self._untrained.objective.training_framing
        self._cache = CachedMaps(self._untrained, self._world)
        self._data = self._untrained.objective.training_data(inputs.train)
        # A mistake in a later stage's settings must show now.
        tuning = with_values(config, self._recipe.tuning_stage(config, grafted.module, 1, self._on_cpu)[0])
        self._framing.pipeline(tuning.augment or ())
        build_optimizer(grafted.module, tuning.optim)
        schedule_of(tuning.optim)

    def close(self) -> None:
        self._cache.close()

    @cached_property
    def _sample(self) -> Dataset:
        """The part of the data that is cached."""
        most = min(self._cache.most_images, _MOST_IMAGES * (1 if self._on_cpu else _ON_AN_ACCELERATOR))
        return manageable_part(self._data, self._world.seed, most, covers=False)

    def _climb(self, run: Run, writer: MetricsWriter) -> None:
        state = self._state
        if state.folds is None:
            self._run_backbone()
        elif self._has_new_data:
            with self._clock.paused():
                self._measure_again()
        if state.stage and state.loop:
            with self._clock.paused():
                loop = self._loop(state.stage)
                loop.load_state_dict(state.loop)
            self._train(state.stage, loop, run, writer)
        while self._may_go_on(run, writer) and (name := self._next_stage()):
            self._try(name, run, writer)

    def _run_backbone(self) -> None:
        state, built, clock, world = self._state, self._untrained, self._clock, self._world
        validation = seconds_to_validate(built.model, built.objective, self._inputs.val, clock)
        ending = seconds_to_conclude(validation, self._inputs, built.model)
        before, described = clock.spent(), self._fill_cache(ending)

        def draw() -> Folds:
            # The parts of one image share its key, and the last of them shows it whole.
            digests = text_digests(self._sample.key_list())
            _, firsts, owners = np.unique(digests, return_index=True, return_inverse=True)
            lasts = len(digests) - 1 - np.unique(digests[::-1], return_index=True)[1]
            groups = groups_of([described[lasts]], np.zeros((len(lasts), 1)), world)
            return Folds.draw(self._sample, firsts[groups][owners], world.seed, _FOLD_SHARE)

        state.folds, state.best = world.on_main(draw), state.frozen
        state.seconds = {"pass": clock.spent() - before, "ending": ending}

    def _fill_cache(self, afterwards: float | None = None) -> torch.Tensor:
        loader = Loaders(self.config, self._inputs, self._world).in_order(self._sample, self._framing, "off")
        memory = cache_memory(self.config.data.cache, self.config.data.cache_gib)
        if afterwards is None:
            return self._cache.fill(loader, memory)
        return self._cache.fill(loader, memory, self._clock.watch_pass(len(loader), afterwards))

    def _measure_again(self) -> None:
        """On data that has changed, later models must be compared with the best on the same images."""
        state = self._state
        state.data, state.trials = self._inputs.fingerprints["train"], list(state.trials)
        fold = Subset(self._data, self._is_held_out(self._data))
        if state.best and state.trials and len(fold):
            at = max(position for position, each in enumerate(state.trials) if each.is_kept)
            loader = Loaders(self.config, self._inputs, self._world).in_order(fold, self._framing, "off")
            built = self._models.build(state.best)
            state.trials[at] = self._measured(state.trials[at], self._evaluate(built, built.model, loader))

    def _is_held_out(self, data: Dataset) -> NDArray[np.bool_]:
        assert self._state.folds
        is_held_out = self._state.folds.of(data)[1]
        return is_held_out & (is_held_out.sum() >= _SMALLEST_FOLD)

    def _next_stage(self) -> str | None:
        state = self._state
        if not state.trials:
            return "head"
        is_learnt = (state.trials[0].on_fold or [0, -math.inf])[1] >= self._recipe.well_learnt
        if len(state.trials) < _HEAD_ROUNDS and not is_learnt and not state.passed:
            return "head"
        if state.ahead:
            if (objection := self._objection()) is None:
                return "all_layers"
            state.passed[state.ahead.pop()] = objection
        is_over = state.trials[-1].stage == "all_images" or "all_images" in state.passed
        return None if is_over or not self._is_held_out(self._data).any() else "all_images"

    @property
    def _rounds(self) -> int:
        return sum(each.stage == "all_layers" for each in self._state.trials)

    def _objection(self) -> str | None:
        """Why no further round is worth running, or None if one is."""
        config, trials = self.config, self._state.trials
        measured = [each.on_fold for each in trials if each.is_kept and each.on_fold]
        if self._rounds:
            gain = measured[-1][0] - measured[-2][0] if trials[-1].is_kept and len(measured) > 1 else 0
            goes_on = gain >= _LEAST_GAIN / (1 if self._on_cpu else 5) and self._rounds < _MOST_ROUNDS
            return None if goes_on and not config.epochs else "it has stopped gaining"
        if config.epochs:
            return None
        if not measured:
            return "there are too few images to measure a gain"
        (name, enough), reached = self._recipe.good_enough, measured[-1][1]
        if not self._on_cpu or config.time_limit or len(self._sample) < len(self._data) or reached < enough:
            return None
        return f"the frozen features already give {name} {reached:.2f}, and a CPU is slow at it"

    def _try(self, name: str, run: Run, writer: MetricsWriter) -> None:
        state, (stage, steps) = self._state, self._plan(name)
        reserve = state.seconds["ending"] * MARGIN
        # Finding out how long a step of the whole model takes is itself as long as a pass over some images.
        trial = 0 if stage.cut == 0 else state.seconds["pass"] * 20 * (self.config.batch_size or 1) / len(self._sample)
        if not state.trials or self._clock.left() > reserve + trial:
            loop = self._loop(stage, steps)
            seconds = loop.fit_to_clock(reserve, _TIME_SHARES[name])
            if not state.trials and not loop.span.steps:
                self._clock.require(reserve + 2 * seconds, "one step")
                loop.progress["steps"] = loop.span.steps = 1
            if not state.trials or loop.span.steps >= _LEAST_STEPS * steps:
                state.stage = replace(stage, steps=loop.span.steps)
                more = " more" * any(each.stage == name for each in state.trials)
                log.info("Training %s for %d%s steps.", WORDS[name], loop.span.steps, more)
                self._save(run, loop)
                self._train(state.stage, loop, run, writer)
                return
        state.ahead, state.passed[name] = [], NO_TIME

    def _plan(self, name: str) -> tuple[Stage, int]:
        state, config, model = self._state, self.config, self._untrained.model
        assert state.best and config.batch_size
        if name == "all_images":
            earlier = state.best_stage
            assert earlier
            rate = cast(float, earlier.settings["optim.lr"]) * _LAST_RATE
            settings, cut, steps = {**earlier.settings, "optim.lr": rate}, earlier.cut, earlier.steps * _LAST_STEPS
        else:
            cut, data = (0, self._sample) if name == "head" else (None, self._data)
            images = int((~self._is_held_out(data)).sum())
            plan = self._recipe.head_stage if name == "head" else self._recipe.tuning_stage
            settings, shown = plan(config, model, images, self._on_cpu)
            if name == "all_layers":
                shown = config.epochs * images if config.epochs else shown * 2**self._rounds
            steps = shown / min(cast(int, settings.get("batch_size", config.batch_size)), images)
        steps = math.ceil(steps)
        settings |= {"optim.warmup": warmup_for(config.optim, steps), "validate_every": 1 if config.patience else steps}
        return Stage(name, state.best, settings, cut, state.step), steps

    def _loop(self, stage: Stage, steps: int = 0) -> Loop:
        """A stage is judged on the held-out images, but for the last, which trains on them too."""
        config, world = with_values(self.config, stage.settings), self._world
        if stage.cut == 0 and not self._cache.is_filled:
            with self._clock.paused():
                self._fill_cache()
        built, loaders = self._models.build(stage.start), Loaders(config, self._inputs, world)
        data = self._sample if stage.cut == 0 else self._data
        is_held_out = self._is_held_out(data) & (stage.name != "all_images")
        trained, held = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        plain, ordered = loaders.training(Subset(data, trained), self._framing), None
        if len(held):
            ordered = loaders.in_order(Subset(data, held), self._framing, "off")
        batches = CachedLoader(plain, self._cache, trained) if stage.cut == 0 else plain
        judged = CachedLoader(ordered, self._cache, held) if ordered and stage.cut == 0 else ordered

        freezing, span = (
            FreezeSchedule(built.model, config.model),
            Span(steps, schedule_of(config.optim), stage.first_step),
        )
        stepper, validation = Stepper(built.model, built.objective, config, world, span.rate), None
        if judged:
            on_the_fold = partial(self._evaluate, built, stepper.evaluated, judged)
            validation = Validation(on_the_fold, None, self._inputs.task.metrics, self._metric, "held_out")
        best = Best(self._metric if config.final_model == "best" else None)
        return Loop(
            config, world, stepper, freezing, span, lambda _: batches, validation, best, self._clock, stage.name
        )

    def _evaluate(self, built: Built, model: torch.nn.Module, samples: Samples) -> Evaluation:
        with self._world.autocast():
            evaluation = evaluate(built.objective, model, samples, self._world.device, self._world)
        return replace(evaluation, predictions={}, notes=())

    def _train(self, stage: Stage, loop: Loop, run: Run, writer: MetricsWriter) -> None:
        state, spec = self._state, stage.start.spec
        loop.train(run, writer, lambda: self._save(run, loop), state.seconds["ending"] * MARGIN)
        state.stage, state.loop, state.step = None, None, stage.first_step + loop.span.steps
        model = loop.best.so_far(loop.span.steps, spec, loop.stepper.evaluated)
        variant = Variant(model.metadata, self._models.differences(model.weights), step=stage.first_step + model.step)
        trial = Trial(stage.name, variant.size, state.step, not state.trials or not loop.was_cut_short)
        if loop.validation and loop.best.state:
            trial = self._measured(trial, Evaluation(loop.best.metrics, loop.best.state["loss"], {}))
            rival = next((each.on_fold for each in reversed(state.trials) if each.is_kept), None)
            if rival and trial.on_fold:
                trial = replace(trial, is_kept=trial.on_fold[0] > rival[0])
        if trial.is_kept:
            state.best, state.best_stage = variant, stage
        self._record(trial)

    def _measured(self, trial: Trial, evaluation: Evaluation) -> Trial:
        """Its `on_fold` is its merit, and then what the recipe says it has `reached`."""
        figures = evaluation.figures
        on_fold = [self._metric.merit(figures), self._recipe.reached(figures)]
        return replace(trial, figure=figures[self._metric.name], on_fold=on_fold)

    def _so_far(self, loop: Loop | None) -> SavedModel:
        if loop and not self._state.trials:
            return loop.best.so_far(loop.done, self._state.frozen.spec, loop.stepper.evaluated)
        return super()._so_far(loop)
