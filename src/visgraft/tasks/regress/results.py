"""What a model that gives values says about an image."""

from dataclasses import asdict, dataclass

from PIL import Image
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.figures import figure
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.models.outputs import ScoresAlone
from visgraft.report.markup import Html
from visgraft.tasks.regress.report import value_sections
from visgraft.tasks.task import Arrays, ExportGraph, Metrics, PredictOptions, Presenter


@dataclass(frozen=True)
class Estimate:
    """`values` has a number for each target, by its name and in its own units."""

    path: str
    values: dict[str, float]

    def as_json(self) -> dict[str, object]:
        return asdict(self)

    def as_rows(self) -> list[list[object]]:
        return [[self.path, *self.values.values()]]


class RegressPresenter(Presenter[Tensor]):
    noun = ("target", "targets")

    def results(self, outputs: Tensor, batch: Batch, options: PredictOptions) -> list[Estimate]:
        rows = outputs.cpu().numpy()
        self.require_finite(rows)
        # By way of text, a float32 gets the fewest digits that tell it apart: 0.1, and not 0.10000000149.
        return [
            Estimate(key, {name: float(str(value)) for name, value in zip(self.spec.classes, row, strict=True)})
            for key, row in zip(batch.keys, rows, strict=True)
        ]

    def columns(self, options: PredictOptions) -> list[str]:
        return ["path", *self.spec.classes]

    def tile(self, pixels: Pixels, sample: Batch) -> tuple[Image.Image, str]:
        assert sample.labels is not None
        values = zip(self.spec.classes, sample.labels[0].tolist(), strict=True)
        return Image.fromarray(pixels), ", ".join(f"{name} {figure(value)}" for name, value in values)

    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> dict[str, Html]:
        return value_sections(metrics, predictions["values"].astype(float), val)

    def exported(self, model: nn.Module) -> ExportGraph:
        words = "Output `values`: (batch, target), in the units of the training data. Its classes are the targets."
        return ExportGraph(ScoresAlone(model).eval(), ("values",), words)
