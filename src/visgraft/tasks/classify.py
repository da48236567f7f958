"""One label an image."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn

from visgraft.augment import CenterCrop, Pipeline, Resize
from visgraft.augment.ops.base import Op
from visgraft.core.batch import Batch
from visgraft.core.console import progress
from visgraft.core.errors import ModelError
from visgraft.core.world import World
from visgraft.loading.loader import Loader
from visgraft.models.folding import foldable_pairs, folded
from visgraft.models.spec import ModelSpec
from visgraft.tasks.pipelines import normalised
from visgraft.tasks.task import Evaluation


class Classification:
    """Feeds, trains and scores the classifier that `spec` describes. See `Task`."""

    logged_metrics: tuple[str, ...] = ("accuracy",)

    def __init__(
        self,
        spec: ModelSpec,
        *,
        layout: str = "nchw",
        label_smoothing: float = 0.0,
        class_weights: torch.Tensor | None = None,
    ) -> None:
        self.spec = spec
        self._layout, self._label_smoothing, self._class_weights = layout, label_smoothing, class_weights

    def at_size(self, side: int) -> "Classification":
        """The same task on images of another size."""
        resized = copy(self)
        resized.spec = replace(self.spec, preprocessing=replace(self.spec.preprocessing, size=(side, side)))
        return resized

    def op_defaults(self) -> dict[str, Any]:
        return {"size": self.spec.preprocessing.size, "interpolation": self.spec.preprocessing.interpolation}

    def evaluation_pipeline(self) -> Pipeline:
        """The model's own preprocessing."""
        return self.training_pipeline([])

    def training_pipeline(self, ops: Sequence[Op]) -> Pipeline:
        """`ops`, then the model's normalisation. If no op resizes, images are first framed as for evaluation."""
        own = self.spec.preprocessing
        if not any(op.resizes for op in ops):
            enlarged = [math.floor(side / own.crop_fraction) for side in own.size]
            resize = Resize(enlarged if own.crop_mode == "squash" else max(enlarged), own.interpolation)
            is_cropped = any(op.crops for op in ops)
            ops = [resize, *([] if is_cropped else [CenterCrop(own.size)]), *ops]
        return normalised(ops, own, self._layout)

    def outputs(self, model: nn.Module, images: torch.Tensor) -> torch.Tensor:
        """float32 (count, classes) logits."""
        output = model(images)
        # Some models add auxiliary outputs while training.
        scores = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
        due = (len(images), len(self.spec.classes))
        if getattr(scores, "shape", None) != due:
            found = f"the shape {tuple(scores.shape)}" if hasattr(scores, "shape") else f"a {type(scores).__name__}"
            raise ModelError(
                f"{self.spec.model} returns {found}, where class scores of the shape {due} are due. Use a classifier."
            )
        return scores.float()

    def totals(self, batch: Batch, global_count: int, world: World) -> int:
        return global_count

    def loss(self, model: nn.Module, part: Batch, totals: int) -> torch.Tensor:
        assert part.labels is not None
        return self.summed_loss(self.outputs(model, part.images), part.labels) / totals

    def summed_loss(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """`labels` are class numbers, or each class's share."""
        losses = F.cross_entropy(scores, labels, reduction="none", label_smoothing=self._label_smoothing)
        if self._class_weights is None:
            return losses.sum()
        # torch's own `weight` also weighs the smoothing, which would pull every image towards the rare classes.
        weights = self._class_weights.to(scores.device)
        return (losses * (weights[labels] if labels.ndim == 1 else labels @ weights)).sum()

    def sped_up(self, model: nn.Module, device: torch.device) -> AbstractContextManager[None]:
        """A block in which `model` evaluates faster, and must not train."""
        return folded(foldable_pairs(model, self.example(device)))

    def example(self, device: torch.device) -> torch.Tensor:
        """A batch of one image, which is always the same and draws on no generator."""
        height, width = self.spec.preprocessing.size
        return torch.arange(3 * height * width, device=device).sin().view(1, 3, height, width)

    def stand_in(self, empty: Batch) -> Batch:
        images = empty.images.new_zeros(1, 3, *self.spec.preprocessing.size)
        return replace(empty, images=images, labels=empty.sizes.new_zeros(1), keys=[""])

    @torch.no_grad()
    def evaluate(self, model: nn.Module, loader: Loader, world: World | None, device: torch.device) -> Evaluation:
        """The predictions are `predicted` and `confidences`, with one entry a sample, in the dataset's order."""
        model.eval()
        parts = [torch.empty(0, 4, device=device)]
        with self.sped_up(model, device), progress("Evaluating", len(loader)) as advance:
            for batch in loader.epoch(0):
                if len(batch):
                    batch = batch.to(device, non_blocking=True)
                    assert batch.labels is not None
                    log_odds = self.outputs(model, batch.images).log_softmax(dim=1)
                    best, predicted = log_odds.max(dim=1)
                    losses = F.nll_loss(log_odds, batch.labels, reduction="none")
                    parts.append(torch.stack([predicted, best.exp(), losses, predicted == batch.labels], dim=1))
                advance()
        own = (np.concatenate(list(loader.sampler.batches(0))), torch.cat(parts).cpu().numpy())
        rows = np.empty((len(loader.dataset), 4), np.float32)
        for indices, part in world.gather(own) if world else [own]:
            rows[indices] = part
        labels, confidences, sample_losses, correct = rows.T
        metrics = {"accuracy": int(np.count_nonzero(correct)) / len(rows), "count": len(rows)}
        predictions: dict[str, NDArray[Any]] = {"predicted": labels.astype(np.int64), "confidences": confidences}
        return Evaluation(metrics, float(sample_losses.mean(dtype=np.float64)), predictions)


def class_weights(labels: NDArray[np.int64], classes: int, kind: str | None) -> torch.Tensor | None:
    """Inverse to each class's count ("balanced") or to its square root ("sqrt"), with a mean of 1 over the samples."""
    if kind not in ("balanced", "sqrt"):
        return None
    weights = np.bincount(labels, minlength=classes).clip(min=1) ** (-1.0 if kind == "balanced" else -0.5)
    return torch.from_numpy(weights / weights[labels].mean()).float()
