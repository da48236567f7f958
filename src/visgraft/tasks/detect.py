"""Boxes around the objects in an image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.augment import Pipeline, Resize
from visgraft.augment.ops.base import Op
from visgraft.core.batch import Batch
from visgraft.core.console import progress
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.images.decode import decode_stored
from visgraft.data.targets.annotation import Annotation, Size
from visgraft.data.targets.boxes import upright_annotation
from visgraft.loading.loader import Loader
from visgraft.models.detectors import TransformersDetector
from visgraft.models.spec import ModelSpec
from visgraft.tasks.average_precision import MOST_DETECTIONS, average_precision, require_detect_extra
from visgraft.tasks.pipelines import normalised
from visgraft.tasks.task import Evaluation

Found = dict[str, NDArray[Any]]


class Detection:
    """Feeds, trains and scores the detector that `spec` describes. See `Task`."""

    logged_metrics: tuple[str, ...] = ("ap", "ap50")

    def __init__(self, spec: ModelSpec, detector: nn.Module, *, layout: str = "nchw") -> None:
        assert isinstance(detector, TransformersDetector)
        require_detect_extra()
        self.spec = spec
        self._normalisers, self._layout = detector.normalisers, layout
        self._best = partial(_best, one_class_a_query=detector.has_no_object_class)

    def op_defaults(self) -> dict[str, Any]:
        own = self.spec.preprocessing
        framing = {"size": own.size[0], "max_size": own.size[1]} if own.crop_mode == "bounded" else {"size": own.size}
        return framing | {"interpolation": own.interpolation}

    def evaluation_pipeline(self) -> Pipeline:
        """The model's own preprocessing."""
        return self.training_pipeline([])

    def training_pipeline(self, ops: Sequence[Op]) -> Pipeline:
        """`ops`, then the model's normalisation. If no op resizes, images are also resized as for evaluation."""
        framed = ops if any(op.resizes for op in ops) else [Resize(**self.op_defaults()), *ops]
        return normalised(framed, self.spec.preprocessing, self._layout)

    def outputs(self, model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        return model(images)

    def totals(self, batch: Batch, global_count: int, world: World) -> tuple[float, float]:
        boxes = sum(len(target["labels"]) for target in batch.targets or ())
        return self._normalisers(global_count, int(world.sum(torch.tensor(boxes, device="cpu"))))

    def loss(self, model: nn.Module, part: Batch, totals: tuple[float, float]) -> Tensor:
        *_, sums = model(part.images, part.padding_mask, part.targets)
        return sums[0] / totals[0] + sums[1] / totals[1]

    def stand_in(self, empty: Batch) -> Batch:
        images = empty.images.new_zeros(1, 3, *self.spec.preprocessing.size)
        target = {"boxes": images.new_zeros(0, 4), "labels": empty.sizes.new_zeros(0)}
        return replace(empty, images=images, keys=[""], targets=[target], padding_mask=None)

    @torch.no_grad()
    def detect(self, model: nn.Module, batch: Batch) -> list[Found]:
        """Each image's `boxes` in its original pixels, `box_labels` and `confidences`, from the likeliest down."""
        return [self._best(*self.outputs(model, image), each["original_size"]) for image, each in _one_by_one(batch)]

    @torch.no_grad()
    def evaluate(self, model: nn.Module, loader: Loader, world: World | None, device: torch.device) -> Evaluation:
        """The predictions have a row for each detection: its `image_indices`, and what `detect` gives."""
        model.eval()
        own = []
        with progress("Evaluating", len(loader)) as advance:
            for batch in loader.epoch(0):
                for image, target in _one_by_one(batch.to(device, non_blocking=True)):
                    index, size = target["index"], tuple(target["original_size"])
                    scores, boxes, sums = model(image, None, [target])
                    own.append((index, size, self._best(scores, boxes, size), sums.tolist(), len(target["labels"])))
                advance()
        rows = [row for part in (world.gather(own) if world else [own]) for row in part]
        indices, sizes, found, losses, box_counts = zip(*sorted(rows, key=lambda row: row[0]), strict=True)

        predictions = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        predictions["image_indices"] = np.repeat(indices, [len(each["confidences"]) for each in found])

        def score() -> dict[str, Any]:
            truths = [_truth(loader.dataset, index, size) for index, size in zip(indices, sizes, strict=True)]
            return average_precision(truths, predictions, self.spec.classes)

        loss = (np.sum(losses, axis=0) / self._normalisers(len(rows), sum(box_counts))).sum()
        return Evaluation(world.on_main(score) if world else score(), float(loss), predictions)


def _one_by_one(batch: Batch) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Padding changes a detector's output a little, so no image may depend on those beside it."""
    for position, (height, width) in enumerate(batch.sizes.tolist()):
        assert batch.targets is not None
        yield batch.images[position : position + 1, :, :height, :width].clone(), batch.targets[position]


def _best(scores: Tensor, boxes: Tensor, size: Size, one_class_a_query: bool) -> Found:
    """As in transformers: under a softmax a query offers its likeliest class, and under sigmoids any number."""
    confidences, labels = scores[0].topk(1 if one_class_a_query else scores.shape[2], dim=1)
    kept = confidences.flatten().argsort(descending=True, stable=True)[:MOST_DETECTIONS]
    corners = boxes[0, kept // labels.shape[1]].clamp(0, 1) * boxes.new_tensor([size[1], size[0]] * 2)
    found = {"boxes": corners, "box_labels": labels.flatten()[kept], "confidences": confidences.flatten()[kept]}
    return {name: values.cpu().numpy().copy() for name, values in found.items()}


def _truth(dataset: Dataset, index: int, upright_size: Size) -> Annotation:
    """Every box of a sample on the upright photo, crowds included."""
    annotation = dataset.annotation(index)
    if annotation.size in (None, upright_size):
        return replace(annotation, size=upright_size)
    stored, orientation = decode_stored(dataset.encoded(index), dataset.location(index))
    return upright_annotation(dataset, index, (stored.shape[0], stored.shape[1]), orientation)
