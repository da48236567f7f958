"""A segmenter's loss and its scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.errors import ModelError, first_few
from visgraft.core.sample import UNLABELLED
from visgraft.data.dataset import Dataset
from visgraft.models.dense.neck import resized
from visgraft.models.dense.segmenter import STRIDE, Segmenter
from visgraft.models.given import is_given
from visgraft.models.spec import ModelSpec
from visgraft.tasks.figures import Evaluation, Part
from visgraft.tasks.framing import Framing
from visgraft.tasks.segment.metrics import summarised
from visgraft.tasks.task import Objective, blank_features

_VALUES_AT_ONCE = 1 << 25
# The report's pictures are drawn from maps of about this many pixels.
_KEPT_SIDE = 160


class Segmentation(Objective[Tensor]):
    def __init__(self, spec: ModelSpec, model: nn.Module, framing: Framing) -> None:
        super().__init__(spec, model, framing)
        self._is_ours = isinstance(model, Segmenter)
        if not (self._is_ours or is_given(spec.model)):
            raise ModelError(f"{spec.model} is no segmenter. Train one on it: visgraft train DATA --model {spec.model}")

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        if self._is_ours:
            return model(batch.images, batch.features)
        logits, due = self._scores_in(model(batch.images)), (len(batch), len(self.spec.classes))
        if not isinstance(logits, Tensor) or logits.ndim != 4 or logits.shape[:2] != due:
            found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ModelError(
                f"{self.spec.model} returns {found}, where maps of the shape ({due[0]}, {due[1]}, height, width) are "
                f"due. Give its last layer one channel for each of {first_few(self.spec.classes)}."
            )
        return logits.float()

    def loss(self, outputs: Tensor, part: Batch, totals: tuple[float, ...]) -> Tensor:
        assert part.class_maps is not None
        with torch.autocast(outputs.device.type, enabled=False):
            return image_losses(outputs, part.class_maps, self._stride(outputs), self.named_loss).sum() / totals[0]

    def comparable(self, outputs: Tensor, batch: Batch) -> Tensor:
        return resized(outputs, batch.images.shape[2:])

    def _stride(self, logits: Tensor) -> int:
        return STRIDE if self._is_ours else max(self.framing.preprocessing.size[0] // logits.shape[2], 1)

    def blank_batch(self, empty: Batch) -> Batch:
        images = torch.zeros_like(self.framing.example(empty.images.device), dtype=empty.images.dtype)
        class_maps = torch.full_like(images[:, 0], UNLABELLED, dtype=torch.int64)
        return replace(empty, images=images, keys=[""], class_maps=class_maps, features=blank_features(empty))

    def with_truth(self, batch: Batch, dataset: Dataset, indices: NDArray[np.intp]) -> Batch:
        """The map at its own size."""
        own = torch.tensor(dataset.class_map(int(indices[0])))
        return replace(batch, class_maps=own[None].to(batch.images.device))

    def score(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        assert batch.class_maps is not None
        (truth,), count = batch.class_maps, outputs.shape[1]
        found = class_map(outputs, (truth.shape[0], truth.shape[1]))
        is_labelled = truth != UNLABELLED
        # On the host, since counting has no repeatable kernel on CUDA.
        wanted, given = truth[is_labelled].cpu().long(), found[is_labelled].cpu().long()
        counts = [torch.bincount(each, minlength=count) for each in (wanted[wanted == given], wanted, given)]
        step = -(-max(found.shape) // _KEPT_SIDE)
        return {
            "counts": torch.stack(counts)[None],
            "loss": image_losses(outputs, batch.class_maps, self._stride(outputs)),
            "map": found[step // 2 :: step, step // 2 :: step].clone(),
            **({"whole": found} if self.own.metrics else {}),
        }

    def summarise(self, parts: Sequence[Part], dataset: Dataset) -> Evaluation:
        return summarised(parts, self.spec.classes)

    def compared(self, parts: Sequence[Part], evaluation: Evaluation, dataset: Dataset) -> tuple[object, object]:
        predicted = [arrays["whole"] for _, arrays in sorted(parts, key=lambda part: part[0][0])]
        return predicted, [np.array(dataset.class_map(index)) for index in range(len(dataset))]


def class_map(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """int16, for the first image. A few classes are resized at a time, so a large photo needs little memory."""
    best, labels = logits.new_full(size, -torch.inf), logits.new_zeros(size, dtype=torch.int16)
    at_once = max(_VALUES_AT_ONCE // (size[0] * size[1]), 1)
    for first in range(0, logits.shape[1], at_once):
        values, own = F.interpolate(logits[:1, first : first + at_once], size, mode="bilinear")[0].max(dim=0)
        labels, best = torch.where(values > best, (own + first).short(), labels), best.maximum(values)
    return labels


def image_losses(
    logits: Tensor, class_maps: Tensor, stride: int = STRIDE, focus: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Cross-entropy, and one less the soft IoU of the classes that the image has, which speaks for the small ones.

    Each output is trained on the shares of the classes among the pixels that it stands for.
    """
    count, classes, rows, columns = logits.shape
    size = (rows * stride, columns * stride)
    if class_maps.shape[1:] != size:
        class_maps = F.interpolate(class_maps[:, None].float(), size, mode="nearest-exact")[:, 0]
    cells = class_maps.long().view(count, rows, stride, columns, stride).transpose(2, 3).reshape(count, -1, stride**2)
    shares = logits.new_zeros(count, rows * columns, classes)
    shares.scatter_add_(2, cells.clamp(min=0), (cells != UNLABELLED) / stride**2)
    logs, labelled = logits.flatten(2).transpose(1, 2).log_softmax(dim=2), shares.sum(dim=2, keepdim=True)
    areas, probabilities = shares.sum(dim=1), logs.exp()
    entropy = -(shares * (focus(logs) if focus else logs)).sum(dim=(1, 2)) / areas.sum(dim=1).clamp(min=1)
    shared = (probabilities * shares).sum(dim=1)
    overlaps = shared / ((probabilities * labelled).sum(dim=1) + areas - shared).clamp(min=1e-6)
    return entropy + ((1 - overlaps) * (areas > 0)).sum(dim=1) / (areas > 0).sum(dim=1).clamp(min=1)
