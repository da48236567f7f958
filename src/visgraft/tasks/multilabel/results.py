"""What a model that gives tags says about an image."""

import json
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.models.outputs import ScoresAlone
from visgraft.report.markup import Html
from visgraft.tasks.figures import Arrays, Metrics
from visgraft.tasks.multilabel.metrics import thresholds_of
from visgraft.tasks.multilabel.report import tag_sections
from visgraft.tasks.presenter import DIGITS, ExportGraph, PredictOptions, Presenter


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
        return [[self.path, ";".join(self.labels), *(round(value, DIGITS) for value in self.probabilities.values())]]


class MultilabelPresenter(Presenter[Tensor]):
    predict_options = frozenset({"threshold"})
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

    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> dict[str, Html]:
        return tag_sections(metrics, predictions["probabilities"], thresholds_of(self.spec), val)

    def exported(self, model: nn.Module) -> ExportGraph:
        words = (
            "Output `logits`: (batch, class). A sigmoid gives each tag's probability, and the tag applies "
            "if that reaches its entry in the metadata's `thresholds`."
        )
        metadata = {"thresholds": json.dumps(thresholds_of(self.spec).tolist())}
        return ExportGraph(ScoresAlone(model).eval(), ("logits",), words, metadata)
