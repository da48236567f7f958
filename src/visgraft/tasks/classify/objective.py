"""A classifier's loss, metrics and fitted head."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.data.dataset import Dataset
from visgraft.models.output_scale import OutputScale
from visgraft.tasks.classify.calibration import FACTORS, calibration_error, confidence_at_each_factor, fit_factor
from visgraft.tasks.classify.head import fit_classes, with_new_rows
from visgraft.tasks.classify.metrics import class_metrics
from visgraft.tasks.evaluate import in_dataset_order, truth_rows
from visgraft.tasks.figures import Evaluation, Part
from visgraft.tasks.linear_head import FittedHead
from visgraft.tasks.ridge import Ridge
from visgraft.tasks.score_objective import ScoreObjective


class Classification(ScoreObjective):
    _label_smoothing = 0.0
    _class_weights: Tensor | None = None

    def prepare(self, model: nn.Module, settings: Config, train: Dataset) -> None:
        assert train.labels is not None
        self._label_smoothing = settings.optim.label_smoothing or 0.0
        weights = class_weights(train.labels, len(self.spec.classes), settings.optim.class_weights)
        self._class_weights = None if weights is None else weights.to(next(model.parameters()).device)

    def summed_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """`labels` are class numbers, or each class's share."""
        losses = self._losses(scores, labels)
        if self._class_weights is None:
            return losses.sum()
        # torch's own `weight` also weighs the smoothing, which would pull every image towards the rare classes.
        weights = self._class_weights.to(scores.device)
        return (losses * (weights[labels] if labels.ndim == 1 else labels @ weights)).sum()

    def _losses(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.named_loss is None:
            return F.cross_entropy(scores, labels, reduction="none", label_smoothing=self._label_smoothing)
        logs, smoothing = self.named_loss(scores.log_softmax(dim=1)), self._label_smoothing
        right = logs.gather(1, labels[:, None])[:, 0] if labels.ndim == 1 else (logs * labels).sum(dim=1)
        return -(1 - smoothing) * right - smoothing * logs.mean(dim=1)

    def score(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        assert batch.labels is not None
        log_probabilities = outputs.log_softmax(dim=1)
        best, predicted = log_probabilities.max(dim=1)
        # A class that the model lacks has no loss.
        is_known = batch.labels < outputs.shape[1]
        losses = F.nll_loss(log_probabilities, batch.labels * is_known, reduction="none")
        for_metrics = {"probabilities": log_probabilities.exp()} if self.own.metrics else {}
        return {"predicted": predicted, "confidences": best.exp(), "losses": losses, **for_metrics}

    def summarise(self, parts: Sequence[Part], dataset: Dataset) -> Evaluation:
        """The predictions are `predicted` and `confidences`, with one entry a sample.

        Classes of `dataset` that the model lacks come after its own, and are in no figure.
        """
        found, labels, classes = in_dataset_order(parts), truth_rows(dataset), self.spec.classes
        is_known = labels < len(classes)
        loss = float(found.pop("losses")[is_known].mean(dtype=np.float64))
        metrics = class_metrics(labels[is_known], found["predicted"][is_known], found["confidences"][is_known], classes)
        return Evaluation(metrics, loss, found)

    def for_confidence(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"at_each_factor": confidence_at_each_factor(outputs)}

    def fit_confidence(self, evaluation: Evaluation, dataset: Dataset) -> tuple[OutputScale, Evaluation]:
        """Its `ece` judges each image by a factor that was fitted without it."""
        found, count = dict(evaluation.predictions), len(self.spec.classes)
        at_each_factor, is_right = found.pop("at_each_factor"), found["predicted"] == truth_rows(dataset)
        chosen, left_out = fit_factor(at_each_factor, is_right)
        found["confidences"], factor = at_each_factor[:, chosen], float(FACTORS[chosen])
        metrics = evaluation.metrics | {"ece": calibration_error(left_out, is_right)}
        scale = OutputScale((0.0,) * count, (factor,) * count, (False,) * count)
        return scale, replace(evaluation, metrics=metrics, predictions=found)

    def compared(self, parts: Sequence[Part], evaluation: Evaluation, dataset: Dataset) -> tuple[object, object]:
        return evaluation.predictions["predicted"].copy(), truth_rows(dataset).copy()

    def beside_known(self, fitted: FittedHead, known: FittedHead, is_known: Tensor, truth: Tensor) -> FittedHead:
        return with_new_rows(fitted, known, is_known, truth, self._class_weights)

    def solve_head(self, ridge: Ridge, truth: Tensor, *, to_tune: bool) -> FittedHead:
        smoothing = self._label_smoothing if to_tune else 0.0
        return fit_classes(ridge, truth, len(self.spec.classes), self._class_weights, smoothing)


def class_weights(labels: NDArray[np.int64], classes: int, kind: str | None) -> Tensor | None:
    """Inverse to each class's count ("balanced") or to its square root ("sqrt"), with a mean of 1 over the samples."""
    if kind not in ("balanced", "sqrt"):
        return None
    weights = np.bincount(labels, minlength=classes).clip(min=1) ** (-1.0 if kind == "balanced" else -0.5)
    return torch.from_numpy(weights / weights[labels].mean()).float()
