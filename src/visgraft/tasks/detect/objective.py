"""A detector's loss and its scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.images.header import stored_shape
from visgraft.data.targets.annotation import Annotation
from visgraft.data.targets.boxes import Boxes, upright_annotation
from visgraft.models.detector_head import Detector
from visgraft.models.spec import ModelSpec
from visgraft.tasks.detect.metrics import MOST_LVIS_DETECTIONS, average_precision, most_detections
from visgraft.tasks.detect.tiling import Tiles
from visgraft.tasks.figures import Evaluation, Part
from visgraft.tasks.framing import Framing
from visgraft.tasks.task import Objective, blank_features

_FOUND = ("boxes", "box_labels", "confidences")


@dataclass(frozen=True)
class Queries:
    """A detector's `scores` and `boxes`, and the two sums of its loss if the images had boxes to find."""

    scores: Tensor
    boxes: Tensor
    loss_sums: Tensor | None
    one_class_each: bool

    def ranked(self, size: tuple[int, int], most: int | None = None) -> dict[str, Tensor]:
        """The first image's `boxes` in the pixels of `size`, `box_labels` and `confidences`, the likeliest first."""
        # As in transformers: under a softmax a query offers its likeliest class, and under sigmoids any number.
        confidences, labels = self.scores[0].topk(1 if self.one_class_each else self.scores.shape[2], dim=1)
        kept = confidences.flatten().argsort(descending=True, stable=True)[:most]
        corners = self.boxes[0, kept // labels.shape[1]].clamp(0, 1) * self.boxes.new_tensor([size[1], size[0]] * 2)
        return dict(zip(_FOUND, (corners, labels.flatten()[kept], confidences.flatten()[kept]), strict=True))


class Candidates(NamedTuple):
    """What a user's loss gets: a detector's `scores` and `boxes`, and the mean of its own `loss` on that batch."""

    scores: Tensor
    boxes: Tensor
    loss: Tensor


class Detection(Objective[Queries]):
    def __init__(self, spec: ModelSpec, model: nn.Module, framing: Framing) -> None:
        super().__init__(spec, model, framing)
        self._detector = cast(Detector, model)
        self._detector.pad_size = framing.preprocessing.pad_size

    def prepare(self, model: nn.Module, settings: Config, train: Dataset) -> None:
        if settings.deterministic and next(model.parameters()).is_cuda and not self._detector.is_repeatable_on_cuda:
            raise ConfigError(
                f"{self.spec.model} cannot train with deterministic=true on CUDA, where torch has no repeatable kernel "
                "for its attention (grid_sample). Leave that setting out, or use --device cpu or a model such as DETR."
            )

    def training_data(self, train: Dataset) -> Dataset:
        tile = self.spec.options.get("tile_size")
        return Tiles(train, self.framing.preprocessing.size, tile) if tile else train

    @property
    def training_framing(self) -> Framing:
        tile = self.spec.options.get("tile_size")
        return self.framing.at_size((tile[0], tile[1])) if tile else self.framing

    def outputs(self, model: nn.Module, batch: Batch) -> Queries:
        targets = batch.targets if batch.targets and "boxes" in batch.targets[0] else None
        cached = {} if batch.features is None else {"features": batch.features}
        scores, boxes, *sums = model(batch.images, batch.padding_mask, targets, **cached)
        return Queries(scores, boxes, sums[0] if sums else None, self._detector.has_no_object_class)

    def totals(self, batch: Batch, global_count: int, world: World) -> tuple[float, ...]:
        boxes = sum(len(target["labels"]) for target in batch.targets or ())
        return self._detector.normalisers(global_count, int(world.sum(torch.tensor(boxes, device="cpu"))))

    def loss(self, outputs: Queries, part: Batch, totals: tuple[float, ...]) -> Tensor:
        assert outputs.loss_sums is not None
        return outputs.loss_sums[0] / totals[0] + outputs.loss_sums[1] / totals[1]

    def comparable(self, outputs: Queries, batch: Batch) -> Candidates:
        totals = self._detector.normalisers(len(batch), sum(len(target["labels"]) for target in batch.targets or ()))
        return Candidates(outputs.scores, outputs.boxes, self.loss(outputs, batch, totals))

    def blank_batch(self, empty: Batch) -> Batch:
        images = torch.zeros_like(self.training_framing.example(empty.images.device), dtype=empty.images.dtype)
        target = {"boxes": images.new_zeros(0, 4), "labels": empty.sizes.new_zeros(0)}
        return replace(
            empty, images=images, keys=[""], targets=[target], padding_mask=None, features=blank_features(empty)
        )

    def score(self, outputs: Queries, batch: Batch) -> dict[str, Tensor]:
        assert batch.targets is not None and outputs.loss_sums is not None
        (target,) = batch.targets
        facts = {"size": torch.tensor(target["original_size"]), "box_count": torch.tensor(len(target["labels"]))}
        return outputs.ranked(target["original_size"], MOST_LVIS_DETECTIONS) | facts | {"loss_sums": outputs.loss_sums}

    def summarise(self, parts: Sequence[Part], dataset: Dataset) -> Evaluation:
        """The predictions have a row for each detection: its `image_indices`, and what `Queries.ranked` gives."""
        images = [arrays for _, arrays in sorted(parts, key=lambda part: part[0][0])]
        truths = [_truth(dataset, index, tuple(each["size"].tolist())) for index, each in enumerate(images)]
        if isinstance(dataset.truth, Boxes):
            truths = [dataset.truth.as_scored(index, truth) for index, truth in enumerate(truths)]
        most = most_detections(truths)
        # Our detector fills its rows up with zeros.
        counts = [np.count_nonzero(each["confidences"][:most]) for each in images]
        kept = list(zip(images, counts, strict=True))
        predictions = {name: np.concatenate([each[name][:count] for each, count in kept]) for name in _FOUND}
        predictions["image_indices"] = np.repeat(range(len(images)), counts)
        totals = self._detector.normalisers(len(images), sum(int(each["box_count"]) for each in images))
        loss = (np.sum([each["loss_sums"] for each in images], axis=0, dtype=np.float64) / np.array(totals)).sum()
        return Evaluation(average_precision(truths, predictions, self.spec.classes), float(loss), predictions)

    def compared(self, parts: Sequence[Part], evaluation: Evaluation, dataset: Dataset) -> tuple[object, object]:
        predicted, truth = [], []
        for index, (_, arrays) in enumerate(sorted(parts, key=lambda part: part[0][0])):
            is_found = arrays["confidences"] > 0
            boxes, labels, scores = (arrays[name][is_found] for name in _FOUND)
            predicted.append({"boxes": boxes, "labels": labels, "scores": scores})
            wanted = _truth(dataset, index, tuple(arrays["size"].tolist()))
            truth.append({"boxes": wanted.boxes.copy(), "labels": wanted.box_labels.copy()})
        return predicted, truth


def _truth(dataset: Dataset, index: int, upright_size: tuple[int, int]) -> Annotation:
    """Every box of a sample on the upright photo, crowds included."""
    annotation = dataset.annotation(index)
    if annotation.size in (None, upright_size):
        return annotation.in_pixels(upright_size)
    shape = stored_shape(dataset.encoded(index), dataset.location(index), dataset.pixel_rules)
    return upright_annotation(dataset, index, *shape)
