"""What a classifier says about an image."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.models.outputs import ScoresAlone
from visgraft.report.markup import Html
from visgraft.tasks.classify.report import classifier_sections
from visgraft.tasks.evaluate import truth_of, truth_rows
from visgraft.tasks.figures import Arrays, Metrics
from visgraft.tasks.intervals import wilson
from visgraft.tasks.presenter import DIGITS, ExportGraph, PredictOptions, Presenter, Show


@dataclass(frozen=True)
class Prediction:
    """`path` is "image 0", "image 1"... for images in memory. `top` has the likeliest (label, confidence) pairs."""

    path: str
    label: str
    confidence: float
    top: list[tuple[str, float]]

    def as_json(self) -> dict[str, object]:
        return asdict(self)

    def as_rows(self) -> list[list[object]]:
        return [[self.path, *(cell for label, confidence in self.top for cell in (label, round(confidence, DIGITS)))]]


class ClassifyPresenter(Presenter[Tensor]):
    predict_options = frozenset({"top_k", "review"})
    probabilities = nn.Softmax(dim=1)

    def results(self, outputs: Tensor, batch: Batch, options: PredictOptions) -> list[Prediction]:
        confidences, labels = outputs.softmax(dim=1).cpu().topk(self._ranks(options))
        self.require_finite(confidences)
        tops = (
            [(self.spec.classes[label], value) for label, value in zip(*row, strict=True)]
            for row in zip(labels.tolist(), confidences.tolist(), strict=True)
        )
        return [Prediction(key, *top[0], top) for key, top in zip(batch.keys, tops, strict=True)]

    def columns(self, options: PredictOptions) -> list[str]:
        suffixes = ["", *(f"_{rank}" for rank in range(2, self._ranks(options) + 1))]
        return ["path", *(column + suffix for suffix in suffixes for column in ("label", "confidence"))]

    def tile(self, pixels: Pixels, sample: Batch) -> tuple[Image.Image, str]:
        assert sample.labels is not None
        label, classes = sample.labels[0], self.spec.classes
        if not label.is_floating_point():
            return Image.fromarray(pixels), classes[int(label)]
        shares, chosen = (each.tolist() for each in label.topk(2))
        names = [f"{classes[at]} {share:.0%}" for share, at in zip(shares, chosen, strict=True) if share >= 0.005]
        return Image.fromarray(pixels), ", ".join(names)

    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset, show: Show) -> dict[str, Html]:
        return classifier_sections(metrics, predictions, val, len(self.spec.classes), show)

    def bounds(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> tuple[list[float], float]:
        commonest = max(row["images"] for row in metrics["per_class"].values())
        return wilson(metrics["accuracy"], metrics["count"]), commonest / metrics["count"]

    def beside_truth(self, predictions: Arrays, val: Dataset) -> tuple[list[str], Iterable[Sequence[object]]]:
        columns = (each.tolist() for each in (truth_rows(val), predictions["predicted"], predictions["confidences"]))
        return ["truth", "label", "confidence", "correct"], (
            (val.classes[label], val.classes[guess], round(confidence, DIGITS), int(label == guess))
            for label, guess, confidence in zip(*columns, strict=True)
        )

    def confidences(self, outputs: Tensor) -> NDArray[Any]:
        return outputs.softmax(dim=1).amax(dim=1).cpu().numpy()

    def outcomes(self, predictions: Arrays, val: Dataset) -> tuple[NDArray[Any], NDArray[Any]]:
        return predictions["confidences"], predictions["predicted"] == truth_rows(val)

    def answer(self, outputs: Tensor) -> Tensor:
        return outputs.amax(dim=1) - outputs.mean(dim=1)

    def truth(self, images: Dataset, index: int) -> str:
        return images.classes[truth_of(images, index)]

    def cautions(self, metrics: Metrics, val: Dataset) -> list[str]:
        guessing, by_chance = metrics["baseline"], 1 / len(metrics["per_class"])
        # Finding the rare classes can cost more accuracy than naming the commonest would.
        finds_the_rare = metrics["balanced_accuracy"] > (1 + by_chance) / 2
        if metrics["accuracy"] > guessing or guessing == 1 or finds_the_rare:
            return super().cautions(metrics, val)
        return [
            *super().cautions(metrics, val),
            f"the model does no better than always naming the commonest class (accuracy {metrics['accuracy']:.3f} "
            f"against {guessing:.3f}). Check the labels, or try more images, a larger --image-size, or another "
            "--model. DINOv2 hardly tells left from right, where a ResNet does.",
        ]

    def exported(self, model: nn.Module) -> ExportGraph:
        words = "Output `logits`: (batch, class). Softmax gives confidences."
        return ExportGraph(ScoresAlone(model).eval(), ("logits",), words)

    def _ranks(self, options: PredictOptions) -> int:
        return min(options.top_k or 1, len(self.spec.classes))
