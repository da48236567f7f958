"""The training loop."""

import signal
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from visgraft.config.schema import Config
from visgraft.core.console import log, progress
from visgraft.core.figures import figure
from visgraft.core.world import World
from visgraft.loading.loader import Loader
from visgraft.runs.run import Run
from visgraft.runs.signals import StopRequest
from visgraft.runs.tensorboard import TensorBoardLog
from visgraft.tasks.evaluate import evaluate
from visgraft.tasks.framing import Framing
from visgraft.tasks.task import Evaluation, Metric, Objective
from visgraft.training.best import Best
from visgraft.training.data_changes import unchanged_batches
from visgraft.training.freezing import FreezeSchedule
from visgraft.training.metrics_writer import MetricsWriter, require_finite
from visgraft.training.stepper import Stepper


@dataclass(frozen=True)
class Loaders:
    """`early` serves the first `early_epochs`. `plain` makes one of training images, framed as for validation."""

    train: Loader
    early: Loader
    val: Loader
    plain: Callable[[Framing], Loader]


@dataclass
class Loop:
    """Trains from the newest checkpoint of `run` to the last step, and leaves the best weights in the model."""

    config: Config
    world: World
    objective: Objective[Any]
    metrics: Sequence[Metric]
    stepper: Stepper
    freezing: FreezeSchedule
    loaders: Loaders
    fit_head: Callable[[], None] | None
    best: Best

    def __post_init__(self) -> None:
        self.total_steps = (self.config.epochs or 0) * len(self.loaders.train)
        self._progress: dict[str, Any] = {"started": False}
        self._shown_notes: set[str] = set()

    @property
    def start_figures(self) -> dict[str, float]:
        """Those of a validation before the first step, named as in `metrics.jsonl`, which has no line for step 0."""
        return self._progress.get("figures", {})

    def finish(self, run: Run, on_resume: Callable[[int], None]) -> None:
        step = run.resume(**self._stateful())
        if self._progress["started"]:
            log.info("Continuing from step %d of %d.", step, self.total_steps)
            self.objective.load_state_dict(self._progress.get("settled", {}))
        on_resume(step)
        if not self._progress["started"]:
            self._start(run)
        shows_board = self.config.tensorboard and self.world.is_main
        board = TensorBoardLog(run.folder / "tensorboard", step + 1) if shows_board else None
        with (
            closing(MetricsWriter(run, self.world, board)) as writer,
            StopRequest() as stop,
            progress("Training", self.total_steps, step) as advance,
        ):
            self._train(run, step, writer, stop, advance)
        self.best.load_into(self.stepper.evaluated)
        if self.objective.needs_calibration:
            plain = self.loaders.plain(self.objective.framing)
            self.objective.calibrate(self._evaluate(plain), plain.dataset)
            self.best.revise(self._evaluate(self.loaders.val))

    def rescore_best(self) -> None:
        """After a change of the data, so that later models are compared with it on the same images."""
        self.best.rescore(self.stepper.evaluated, lambda: self._evaluate(self.loaders.val))

    def _train(
        self, run: Run, step: int, writer: MetricsWriter, stop: StopRequest, advance: Callable[..., None]
    ) -> None:
        def keep(step: int) -> None:
            writer.flush()
            self._save(run, step)

        first = step
        while step < self.total_steps:
            epoch, start = divmod(step, len(self.loaders.train))
            loader = self.loaders.early if epoch < (self.config.early_epochs or 0) else self.loaders.train
            if self.freezing.advance_to(epoch) or step == first:
                self.stepper.wrap()
            with closing(loader.epoch(epoch, start)) as batches:
                steps = range(step, (epoch + 1) * len(loader))
                unchanged = unchanged_batches(batches, steps, self.loaders.val.dataset, self.world, keep)
                for position, batch in enumerate(unchanged, start):
                    loss = self.stepper.step(step, batch, loader.sampler.global_batch_size(position))
                    step += 1
                    is_last = step == self.total_steps
                    writer.add(step, loss, epoch=epoch + 1, lr=self.stepper.learning_rate)
                    if is_last or step % (len(loader) * self.config.validate_every) == 0:
                        writer.add_to_latest(**self._validate(step, f"Epoch {epoch + 1}/{self.config.epochs}", is_last))
                    stopping = self.world.any(stop.signal)
                    if stopping or is_last or run.due(step):
                        writer.flush()
                        saved = self._save(run, step)
                        if stopping:
                            _exit(stop.signal, step, saved)
                    writer.flush_if_due()
                    advance(note=f"epoch {epoch + 1}/{self.config.epochs}  {writer.loss_note}")

    def _start(self, run: Run) -> None:
        is_fitted = self.fit_head is not None
        if self.fit_head:
            self.fit_head()
        if self.stepper.ema:
            self.stepper.ema.module.load_state_dict(self.stepper.model.state_dict())
        if is_fitted or not self.total_steps:
            self._progress["figures"] = self._validate(0, "Fitted head" if is_fitted else "Start", not self.total_steps)
            require_finite(self.start_figures["val_loss"], "validation loss", 0)
        if settled := self.objective.state_dict():
            self._progress["settled"] = settled
        self._progress["started"] = True
        if is_fitted:
            self._save(run, 0)

    def _validate(self, step: int, title: str, is_last: bool) -> dict[str, float]:
        """Keeps the model if it is the one to save so far, and returns the figures to log."""
        self.stepper.share_buffers()
        evaluation = self._evaluate(self.loaders.val)
        figures = {metric.name: evaluation.metrics[metric.name] for metric in self.metrics}
        listed = ", ".join(f"{name} {figure(value)}" for name, value in figures.items())
        log.info("%s: validation %s, loss %s", title, listed, figure(evaluation.loss))
        for note in evaluation.notes:
            if note not in self._shown_notes:
                log.warning("%s", note)
                self._shown_notes.add(note)
        self.best.offer(step, evaluation, self.stepper.evaluated, is_last)
        return {"val_loss": evaluation.loss} | {f"val_{name}": value for name, value in figures.items()}

    def _evaluate(self, loader: Loader) -> Evaluation:
        return evaluate(self.objective, self.stepper.evaluated, loader, self.world.device, self.world)

    def _save(self, run: Run, step: int) -> bool:
        # A step with a finite loss can still leave weights that are not, and a run could never go on from those.
        if not all(torch.stack([weights.isfinite().all() for weights in self.stepper.model.parameters()]).tolist()):
            require_finite(torch.nan, "value of some weights", step)
        so_far = self.best.so_far(step, self.objective.spec, self.stepper.evaluated)
        return run.save(step, **self._stateful(), **so_far.as_state())

    def _stateful(self) -> dict[str, object]:
        return {"trainer": self.stepper, "chosen": self.best.state, "progress": self._progress}


def _exit(number: int | None, step: int, saved: bool) -> NoReturn:
    outcome = "is saved" if saved else "could not be saved"
    log.info("Stopped at step %d, which %s. Run the same command to continue.", step, outcome)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + (number or signal.SIGTERM))
