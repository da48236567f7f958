"""Writes one line of `metrics.jsonl` a step, and stops the run at a loss that is not finite."""

import json
import math
from functools import partial
from typing import Any

import numpy as np
import torch

from visgraft.core.errors import RunError
from visgraft.core.world import World
from visgraft.runs.metrics import encode_line
from visgraft.runs.run import Run
from visgraft.runs.tensorboard import TensorBoardLog
from visgraft.tasks.own_code import Observer, OwnCodeError, running

# Reading a loss makes the CPU wait for the GPU, so they are read this many at a time.
_STEPS_A_READING = 20


class MetricsWriter:
    """Lines wait here until `flush`, which must come before anything is saved. The observer sees each that is written.

    Attributes:
        is_told_to_stop: The observer has returned True.
    """

    def __init__(self, run: Run, world: World, has_board: bool, step: int, observe: Observer | None = None) -> None:
        """`step` is the one that the run stands at."""
        self.loss_note = ""  # For the progress bar, once a loss has been read.
        self.is_told_to_stop = False
        self._run, self._world, self._observe = run, world, observe
        self._board = TensorBoardLog(run.folder / "tensorboard", step + 1) if has_board and world.is_main else None
        self._most_waiting = 1 if world.device.type == "cpu" or observe is not None else _STEPS_A_READING
        self._waiting: list[tuple[int, torch.Tensor | None, dict[str, Any]]] = []
        self._failure: OwnCodeError | None = None

    def add(self, step: int, loss: torch.Tensor | None, **values: Any) -> None:
        """`loss` is this rank's share, or None for a line that has none or the whole among its `values`."""
        self._waiting.append((step, loss, values))

    def add_to_latest(self, **values: Any) -> None:
        self._waiting[-1][2].update(values)

    def take_latest(self) -> dict[str, Any]:
        """A line that could not be completed, as plain values for `put_back`. Every rank calls it."""
        step, loss, values = self._waiting.pop()
        return {"step": step, **({} if loss is None else {"loss": self._world.sum(loss).item()}), **values}

    def put_back(self, line: dict[str, Any]) -> None:
        self._waiting.append((line.pop("step"), None, line))

    def note(self, step: int, **values: Any) -> None:
        """A line of figures that belongs to no step of the optimiser."""
        self.add(step, None, **values)
        self.flush()

    def flush_if_due(self) -> None:
        if len(self._waiting) >= self._most_waiting:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        shares = [loss for _, loss, _ in waiting if loss is not None]
        losses = iter(self._world.sum(torch.stack(shares)).tolist() if shares else ())
        for step, share, values in waiting:
            self._write(step, values if share is None else {"loss": next(losses), **values})

    def raise_any_failure(self) -> None:
        """The observer's error waits for this, since a line may be written where the run cannot be saved."""
        if failure := self._failure:
            raise failure

    def _write(self, step: int, values: dict[str, Any]) -> None:
        require_finite(values.get("loss", 0.0), "loss", step)
        require_finite(values.get("val_loss", 0.0), "validation loss", step)
        self._run.log(step, **values)
        if self._board:
            self._board.add(step, values)
        if "loss" in values:
            self.loss_note = f"loss {values['loss']:.3f}"
        if self._observe is not None and self._failure is None:
            try:
                self.is_told_to_stop |= self._world.on_main(partial(_wants_to_stop, self._observe, step, values))
            except OwnCodeError as error:
                self._failure = error

    def close(self) -> None:
        if self._board:
            self._board.close()


def _wants_to_stop(observe: Observer, step: int, values: dict[str, Any]) -> bool:
    with running("the observer"):
        answer = observe(json.loads(encode_line(step, values)))
    # A tracker's own function may return anything, such as a count or a handle.
    return isinstance(answer, bool | np.bool_) and bool(answer)


def require_finite(value: float, name: str, step: int) -> None:
    if not math.isfinite(value):
        cause = "Start again in a new --out with a lower --lr, or with --set optim.clip=1 or --set precision=fp32."
        raise RunError(
            f"the {name} is {value} at step {step}, which is not finite, so the run was stopped. "
            + (cause if step else "The starting weights give no finite output; check them.")
        )
