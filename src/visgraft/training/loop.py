"""The training loop."""

import signal
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from visgraft.config.schema import Config
from visgraft.core.console import log, progress
from visgraft.core.world import World
from visgraft.loading.loader import Loader
from visgraft.runs.run import Run
from visgraft.runs.signals import StopRequest
from visgraft.runs.tensorboard import TensorBoardLog
from visgraft.tasks.task import Task
from visgraft.training.freezing import FreezeSchedule
from visgraft.training.journal import Journal, require_finite
from visgraft.training.stepper import Stepper


@dataclass
class Loop:
    """Trains from the newest checkpoint of `run` to the last step, and leaves the chosen weights in the model."""

    config: Config
    world: World
    task: Task
    stepper: Stepper
    freezing: FreezeSchedule
    train_loader: Loader
    early_loader: Loader  # For the first `early_epochs`.
    val_loader: Loader
    fit_head: Callable[[], None] | None

    def __post_init__(self) -> None:
        self.total_steps = self.stepper.total_steps
        # The final model so far: its step, metrics and predictions, and its weights unless they are the live ones.
        self.chosen: dict[str, Any] = {}
        self._progress: dict[str, Any] = {"started": False}

    @property
    def start_figures(self) -> dict[str, float]:
        """Those of a validation before the first step, named as in `metrics.jsonl`, which has no line for step 0."""
        return self._progress.get("figures", {})

    def finish(self, run: Run) -> None:
        step = run.resume(**self._stateful())
        if self._progress["started"]:
            log.info("Continuing from step %d of %d.", step, self.total_steps)
        else:
            self._start(run)
        shows_board = self.config.tensorboard and self.world.is_main
        journal = Journal(
            run, self.world, TensorBoardLog(run.folder / "tensorboard", step + 1) if shows_board else None
        )
        with closing(journal), StopRequest() as stop, progress("Training", self.total_steps, step) as advance:
            self._train(run, step, journal, stop, advance)
        if self.chosen["weights"] is not None:
            self.stepper.evaluated.load_state_dict(self.chosen["weights"])

    def _train(self, run: Run, step: int, journal: Journal, stop: StopRequest, advance: Callable[..., None]) -> None:
        first = step
        while step < self.total_steps:
            epoch, start = divmod(step, len(self.train_loader))
            loader = self.early_loader if epoch < (self.config.early_epochs or 0) else self.train_loader
            if self.freezing.advance_to(epoch) or step == first:
                self.stepper.wrap()
            with closing(loader.epoch(epoch, start)) as batches:
                for position, batch in enumerate(batches, start):
                    loss = self.stepper.step(step, batch, loader.sampler.global_batch_size(position))
                    step += 1
                    journal.add(step, loss, epoch=epoch + 1, lr=self.stepper.learning_rate)
                    if step % (len(loader) * self.config.validate_every) == 0 or step == self.total_steps:
                        journal.add_to_latest(**self._validate(step, f"Epoch {epoch + 1}/{self.config.epochs}"))
                    stopping = self.world.any(stop.signal)
                    if stopping or step == self.total_steps or run.due(step):
                        journal.flush()
                        saved = self._save(run, step)
                        if stopping:
                            _exit(stop.signal, step, saved)
                    journal.flush_if_due()
                    advance(note=f"epoch {epoch + 1}/{self.config.epochs}  loss {journal.latest_loss:.3f}")

    def _start(self, run: Run) -> None:
        is_fitted = self.fit_head is not None
        if self.fit_head:
            self.fit_head()
        if self.stepper.ema:
            self.stepper.ema.module.load_state_dict(self.stepper.model.state_dict())
        if is_fitted or not self.total_steps:
            self._progress["figures"] = self._validate(0, "Fitted head" if is_fitted else "Start")
            require_finite(self.start_figures["val_loss"], "validation loss", 0)
        self._progress["started"] = True
        if is_fitted:
            self._save(run, 0)

    def _validate(self, step: int, title: str) -> dict[str, float]:
        """Keeps the model if it is the one to save so far, and returns the figures to log."""
        model = self.stepper.evaluated
        self.stepper.share_buffers()
        evaluation = self.task.evaluate(model, self.val_loader, self.world, self.world.device)
        metrics, deciding = evaluation.metrics, self.task.logged_metrics[0]
        figures = ", ".join(f"{name} {metrics[name]:.3f}" for name in self.task.logged_metrics)
        log.info("%s: validation %s, loss %.3f", title, figures, evaluation.loss)
        is_last = step == self.total_steps
        if self.config.final_model == "last":
            is_chosen = is_last
        else:
            is_chosen = not self.chosen or metrics[deciding] >= self.chosen["metrics"][deciding]
        if is_chosen:
            self.chosen.update(
                step=step,
                metrics=metrics,
                **evaluation.predictions,
                weights=None if is_last else {name: _kept(value) for name, value in model.state_dict().items()},
            )
        return {"val_loss": evaluation.loss} | {f"val_{name}": metrics[name] for name in self.task.logged_metrics}

    def _save(self, run: Run, step: int) -> bool:
        # A step with a finite loss can still leave weights that are not, and a run could never go on from those.
        if not all(torch.stack([weights.isfinite().all() for weights in self.stepper.model.parameters()]).tolist()):
            require_finite(torch.nan, "value of some weights", step)
        return run.save(step, **self._stateful())

    def _stateful(self) -> dict[str, Any]:
        return {"trainer": self.stepper, "chosen": self.chosen, "progress": self._progress}


def _kept(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _exit(number: int | None, step: int, saved: bool) -> NoReturn:
    outcome = "is saved" if saved else "could not be saved"
    log.info("Stopped at step %d, which %s. Run the same command to continue.", step, outcome)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
