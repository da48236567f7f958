"""The loss and metrics of a model that gives values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.devices import to_device
from visgraft.data.dataset import Dataset
from visgraft.models.output_scale import OutputScale
from visgraft.models.spec import ModelSpec
from visgraft.tasks.evaluate import in_dataset_order, truth_rows
from visgraft.tasks.figures import Evaluation, Part
from visgraft.tasks.linear_head import FittedHead
from visgraft.tasks.regress.head import as_settled, fit_values, floored, floors_of, plain_scale
from visgraft.tasks.regress.metrics import value_metrics
from visgraft.tasks.ridge import Ridge
from visgraft.tasks.whole_image import RidgeObjective

# In standard deviations of the target. Larger errors count by their size and not its square, so no outlier takes over.
_SQUARED_UP_TO = 0.5
# A target further out pulls no harder, and could only make the loss overflow.
_FURTHEST = 1e4


class Regression(RidgeObjective):
    """A network in training gives standardised values. One that was read from a file applies its scale itself."""

    _is_bare = False
    _floors: Tensor | None = None

    def prepare(self, model: nn.Module, settings: Config, train: Dataset) -> None:
        super().prepare(model, settings, train)
        values = torch.as_tensor(truth_rows(train))
        self.spec = replace(self.spec, output_scale=plain_scale(values))
        self._is_bare, self._floors = True, floors_of(values).float().to(next(model.parameters()).device)

    def summed_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self._floors is not None and any(self._scale.log):
            labels = floored(labels, to_device(torch.tensor(self._scale.log), labels.device), self._floors.to(labels))
        targets = self._scale.standardise(labels).clamp(-_FURTHEST, _FURTHEST)
        summed = self.named_loss or partial(F.smooth_l1_loss, reduction="sum", beta=_SQUARED_UP_TO)
        return summed(scores, targets) / scores.shape[1]

    def comparable(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self._scale.restore(outputs)

    def score(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"values": self._scale.restore(outputs) if self._is_bare else outputs}

    def summarise(self, parts: Sequence[Part], dataset: Dataset) -> Evaluation:
        """The predictions are `values`, with a row a sample."""
        found, truth = in_dataset_order(parts), truth_rows(dataset)
        scores = self._scale.standardise(torch.as_tensor(found["values"]).double())
        loss = float(self.summed_loss(scores, torch.as_tensor(truth))) / len(truth)
        return Evaluation(value_metrics(truth, found["values"], self.spec.classes), loss, found)

    def compared(self, parts: Sequence[Part], evaluation: Evaluation, dataset: Dataset) -> tuple[object, object]:
        return evaluation.predictions["values"].copy(), truth_rows(dataset).copy()

    def take_over(self, earlier: ModelSpec, rows: Sequence[int | None]) -> None:
        count, own = len(earlier.classes), as_settled(self._scale)
        kept = as_settled(earlier.output_scale or _unscaled(count))
        self.load_state_dict(
            {
                name: [new if at is None else kept[name][at] for at, new in zip(rows, own[name], strict=True)]
                for name in own
            }
        )

    def solve_head(self, ridge: Ridge, truth: Tensor, *, to_tune: bool) -> FittedHead:
        return fit_values(ridge, truth)

    def state_dict(self) -> dict[str, object]:
        return as_settled(self._scale)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.spec = replace(self.spec, output_scale=OutputScale(**{name: tuple(each) for name, each in state.items()}))

    @property
    def _scale(self) -> OutputScale:
        """A model file from a user's own loop may have none, and then its outputs are the values."""
        return self.spec.output_scale or _unscaled(len(self.spec.classes))


def _unscaled(count: int) -> OutputScale:
    return OutputScale((0.0,) * count, (1.0,) * count, (False,) * count)
