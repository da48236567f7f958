"""What a detector says about an image."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import cast

from PIL import Image
from torch import nn

from visgraft.core.batch import Batch
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.models.dense.provider import backbone_of
from visgraft.models.detector_head import Detector
from visgraft.models.spec import ModelSpec
from visgraft.report.draw import draw_boxes
from visgraft.report.markup import Html
from visgraft.tasks.detect.export import Traceable, in_order_of, nearest_to
from visgraft.tasks.detect.metrics import resampled_ap
from visgraft.tasks.detect.objective import Queries
from visgraft.tasks.detect.report import detector_sections
from visgraft.tasks.detect.verdicts import best_threshold, judged
from visgraft.tasks.figures import Arrays, Metrics
from visgraft.tasks.intervals import resampled
from visgraft.tasks.presenter import DIGITS, ExportGraph, PredictOptions, Presenter, Result, Show

# For a model that stores none.
_DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class Box:
    """One object. `box` is x1, y1, x2, y2 in the pixels of the upright photo."""

    label: str
    confidence: float
    box: tuple[float, ...]


@dataclass(frozen=True)
class Detections:
    """What a detector finds in one image, from the likeliest down. The size is that of the upright photo."""

    path: str
    width: int
    height: int
    boxes: list[Box]

    def as_json(self) -> dict[str, object]:
        return asdict(replace(self, boxes=self._rounded()))

    def as_rows(self) -> list[list[object]]:
        return [[self.path, each.label, each.confidence, *each.box] for each in self._rounded()]

    def _rounded(self) -> list[Box]:
        return [
            Box(each.label, round(each.confidence, DIGITS), tuple(round(value, 2) for value in each.box))
            for each in self.boxes
        ]


class DetectPresenter(Presenter[Queries]):
    predict_options = frozenset({"threshold", "draw"})
    unit = drawn = "boxes"

    @property
    def _threshold(self) -> float:
        return self.spec.thresholds[0] if self.spec.thresholds else _DEFAULT_THRESHOLD

    def settled(self, predictions: Arrays, val: Dataset) -> ModelSpec:
        # A run of the first release ends with the file that it would have ended with.
        threshold = None if self.spec.pixel_rules.revision == 1 else best_threshold(predictions, val)
        return self.spec if threshold is None else replace(self.spec, thresholds=(threshold,) * len(self.spec.classes))

    def results(self, outputs: Queries, batch: Batch, options: PredictOptions) -> list[Detections]:
        assert batch.targets is not None
        self.require_finite(outputs.scores)
        height, width = batch.targets[0]["original_size"]
        found = {name: values.cpu() for name, values in outputs.ranked((height, width)).items()}
        least = self._threshold if options.threshold is None else options.threshold
        sure = (found["confidences"].double() >= least) & (found["confidences"] > 0)
        rows = zip(*(found[name][sure].tolist() for name in ("box_labels", "confidences", "boxes")), strict=True)
        boxes = [Box(self.spec.classes[label], confidence, tuple(box)) for label, confidence, box in rows]
        return [Detections(batch.keys[0], width, height, boxes)]

    def columns(self, options: PredictOptions) -> list[str]:
        return ["path", "label", "confidence", "x1", "y1", "x2", "y2"]

    def picture(self, result: Result, pixels: Pixels) -> Image.Image:
        assert isinstance(result, Detections)
        boxes = result.boxes
        return draw_boxes(
            pixels, [each.box for each in boxes], [each.label for each in boxes], [each.confidence for each in boxes]
        )

    def tile(self, pixels: Pixels, sample: Batch) -> tuple[Image.Image, str]:
        assert sample.targets is not None
        (target,) = sample.targets
        names = [self.spec.classes[label] for label in target["labels"].tolist()]
        return draw_boxes(pixels, target["boxes"].numpy(), names), target.get("text", sample.keys[0])

    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset, show: Show) -> dict[str, Html]:
        return detector_sections(metrics, predictions, val, self._threshold)

    def bounds(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> tuple[list[float], float]:
        return resampled(resampled_ap(predictions), metrics["ap"], len(val), 10 * predictions["matches"].size), 0.0

    def beside_truth(self, predictions: Arrays, val: Dataset) -> tuple[list[str], Iterable[Sequence[object]]]:
        return ["found", "false", "missed"], (
            [int(each.sum()) for each in (verdict.hit, verdict.false, verdict.missed)]
            for *_, verdict in judged(predictions, val, self._threshold)
        )

    def exported(self, model: nn.Module) -> ExportGraph:
        metadata = {"threshold": str(self._threshold)}
        if backbone_of(self.spec.model):
            words = (
                "These are final boxes, the likeliest first. Output `scores`: (batch, box, class), with at most one "
                "class above 0 in a row. Output `boxes`: (batch, box, 4), x1, y1, x2, y2 as shares of the image's "
                "width and height. Keep those whose score reaches the metadata's `threshold`."
            )
            return ExportGraph(model, ("scores", "boxes"), words, metadata, in_order_of=nearest_to)
        words = (
            "Output `scores`: (batch, query, class), probabilities. Output `boxes`: (batch, query, 4), "
            "x1, y1, x2, y2 as shares of the image's width and height, not clipped. Do not pad the images."
        )
        cast(Detector, model).pad_size = self.spec.preprocessing.pad_size
        metadata = metadata if self.spec.thresholds else {}
        return ExportGraph(Traceable(model), ("scores", "boxes"), words, metadata, in_order_of=in_order_of)
