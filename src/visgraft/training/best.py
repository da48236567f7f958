"""The model that a run will end with."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from visgraft.models.spec import ModelSpec
from visgraft.runs.saved_model import SavedModel
from visgraft.tasks.figures import Arrays, Evaluation, Metric, Metrics

_OWN_KEYS = ("step", "metrics", "loss", "weights")


class Best:
    """The best so far by `metric`, the later one on a tie; or, without a metric, the last.

    Attributes:
        state: For checkpoints: its step, metrics and predictions, and its weights unless they are the live ones.
    """

    def __init__(self, metric: Metric | None) -> None:
        self.state: dict[str, Any] = {}
        self._metric = metric

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def metrics(self) -> Metrics:
        return self.state["metrics"]

    @property
    def predictions(self) -> Arrays:
        return {name: np.asarray(values) for name, values in self.state.items() if name not in _OWN_KEYS}

    def offer(self, step: int, evaluation: Evaluation, model: nn.Module, is_last: bool) -> None:
        if self._is_beaten_by(evaluation.figures, is_last):
            weights = None if is_last else {name: _kept(value) for name, value in model.state_dict().items()}
            self.state.update(step=step, weights=weights)
            self.revise(evaluation)

    def revise(self, evaluation: Evaluation) -> None:
        """Take a new evaluation of the same weights."""
        self.state.update(metrics=evaluation.metrics, loss=evaluation.loss, **evaluation.predictions)

    def rescore(self, model: nn.Module, evaluate: Callable[[], Evaluation]) -> None:
        """Evaluate the kept weights again, on validation data that has changed. `model` is left as it was."""
        if self.state:
            live = {name: _kept(value) for name, value in model.state_dict().items()}
            self.load_into(model)
            self.revise(evaluate())
            model.load_state_dict(live)

    def so_far(self, step: int, spec: ModelSpec, model: nn.Module) -> SavedModel:
        """The kept weights, or before there are any, those of `model` at `step`."""
        weights = self.state.get("weights") or model.state_dict()
        return SavedModel(spec.to_metadata(), weights, self.state.get("step", step), is_best=bool(self.state))

    def load_into(self, model: nn.Module) -> None:
        if self.state["weights"] is not None:
            model.load_state_dict(self.state["weights"])

    def _is_beaten_by(self, metrics: Metrics, is_last: bool) -> bool:
        if self._metric is None:
            return is_last
        if not self.state:
            return True
        return self._metric.merit(metrics) >= self._metric.merit({"loss": self.state.get("loss"), **self.metrics})


def _kept(value: object) -> object:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
