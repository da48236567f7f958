"""The loss, metrics and thresholds of a model that gives tags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from visgraft.core.batch import Batch
from visgraft.core.errors import first_few
from visgraft.data.dataset import Dataset
from visgraft.models.spec import ModelSpec
from visgraft.tasks.evaluate import in_dataset_order, truth_rows
from visgraft.tasks.figures import Evaluation, Part
from visgraft.tasks.linear_head import FittedHead
from visgraft.tasks.multilabel.head import fit_tags
from visgraft.tasks.multilabel.metrics import choose_threshold, tag_metrics, thresholds_of
from visgraft.tasks.ridge import Ridge
from visgraft.tasks.whole_image import RidgeObjective


class Tagging(RidgeObjective):
    """Thresholds come from training images alone: with the fitted head, or else from the final model."""

    def summed_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.named_loss is None:
            return F.binary_cross_entropy_with_logits(scores, labels.to(scores), reduction="sum")
        present, absent = (self.named_loss(F.logsigmoid(each)) for each in (scores, -scores))
        return -(labels * present + (1 - labels) * absent).sum()

    def score(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        assert batch.labels is not None
        losses = F.binary_cross_entropy_with_logits(outputs, batch.labels, reduction="none").sum(dim=1)
        return {"probabilities": outputs.sigmoid(), "losses": losses}

    def summarise(self, parts: Sequence[Part], dataset: Dataset) -> Evaluation:
        """The predictions are `probabilities`, with a row a sample."""
        found, tags = in_dataset_order(parts), self.spec.classes
        loss = float(found.pop("losses").mean(dtype=np.float64))
        metrics = tag_metrics(truth_rows(dataset) > 0, found["probabilities"], thresholds_of(self.spec), tags)
        absent = [repr(name) for name in tags if name not in metrics["per_class"]]
        note = f"map and f1 leave out the tags that no validation image has: {first_few(absent)}."
        return Evaluation(metrics, loss, found, [note] if absent else [])

    def compared(self, parts: Sequence[Part], evaluation: Evaluation, dataset: Dataset) -> tuple[object, object]:
        return evaluation.predictions["probabilities"].copy(), (truth_rows(dataset) > 0).astype(np.int64)

    def take_over(self, earlier: ModelSpec, rows: Sequence[int | None]) -> None:
        if self.spec.thresholds and earlier.thresholds:
            pairs = zip(rows, self.spec.thresholds, strict=True)
            self.load_state_dict({"thresholds": [own if at is None else earlier.thresholds[at] for at, own in pairs]})

    def solve_head(self, ridge: Ridge, truth: Tensor, *, to_tune: bool) -> FittedHead:
        return fit_tags(ridge, truth)

    @property
    def needs_calibration(self) -> bool:
        return self.spec.thresholds is None

    def calibrate(self, on_training: Evaluation, dataset: Dataset) -> None:
        columns = (truth_rows(dataset).T > 0, on_training.predictions["probabilities"].T)
        self.load_state_dict({"thresholds": list(map(choose_threshold, *columns))})

    def state_dict(self) -> dict[str, object]:
        return {} if self.spec.thresholds is None else {"thresholds": list(self.spec.thresholds)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self.spec = replace(self.spec, thresholds=tuple(state["thresholds"]))
