"""A classifier's loss, metrics and fitted head."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.data.dataset import Dataset
from visgraft.tasks.evaluate import in_dataset_order
from visgraft.tasks.score_objective import ScoreObjective
from visgraft.tasks.task import Evaluation, Part

# Times the squared weights, over the sample count, for features of unit length on average. A head that fits
# the training images more tightly leaves no errors for fine-tuning to learn from.
_PENALTY = 0.1
# Up to this many multiplications an iteration, the fit runs to convergence in float64.
_SMALL_PROBLEM = 1e8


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
        losses = F.cross_entropy(scores, labels, reduction="none", label_smoothing=self._label_smoothing)
        if self._class_weights is None:
            return losses.sum()
        # torch's own `weight` also weighs the smoothing, which would pull every image towards the rare classes.
        weights = self._class_weights.to(scores.device)
        return (losses * (weights[labels] if labels.ndim == 1 else labels @ weights)).sum()

    def score(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        assert batch.labels is not None
        log_probabilities = outputs.log_softmax(dim=1)
        best, predicted = log_probabilities.max(dim=1)
        losses = F.nll_loss(log_probabilities, batch.labels, reduction="none")
        return {"predicted": predicted, "confidences": best.exp(), "losses": losses}

    def summarise(self, parts: Sequence[Part], dataset: Dataset) -> Evaluation:
        """The predictions are `predicted` and `confidences`, with one entry a sample."""
        found = in_dataset_order(parts)
        loss = float(found.pop("losses").mean(dtype=np.float64))
        accuracy = int(np.count_nonzero(found["predicted"] == dataset.labels)) / len(dataset)
        return Evaluation({"accuracy": accuracy, "count": len(dataset)}, loss, found)

    def solve_head(self, features: Tensor, truth: Tensor, has_bias: bool) -> tuple[Tensor, Tensor]:
        """Penalised logistic regression with the loss that fine-tuning will use, by L-BFGS."""
        classes = len(self.spec.classes)
        is_small = features.numel() * classes <= _SMALL_PROBLEM
        features = features.double() if is_small else features
        # One centre and one scale make the penalty mean the same for every backbone.
        centre = features.mean(dim=0) * has_bias
        spread = (features - centre).square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
        inputs = (features - centre) / spread
        weight = inputs.new_zeros(classes, inputs.shape[1], requires_grad=True)
        bias = inputs.new_zeros(classes, requires_grad=True)
        solver = torch.optim.LBFGS(
            [weight, bias], max_iter=300 if is_small else 100, history_size=20, line_search_fn="strong_wolfe",
            tolerance_grad=1e-10, tolerance_change=1e-16,
        )  # fmt: skip

        def penalised_loss() -> Tensor:
            solver.zero_grad()
            loss = self.summed_loss(F.linear(inputs, weight, bias * has_bias), truth)
            loss = (loss + _PENALTY * weight.square().sum()) / len(inputs)
            loss.backward()
            return loss

        solver.step(penalised_loss)
        scaled = weight.detach() / spread
        return scaled, bias.detach() - scaled @ centre


def class_weights(labels: NDArray[np.int64], classes: int, kind: str | None) -> Tensor | None:
    """Inverse to each class's count ("balanced") or to its square root ("sqrt"), with a mean of 1 over the samples."""
    if kind not in ("balanced", "sqrt"):
        return None
    weights = np.bincount(labels, minlength=classes).clip(min=1) ** (-1.0 if kind == "balanced" else -0.5)
    return torch.from_numpy(weights / weights[labels].mean()).float()
