"""Writes one line of `metrics.jsonl` a step, and stops the run at a loss that is not finite."""

import math
from typing import Any

import torch

from visgraft.core.errors import RunError
from visgraft.core.world import World
from visgraft.runs.run import Run
from visgraft.runs.tensorboard import TensorBoardLog

# Reading a loss makes the CPU wait for the GPU, so they are read this many at a time.
_STEPS_A_READING = 20


class MetricsWriter:
    """Lines wait here until `flush`, which must come before anything is saved."""

    def __init__(self, run: Run, world: World, has_board: bool, step: int) -> None:
        """`step` is the one that the run stands at."""
        self.loss_note = ""  # For the progress bar, once a loss has been read.
        self._run, self._world = run, world
        self._board = TensorBoardLog(run.folder / "tensorboard", step + 1) if has_board and world.is_main else None
        self._most_waiting = 1 if world.device.type == "cpu" else _STEPS_A_READING
        self._waiting: list[tuple[int, torch.Tensor, dict[str, Any]]] = []

    def add(self, step: int, loss: torch.Tensor, **values: Any) -> None:
        self._waiting.append((step, loss, values))

    def add_to_latest(self, **values: Any) -> None:
        self._waiting[-1][2].update(values)

    def note(self, step: int, **values: Any) -> None:
        """A line of figures that belongs to no step of the optimiser."""
        self.flush()
        require_finite(values.get("val_loss", 0.0), "validation loss", step)
        self._run.log(step, **values)
        if self._board:
            self._board.add(step, values)

    def flush_if_due(self) -> None:
        if len(self._waiting) >= self._most_waiting:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        losses = self._world.sum(torch.stack([loss for _, loss, _ in waiting])).tolist()
        for (step, _, values), loss in zip(waiting, losses, strict=True):
            require_finite(loss, "loss", step)
            require_finite(values.get("val_loss", 0.0), "validation loss", step)
            self._run.log(step, loss=loss, **values)
            if self._board:
                self._board.add(step, {"loss": loss, **values})
            self.loss_note = f"loss {loss:.3f}"

    def close(self) -> None:
        if self._board:
            self._board.close()


def require_finite(value: float, name: str, step: int) -> None:
    if not math.isfinite(value):
        cause = "Start again in a new --out with a lower --lr, or with --set optim.clip=1 or --set precision=fp32."
        raise RunError(
            f"the {name} is {value} at step {step}, which is not finite, so the run was stopped. "
            + (cause if step else "The starting weights give no finite output; check them.")
        )
