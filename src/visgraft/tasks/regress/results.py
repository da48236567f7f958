"""What a model that gives values says about an image."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np
from PIL import Image
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.errors import first_few
from visgraft.core.figures import figure
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.models.outputs import ScoresAlone
from visgraft.report.markup import Html
from visgraft.tasks.evaluate import truth_of, truth_rows
from visgraft.tasks.figures import Arrays, Metrics
from visgraft.tasks.intervals import resampled
from visgraft.tasks.presenter import ExportGraph, PredictOptions, Presenter, Show
from visgraft.tasks.regress.metrics import median_errors
from visgraft.tasks.regress.report import value_sections


@dataclass(frozen=True)
class Estimate:
    """`values` has a number for each target, by its name and in its own units."""

    path: str
    values: dict[str, float]

    def as_json(self) -> dict[str, object]:
        return asdict(self)

    def as_rows(self) -> list[list[object]]:
        return [[self.path, *self.values.values()]]


def _shortest(value: np.floating) -> float:
    """By way of text, a float32 gets the fewest digits that tell it apart: 0.1, and not 0.10000000149."""
    return float(str(value))


class RegressPresenter(Presenter[Tensor]):
    predict_options = frozenset({"review"})
    noun = ("target", "targets")

    def results(self, outputs: Tensor, batch: Batch, options: PredictOptions) -> list[Estimate]:
        rows = outputs.cpu().numpy()
        self.require_finite(rows)
        return [
            Estimate(key, {name: _shortest(value) for name, value in zip(self.spec.classes, row, strict=True)})
            for key, row in zip(batch.keys, rows, strict=True)
        ]

    def columns(self, options: PredictOptions) -> list[str]:
        return self.columns_with_classes("path")

    def tile(self, pixels: Pixels, sample: Batch) -> tuple[Image.Image, str]:
        assert sample.labels is not None
        values = zip(self.spec.classes, sample.labels[0].tolist(), strict=True)
        return Image.fromarray(pixels), ", ".join(f"{name} {figure(value)}" for name, value in values)

    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset, show: Show) -> dict[str, Html]:
        return value_sections(metrics, predictions["values"].astype(float), val, show)

    def bounds(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> tuple[list[float], float]:
        errors = np.abs(predictions["values"] - (truth := truth_rows(val))).mean(axis=1)
        interval = resampled(lambda weights: errors @ weights / len(val), metrics["mae"], len(val), len(val), np.inf)
        return interval, float(median_errors(truth).mean())

    def beside_truth(self, predictions: Arrays, val: Dataset) -> tuple[list[str], Iterable[Sequence[object]]]:
        header = [f"{name} ({side})" for name in self.spec.classes for side in ("truth", "predicted")]
        return header, (
            [cell for wanted, given in zip(*rows, strict=True) for cell in (float(wanted), _shortest(given))]
            for rows in zip(truth_rows(val), predictions["values"], strict=True)
        )

    def answer(self, outputs: Tensor) -> Tensor:
        scale = self.spec.output_scale
        return (outputs / outputs.new_tensor(scale.spread if scale else 1.0)).sum(dim=1)

    def truth(self, images: Dataset, index: int) -> str:
        return first_few(map(figure, truth_of(images, index).tolist()))

    def cautions(self, metrics: Metrics, val: Dataset) -> list[str]:
        errors = {name: figures["mae"] for name, figures in metrics["per_target"].items()}
        weak = [
            f"{name!r} (MAE {figure(errors[name])} against {figure(guessing)})"
            for name, guessing in zip(val.classes, median_errors(truth_rows(val)).tolist(), strict=True)
            if errors[name] >= guessing > 0
        ]
        if not weak:
            return []
        return [
            f"the model does no better than always naming the median for {first_few(weak)}. "
            "Look for wrong values in the report, or give it more images or epochs."
        ]

    def exported(self, model: nn.Module) -> ExportGraph:
        words = "Output `values`: (batch, target), in the units of the training data. Its classes are the targets."
        return ExportGraph(ScoresAlone(model).eval(), ("values",), words, sizes=self._sizes)

    def _sizes(self, values: Tensor) -> Tensor:
        """Each target has its own units, and an error in a small one would vanish beside a large one."""
        if (scale := self.spec.output_scale) is None:
            return values.abs().max()
        # The last term is for float32's rounding of a target that varies little around a large centre.
        plain = (values - values.new_tensor(scale.centre)).abs() + values.new_tensor(scale.spread) + values.abs() / 1000
        return values.where(values.new_tensor(scale.log).bool(), plain)
