"""A run of one schedule: fit the head, train for the epochs of the settings, and keep what validates best."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import torch

from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.errors import ConfigError
from visgraft.core.figures import counted
from visgraft.loading.loader import Loader
from visgraft.models.build import Graft
from visgraft.runs.run import Run
from visgraft.tasks.evaluate import evaluate, truth_rows
from visgraft.tasks.explaining import Neighbours
from visgraft.tasks.figures import Evaluation
from visgraft.tasks.framing import Framing
from visgraft.tasks.linear_head import FittedHead, LinearHead
from visgraft.tasks.own_code import OwnCode
from visgraft.training.assemble import Loaders, prepared, require_fit, spec_of
from visgraft.training.best import Best
from visgraft.training.clock import MARGIN, Clock
from visgraft.training.conclusion import Conclusion
from visgraft.training.ending import seconds_to_conclude, seconds_to_validate
from visgraft.training.features import gather_features
from visgraft.training.freezing import FreezeSchedule
from visgraft.training.head_fit import fit_head, groups_of, manageable_part
from visgraft.training.inputs import Inputs
from visgraft.training.loop import Loop, Span, Validation
from visgraft.training.metrics_writer import MetricsWriter, require_finite
from visgraft.training.program import Outcome, Program
from visgraft.training.schedules import schedule_of
from visgraft.training.stepper import Stepper


class FineTune(Program):
    def __init__(self, config: Config, grafted: Graft, inputs: Inputs, clock: Clock) -> None:
        assert config.epochs is not None
        self.config, self._inputs, self._clock, self._model = config, inputs, clock, grafted.module
        self._world = world = clock.world
        freezing = FreezeSchedule(self._model, config.model)
        self._objective = objective = prepared(spec_of(grafted, inputs), self._model, config, inputs, world)
        framing, self._loaders = objective.training_framing, Loaders(config, inputs, world)
        self._early_framing = framing if config.early_size is None else framing.at_side(config.early_size)
        train = self._loaders.training(objective.training_data(inputs.train), framing)
        early = train.with_pipeline(self._early_framing.pipeline(config.augment or ()))
        self._val = self._loaders.in_order(inputs.val, objective.framing)
        require_fit(self._model, objective, [early, train], world)
        self._known = known = grafted.known
        self._frozen: Neighbours | None = None
        if known:
            objective.take_over(known.earlier, known.rows)
        self._head = self._head_to_fit() if config.model.fit_head and (not known or None in known.rows) else None

        span, metric = Span(config.epochs * len(train), schedule_of(config.optim)), inputs.task.metric(config.select_by)
        planned = max(span.steps, 1)
        self._loop = Loop(
            config, world, Stepper(self._model, objective, config, world, span.rate), freezing, span,
            # A schedule that the time limit shortens keeps its share of epochs at the full size.
            lambda epoch: early if epoch < (config.early_epochs or 0) * span.steps // planned else train,
            Validation(lambda: self._evaluate(self._val), inputs.val, inputs.task.metrics, metric),
            Best(metric if config.final_model == "best" else None), clock, progress={"started": False},
        )  # fmt: skip

    @property
    def extent(self) -> str:
        return counted(self._loop.span.steps, "step")

    def finish(self, run: Run, on_resume: Callable[[int], bool]) -> Outcome:
        loop, objective, progress = self._loop, self._objective, self._loop.progress
        loop.go_on_from(run.resume(**loop.stateful()))
        if progress["started"]:
            log.info("Continuing from step %d of %d.", loop.done, loop.span.steps)
            objective.load_state_dict(progress.get("settled", {}))
            self._clock.go_on_from(progress.get("spent", 0.0))
        if on_resume(loop.done):
            # Later models must be compared with it on the same images.
            loop.best.rescore(loop.stepper.evaluated, lambda: self._evaluate(self._val))
        if not progress["started"]:
            self._start(run)
        with closing(
            MetricsWriter(run, self._world, self.config.tensorboard, loop.done, self._inputs.own.observe)
        ) as writer:
            loop.train(run, writer, lambda: self._save(run), progress.get("reserve", 0.0))
        best = loop.best
        if best.step < loop.span.steps:
            log.info("Keeping the model of step %d, which did best.", best.step)
        best.load_into(loop.stepper.evaluated)
        if objective.needs_calibration:
            plain = self._plain(objective.framing)
            objective.calibrate(self._evaluate(plain), plain.dataset)
        if self._inputs.own.module is not None and loop.stepper.ema:
            self._model.load_state_dict(loop.stepper.evaluated.state_dict())
        model = best.so_far(loop.span.steps, objective.spec, loop.stepper.evaluated)
        # The user's code has seen this model already, and need not run again.
        own, objective.own = objective.own, OwnCode(objective.own.module)
        final = Conclusion(loop.stepper.evaluated, objective, self.config, self._inputs, self._world)
        outcome, _ = final.outcome(model, loop.span.steps, self._training_features)
        metrics = outcome.metrics | {name: best.metrics[name] for name in own.metrics if name in best.metrics}
        return replace(outcome, metrics=metrics, start_figures=progress.get("figures", {}))

    def _training_features(self) -> Neighbours | None:
        """Those that the head was fitted on, if nothing else has trained."""
        if not self._head or self._loop.span.steps or self.config.early_size:
            return None
        return self._frozen or self._run_backbone(self._head)

    def _head_to_fit(self) -> LinearHead | None:
        if head := self._objective.head(self._model, self._early_framing.example(self._world.device)):
            return head
        if not self.config.epochs:
            raise ConfigError(
                f"{self.config.model.name} has no head to fit, and there are no epochs, so nothing would be trained. "
                "Fitting needs one linear layer that gives the scores and is not frozen. Give --epochs."
            )
        log.info("The model has no single, trainable linear head to fit first, so fine-tuning starts at once.")
        return None

    def _start(self, run: Run) -> None:
        loop, stepper, clock = self._loop, self._loop.stepper, self._clock
        validation = seconds_to_validate(self._model, self._objective, self._inputs.val, clock)
        ending = validation + seconds_to_conclude(validation, self._inputs, self._model, is_tuned=bool(loop.span.steps))
        if self._head:
            self._fit(self._head, ending)
        if stepper.ema:
            stepper.ema.module.load_state_dict(stepper.model.state_dict())
        if self._objective.needs_calibration:
            ending += validation * len(self._inputs.train) / len(self._inputs.val)
        if clock.limit is not None:
            self._fit_to_clock(ending * MARGIN, validation)
        if self._head or self._known or not loop.span.steps:
            loop.progress["figures"] = loop.validate("Fitted head" if self._head else "Start")
            require_finite(loop.progress["figures"]["val_loss"], "validation loss", 0)
        if settled := self._objective.state_dict():
            loop.progress["settled"] = settled
        loop.progress["started"] = True
        if self._head or clock.limit is not None:
            self._save(run)

    def _fit_to_clock(self, reserve: float, validation: float) -> None:
        loop, planned = self._loop, self._loop.span.steps
        seconds = loop.fit_to_clock(reserve + validation * bool(self._head), validation=validation)
        loop.progress["reserve"] = reserve
        if planned and not loop.span.steps and not self._head:
            self._clock.require(seconds + reserve, "one step")
        if loop.span.steps < planned:
            log.info("The time limit leaves room for %d of the %d steps.", loop.span.steps, planned)

    def _run_backbone(self, head: LinearHead, ending: float | None = None) -> Neighbours:
        loader = self._plain(self._early_framing)
        watch = (lambda: None) if ending is None else self._clock.watch_pass(len(loader), ending)
        found = gather_features(self._model, head, self._objective, loader, self._world, after_batch=lambda _: watch())
        return Neighbours(loader.dataset, found.parts[0])

    def _fit(self, head: LinearHead, ending: float) -> None:
        self._frozen = frozen = self._run_backbone(head, ending)
        objective, world, parts = self._objective, self._world, [frozen.features]

        def solve() -> FittedHead:
            truth, to_tune = truth_rows(frozen.images), bool(self.config.epochs)
            groups = groups_of(parts, truth, world)
            fitted = fit_head(objective, parts, truth, groups, world, has_bias=head.has_bias, to_tune=to_tune)
            if self._known:
                is_known = torch.tensor([row is not None for row in self._known.rows])
                fitted = objective.beside_known(fitted, head.as_fitted(parts[0]), is_known, torch.as_tensor(truth))
            return FittedHead(fitted.weight, fitted.bias, torch.empty(0), fitted.settled)

        fitted = world.on_main(solve)
        head.assign(fitted.weight, fitted.bias)
        objective.load_state_dict(fitted.settled)
        if self._known:
            objective.take_over(self._known.earlier, self._known.rows)

    def _plain(self, framing: Framing) -> Loader:
        """Of training images, framed as for validation."""
        return self._loaders.in_order(manageable_part(self._inputs.train, self._world.seed), framing, "off")

    def _evaluate(self, loader: Loader) -> Evaluation:
        return evaluate(self._objective, self._loop.stepper.evaluated, loader, self._world.device, self._world)

    def _save(self, run: Run) -> bool:
        loop = self._loop
        if self._clock.limit is not None:
            loop.progress["spent"] = self._clock.spent()
        so_far = loop.best.so_far(loop.done, self._objective.spec, loop.stepper.evaluated)
        return run.save(loop.done, **loop.stateful(), **so_far.as_state())
