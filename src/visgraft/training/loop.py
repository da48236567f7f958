"""The training loop: the steps of one stage."""

import math
import signal
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NoReturn, Protocol

import torch

from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.console import log, progress
from visgraft.core.figures import figure
from visgraft.core.world import World
from visgraft.data.sampler import Sampler
from visgraft.runs.run import Run
from visgraft.runs.signals import StopRequest
from visgraft.tasks.figures import Evaluation, Metric
from visgraft.tasks.own_code import OwnCodeError
from visgraft.training.best import Best
from visgraft.training.clock import MARGIN, Clock
from visgraft.training.data_changes import unchanged_batches
from visgraft.training.freezing import FreezeSchedule
from visgraft.training.metrics_writer import MetricsWriter, require_finite
from visgraft.training.schedules import Schedule
from visgraft.training.stepper import Stepper

_TIMED_STEPS = 3
_WORDS = {"val": "validation", "held_out": "held-out"}


class Batches(Protocol):
    """A `Loader`, or what stands in for one."""

    sampler: Sampler

    def __len__(self) -> int: ...

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]: ...


@dataclass
class Span:
    """A stage's `steps`, which follow the run's `first` ones. A time limit or `patience` may lower their number."""

    steps: int
    schedule: Schedule
    first: int = 0

    def rate(self, step: int) -> float:
        return self.schedule(step, self.steps)


@dataclass(frozen=True)
class Validation:
    """`evaluate` runs on `dataset`. `metrics` are logged after `prefix`, and `deciding` is the one for `patience`."""

    evaluate: Callable[[], Evaluation]
    dataset: object
    metrics: Sequence[Metric]
    deciding: Metric
    prefix: str = "val"


@dataclass
class Loop:
    """`batches` gives those of an epoch. Steps count from the stage's start, and in logs from the run's.

    Attributes:
        progress: What was decided or noted on the way, for checkpoints.
    """

    config: Config
    world: World
    stepper: Stepper
    freezing: FreezeSchedule
    span: Span
    batches: Callable[[int], Batches]
    validation: Validation | None
    best: Best
    clock: Clock
    stage: str | None = None
    done: int = 0
    progress: dict[str, Any] = field(default_factory=dict)
    _shown_notes: set[str] = field(default_factory=set)

    @property
    def was_cut_short(self) -> bool:
        """It ended before the learning rate had fallen."""
        return self.progress.get("ended_by") in ("time_limit", "observer")

    def stateful(self) -> dict[str, Any]:
        return {"trainer": self.stepper, "chosen": self.best.state, "progress": self.progress}

    def go_on_from(self, step: int) -> None:
        """Once `stateful` has been restored."""
        self.done, self.span.steps = step, self.progress.get("steps", self.span.steps)

    def state_dict(self) -> dict[str, Any]:
        return self.stateful() | {"trainer": self.stepper.state_dict(), "done": self.done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stepper.load_state_dict(state["trainer"])
        self.best.state, self.progress = state["chosen"], state["progress"]
        self.go_on_from(state["done"])

    def fit_to_clock(self, reserve: float, share: float = 1.0, validation: float = 0.0) -> float:
        """Take no more steps than fit into that share of the time beyond `reserve`. Returns the seconds of one.

        `validation` is the time of each validation on the way.
        """
        self.progress["steps"], seconds = self.span.steps, 0.0
        if self.clock.limit is not None and self.span.steps:
            # Where the first epochs are smaller, the last is the slowest.
            last = self.batches((self.span.steps - 1) // len(self.batches(0)))
            seconds = (self._time_a_step(last) + validation / len(last) / self.config.validate_every) * MARGIN
            affordable = math.floor(max(self.clock.left() - reserve, 0) * share / max(seconds, 1e-9))
            self.progress["steps"] = self.span.steps = min(self.span.steps, affordable)
        return seconds

    def train(self, run: Run, writer: MetricsWriter, save: Callable[[], bool], reserve: float) -> None:
        """To the stage's last step. Under a time limit that is now, as soon as only `reserve` is left."""

        def checked_save(_: int = 0) -> bool:
            writer.flush()
            # A step with a finite loss can still leave weights that are not, and no run could go on from those.
            if not all(torch.stack([each.isfinite().all() for each in self.stepper.model.parameters()]).tolist()):
                require_finite(torch.nan, "value of some weights", self.span.first + self.done)
            return save()

        writer.is_told_to_stop |= "told_to_stop" in self.progress
        try:
            if line := self.progress.pop("unvalidated", None):
                writer.put_back(line)
                self._end_step(writer, "Continued", is_due=True)
                checked_save()
            self._steps(run, writer, checked_save, reserve)
            writer.raise_any_failure()
        except OwnCodeError:
            if checked_save():
                log.info("Step %d is saved. Mend the error, and repeat the call.", self.span.first + self.done)
            raise

    def _steps(self, run: Run, writer: MetricsWriter, save: Callable[..., bool], reserve: float) -> None:
        first, watched = self.done, self.validation and self.validation.dataset
        with StopRequest() as stop, progress("Training", self.span.steps, self.done) as advance:
            while self.done < self.span.steps:
                epoch, start = divmod(self.done, len(self.batches(0)))
                loader = self.batches(epoch)
                if self.freezing.advance_to(epoch) or self.done == first:
                    self.stepper.wrap()
                steps = range(self.done, min((epoch + 1) * len(loader), self.span.steps))
                with closing(loader.epoch(epoch, start)) as batches:
                    for batch in unchanged_batches(batches, steps, watched, self.world, save):
                        title = self._step(batch, loader, writer, reserve)
                        step, is_last = self.span.first + self.done, self.done == self.span.steps
                        stopping = self.world.any(stop.signal)
                        if stopping or is_last or run.due(step):
                            saved = save()
                            if stopping:
                                _exit(stop.signal, step, saved)
                        advance(note=f"{title.lower()}  {writer.loss_note}")
                        if is_last:
                            break

    def validate(self, title: str) -> dict[str, float]:
        """Keeps the model if it is the one to save so far, and returns the figures to log."""
        assert self.validation is not None
        self.stepper.share_buffers()
        evaluation = self.validation.evaluate()
        figures = figures_of(evaluation, self.validation.metrics, self.validation.prefix, title)
        for note in evaluation.notes:
            if note not in self._shown_notes:
                log.warning("%s", note)
                self._shown_notes.add(note)
        if self.config.patience:
            self._spend_patience(self.validation.deciding.merit(evaluation.figures))
        self.best.offer(self.done, evaluation, self.stepper.evaluated, self.done == self.span.steps)
        return figures

    def _step(self, batch: Batch, loader: Batches, writer: MetricsWriter, reserve: float) -> str:
        epoch, position = divmod(self.done, len(loader))
        title = f"Epoch {epoch + 1}/{-(-self.span.steps // len(loader))}"
        loss = self.stepper.step(self.done, batch, loader.sampler.global_batch_size(position))
        self.done += 1
        named = {"stage": self.stage} if self.stage else {}
        writer.add(self.span.first + self.done, loss, **named, epoch=epoch + 1, lr=self.stepper.learning_rate)
        # The reserve has a margin, which a stage may use rather than lose its last steps.
        if self.done < self.span.steps and self.clock.left() < reserve / MARGIN:
            self._end("time_limit", "the time limit is near")
        is_due = self.done == self.span.steps or self.done % (len(loader) * self.config.validate_every) == 0
        self._end_step(writer, title, is_due)
        return title

    def _end_step(self, writer: MetricsWriter, title: str, is_due: bool) -> None:
        if is_due and self.validation:
            try:
                writer.add_to_latest(**self.validate(title))
            except OwnCodeError:
                self.progress["unvalidated"] = writer.take_latest()
                raise
        elif is_due:
            self.stepper.share_buffers()
        writer.flush_if_due()
        writer.raise_any_failure()
        if writer.is_told_to_stop and "told_to_stop" not in self.progress:
            self.progress["told_to_stop"] = True
            if self.done < self.span.steps:
                self._end("observer", "the observer says so")
            if not self.validation:
                self.stepper.share_buffers()
            elif not (is_due and self.best.state):
                writer.add(self.span.first + self.done, None)
                self._end_step(writer, title, is_due=True)

    def _spend_patience(self, merit: float) -> None:
        is_gain = merit > self.progress.get("peak", -math.inf)
        self.progress |= {"peak": merit, "stale": 0} if is_gain else {"stale": self.progress.get("stale", 0) + 1}
        if self.progress["stale"] == self.config.patience and self.done < self.span.steps:
            self._end("patience", f"there was no gain within the patience of {self.config.patience}")

    def _end(self, cause: str, words: str) -> None:
        log.info("Ending at step %d: %s.", self.span.first + self.done, words)
        self.progress |= {"steps": self.done, "ended_by": cause}
        self.span.steps = self.done

    def _time_a_step(self, loader: Batches) -> float:
        """By taking a few, which are then undone. Large images may take longer to read than to train on."""
        before = deepcopy(self.stepper.state_dict())
        self.stepper.wrap()

        def full_batches() -> Generator[Batch, None, None]:
            while True:
                with closing(loader.epoch(0)) as of_an_epoch:
                    yield from islice(of_an_epoch, max(len(loader) - 1, 1))

        with closing(full_batches()) as batches:
            count = loader.sampler.global_batch_size(0)
            seconds = min(
                self.clock.seconds_of(lambda: self.stepper.step(0, next(batches), count)) for _ in range(_TIMED_STEPS)
            )
        self.stepper.load_state_dict(before)
        return seconds


def figures_of(evaluation: Evaluation, metrics: Sequence[Metric], prefix: str, title: str) -> dict[str, float]:
    """Says them, and gives them as `metrics.jsonl` names them."""
    figures = {metric.name: evaluation.metrics[metric.name] for metric in metrics}
    listed = ", ".join(f"{name} {figure(value)}" for name, value in figures.items())
    log.info("%s: %s %s, loss %s", title, _WORDS[prefix], listed, figure(evaluation.loss))
    return {f"{prefix}_{name}": value for name, value in ({"loss": evaluation.loss} | figures).items()}


def _exit(number: int | None, step: int, saved: bool) -> NoReturn:
    outcome = "is saved" if saved else "could not be saved"
    log.info("Stopped at step %d, which %s. Run the same command to continue.", step, outcome)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + (number or signal.SIGTERM))
