"""One label an image."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from visgraft.augment import CenterCrop, Normalize, Pipeline, RandomResizedCrop, Rescale, Resize
from visgraft.augment.ops.base import Op
from visgraft.core.batch import Batch
from visgraft.core.console import progress
from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.world import World
from visgraft.loading.loader import Loader
from visgraft.models.spec import ModelSpec
from visgraft.tasks.task import Evaluation


class Classification:
    """Feeds, trains and scores the classifier that `spec` describes. See `Task`."""

    logged_metrics: tuple[str, ...] = ("accuracy",)

    def __init__(self, spec: ModelSpec, *, layout: str = "nchw", label_smoothing: float = 0.0) -> None:
        self.spec = spec
        self.label_smoothing = label_smoothing
        self._layout = layout

    def op_defaults(self) -> dict[str, Any]:
        return {"size": self.spec.preprocessing.size, "interpolation": self.spec.preprocessing.interpolation}

    def evaluation_pipeline(self) -> Pipeline:
        """The model's own preprocessing."""
        return self.training_pipeline([])

    def training_pipeline(self, ops: Sequence[Op]) -> Pipeline:
        """`ops`, then the model's normalisation. If no op sets a size, images are first framed as for evaluation."""
        own = self.spec.preprocessing
        if any(isinstance(op, Normalize | Rescale) for op in ops):
            raise ConfigError("leave Normalize and Rescale out of `augment`: the model's own normalisation is added.")
        if not any(isinstance(op, RandomResizedCrop | Resize | CenterCrop) for op in ops):
            enlarged = [math.floor(side / own.crop_fraction) for side in own.size]
            resize = Resize(enlarged if own.crop_mode == "squash" else max(enlarged), own.interpolation)
            ops = [resize, CenterCrop(own.size), *ops]
        return Pipeline([*ops, Rescale(), Normalize(own.mean, own.std)], layout=self._layout)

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
        scores = self.outputs(model, part.images)
        return F.cross_entropy(scores, part.labels, reduction="sum", label_smoothing=self.label_smoothing) / totals

    def stand_in(self, empty: Batch) -> Batch:
        images = empty.images.new_zeros(1, 3, *self.spec.preprocessing.size)
        return replace(empty, images=images, labels=empty.sizes.new_zeros(1), keys=[""])

    @torch.no_grad()
    def evaluate(self, model: nn.Module, loader: Loader, world: World | None, device: torch.device) -> Evaluation:
        """The predictions are `predicted` and `confidences`, with one entry a sample, in the dataset's order."""
        model.eval()
        parts = [torch.empty(0, 4, device=device)]
        with progress("Evaluating", len(loader)) as advance:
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
        predictions = {"predicted": labels.astype(np.int64), "confidences": confidences}
        return Evaluation(metrics, float(sample_losses.mean(dtype=np.float64)), predictions)
