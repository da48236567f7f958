"""What a model that gives tags says about an image."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.errors import first_few
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.models.outputs import ScoresAlone
from visgraft.report.markup import Html
from visgraft.tasks.evaluate import truth_of, truth_rows
from visgraft.tasks.figures import Arrays, Metrics
from visgraft.tasks.intervals import resampled
from visgraft.tasks.multilabel.metrics import resampled_map, thresholds_of
from visgraft.tasks.multilabel.report import tag_sections
from visgraft.tasks.presenter import DIGITS, ExportGraph, PredictOptions, Presenter, Show


@dataclass(frozen=True)
class Tags:
    """`labels` are the tags that reach their thresholds, the likeliest first. `probabilities` has every tag's."""

    path: str
    labels: list[str]
    probabilities: dict[str, float]

    def as_json(self) -> dict[str, object]:
        rounded = {name: round(value, DIGITS) for name, value in self.probabilities.items()}
        return {"path": self.path, "labels": self.labels, "probabilities": rounded}

    def as_rows(self) -> list[list[object]]:
        return [[self.path, ";".join(self.labels), *_rounded(self.probabilities.values())]]


def _rounded(probabilities: Iterable[float]) -> list[float]:
    return [round(float(value), DIGITS) for value in probabilities]


class MultilabelPresenter(Presenter[Tensor]):
    predict_options = frozenset({"threshold", "review"})
    noun = ("tag", "tags")
    probabilities = nn.Sigmoid()

    def results(self, outputs: Tensor, batch: Batch, options: PredictOptions) -> list[Tags]:
        rows, names = outputs.sigmoid().cpu().double().numpy(), self.spec.classes
        self.require_finite(rows)
        thresholds = thresholds_of(self.spec) if options.threshold is None else options.threshold
        results = []
        for key, row in zip(batch.keys, rows, strict=True):
            given = np.flatnonzero(row >= thresholds)
            labels = [names[at] for at in given[np.argsort(-row[given], kind="stable")]]
            results.append(Tags(key, labels, dict(zip(names, row.tolist(), strict=True))))
        return results

    def columns(self, options: PredictOptions) -> list[str]:
        return self.columns_with_classes("path", "labels")

    def tile(self, pixels: Pixels, sample: Batch) -> tuple[Image.Image, str]:
        assert sample.labels is not None
        shares = zip(self.spec.classes, sample.labels[0].tolist(), strict=True)
        names = [name if share >= 0.995 else f"{name} {share:.0%}" for name, share in shares if share >= 0.005]
        return Image.fromarray(pixels), ", ".join(names) or "(no tags)"

    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset, show: Show) -> dict[str, Html]:
        return tag_sections(metrics, predictions["probabilities"], thresholds_of(self.spec), val, show)

    def bounds(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> tuple[list[float], float]:
        truth, shares = truth_rows(val) > 0, [row["images"] / len(val) for row in metrics["per_class"].values()]
        interval = resampled(resampled_map(truth, predictions["probabilities"]), metrics["map"], len(val), truth.size)
        return interval, sum(shares) / max(len(shares), 1)

    def beside_truth(self, predictions: Arrays, val: Dataset) -> tuple[list[str], Iterable[Sequence[object]]]:
        rows, names = predictions["probabilities"], np.array(self.spec.classes, object)
        triples = zip(truth_rows(val) > 0, rows >= thresholds_of(self.spec), rows, strict=True)
        return ["truth", "labels", "correct", *(f"{name} (probability)" for name in names)], (
            (*(";".join(names[each]) for each in (wanted, given)), int((wanted == given).all()), *_rounded(row))
            for wanted, given, row in triples
        )

    def confidences(self, outputs: Tensor) -> NDArray[Any]:
        return self._all_right(outputs.sigmoid().cpu().numpy())

    def outcomes(self, predictions: Arrays, val: Dataset) -> tuple[NDArray[Any], NDArray[Any]]:
        rows = predictions["probabilities"]
        return self._all_right(rows), ((rows >= thresholds_of(self.spec)) == (truth_rows(val) > 0)).all(axis=1)

    def _all_right(self, probabilities: NDArray[Any]) -> NDArray[Any]:
        """The chance that no tag is false or missed, were the tags independent."""
        return np.where(probabilities >= thresholds_of(self.spec), probabilities, 1 - probabilities).prod(axis=1)

    def answer(self, outputs: Tensor) -> Tensor:
        """The tags that it gives, or else the likeliest."""
        is_given = outputs.sigmoid() >= outputs.new_tensor(thresholds_of(self.spec))
        return (outputs * (is_given | (outputs == outputs.amax(dim=1, keepdim=True)))).sum(dim=1)

    def truth(self, images: Dataset, index: int) -> str:
        return first_few(images.classes[at] for at in np.flatnonzero(truth_of(images, index))) or "no tags"

    def exported(self, model: nn.Module) -> ExportGraph:
        words = (
            "Output `logits`: (batch, class). A sigmoid gives each tag's probability, and the tag applies "
            "if that reaches its entry in the metadata's `thresholds`."
        )
        metadata = {"thresholds": json.dumps(thresholds_of(self.spec).tolist())}
        return ExportGraph(ScoresAlone(model).eval(), ("logits",), words, metadata)
