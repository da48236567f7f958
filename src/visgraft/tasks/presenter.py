"""What prediction, export and the report ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.errors import ModelError, first_few
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.models.spec import ModelSpec
from visgraft.report.markup import Html
from visgraft.report.pictures import Facts
from visgraft.tasks.figures import Arrays, Metrics

Outputs = TypeVar("Outputs")
# Makes a report's gallery of mistakes, from their indices and the facts to give below each.
Show = Callable[[Sequence[tuple[int, Facts]]], Html]

# The decimals of a confidence in a file of results.
DIGITS = 6


@dataclass(frozen=True)
class PredictOptions:
    """None stands for an option that was not given."""

    top_k: int | None = None
    threshold: float | None = None


class Result(Protocol):
    """What a model says about one image."""

    @property
    def path(self) -> str: ...

    def as_json(self) -> dict[str, object]: ...

    def as_rows(self) -> list[list[object]]:
        """Under `Presenter.columns`."""


@dataclass(frozen=True)
class ExportGraph:
    """`module` gives a tuple of the named `outputs`, which `words` explain. `metadata` is the task's own.

    `sizes` gives what a difference in each element of an output is measured against. `in_order_of` takes the
    module's outputs and a file's, and gives the file's as they are to be compared.
    """

    module: nn.Module
    outputs: tuple[str, ...]
    words: str
    metadata: Mapping[str, str] = field(default_factory=dict)
    sizes: Callable[[Tensor], Tensor] = lambda output: output.abs().max()
    in_order_of: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]] = lambda wanted, found: found


class Presenter(ABC, Generic[Outputs]):
    """Shows a model's outputs to people and to other programs.

    Attributes:
        predict_options: Those of `top_k`, `threshold` and `draw` that apply. With `files`, each result has a `file`.
            With `review`, the outputs are a row of scores, which can be reviewed and explained.
        noun: What one of `spec.classes` is called, and several.
        unit: What `Targets.counts` counts.
        drawn: What `picture` shows, for the names of its files.
        probabilities: From outputs that are a row of scores, if those stand for any.
    """

    predict_options: frozenset[str] = frozenset()
    noun = ("class", "classes")
    unit = "images"
    drawn = ""
    probabilities: Callable[[Tensor], Tensor] | None = None

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @abstractmethod
    def results(self, outputs: Outputs, batch: Batch, options: PredictOptions) -> Sequence[Result]: ...

    @abstractmethod
    def columns(self, options: PredictOptions) -> list[str]:
        """The header of the CSV file of results."""

    def columns_with_classes(self, *fixed: str) -> list[str]:
        """`fixed`, then each class. One that is called as a fixed column is becomes, say, "path (tag)"."""
        columns, taken = list(fixed), {*fixed, *self.spec.classes}
        for name in self.spec.classes:
            column = name
            while name in fixed and column in taken:
                column += f" ({self.noun[0]})"
            columns.append(column)
        return columns

    def picture(self, result: Result, pixels: Pixels) -> Image.Image:
        """The image with its result drawn on it, for `draw`."""
        raise NotImplementedError

    def file(self, result: Result) -> Image.Image:
        """The result itself, as a picture that is saved as a PNG."""
        raise NotImplementedError

    def settled(self, predictions: Arrays, val: Dataset) -> ModelSpec:
        """`spec` with what is chosen on the final validation. None of its metrics may depend on that."""
        return self.spec

    @abstractmethod
    def tile(self, pixels: Pixels, sample: Batch) -> tuple[Image.Image, str]:
        """For a preview: the image of a batch of one with its truth, and a caption."""

    @abstractmethod
    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset, show: Show) -> dict[str, Html]:
        """The report's sections on an evaluation, by their titles."""

    @abstractmethod
    def bounds(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> tuple[list[float], float]:
        """The 95% interval of the first metric, and its figure for the best answer that ignores the image."""

    @abstractmethod
    def beside_truth(self, predictions: Arrays, val: Dataset) -> tuple[list[str], Iterable[Sequence[object]]]:
        """The header and a row for each image of an evaluation, after its path."""

    def completed(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> Metrics:
        """With what only a final evaluation needs."""
        interval, baseline = self.bounds(metrics, predictions, val)
        rows = metrics.get("per_class", {})
        missed = [name for name, row in rows.items() if not row.get("recall", row.get("ap50"))]
        return metrics | {"interval": interval, "baseline": baseline} | ({"never_found": missed} if missed else {})

    def confidences(self, outputs: Tensor) -> NDArray[Any] | None:
        """How likely each image's whole answer is right, if the task can tell."""
        return None

    def outcomes(self, predictions: Arrays, val: Dataset) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """The `confidences` of an evaluation, and whether each answer was right."""
        return None

    def answer(self, outputs: Tensor) -> Tensor:
        """For an explanation: how strongly the model holds the answer that it gives for each image."""
        raise NotImplementedError

    def truth(self, images: Dataset, index: int) -> str:
        """In a few words, for an explanation."""
        raise NotImplementedError

    def cautions(self, metrics: Metrics, val: Dataset) -> list[str]:
        """What the user must hear first about `completed` metrics."""
        if not (missed := metrics.get("never_found")):
            return []
        return [
            f"the model never finds {first_few(map(repr, missed))} in these images, whatever its other figures say. "
            f"Check the labels of {'those ' + self.noun[1] if missed[1:] else 'that ' + self.noun[0]}, "
            "or train with more examples."
        ]

    @abstractmethod
    def exported(self, model: nn.Module) -> ExportGraph: ...

    def require_finite(self, values: Tensor | NDArray[Any]) -> None:
        if not torch.as_tensor(values).isfinite().all():
            raise ModelError(f"this {self.spec.model} gives scores that are not finite. Its weights are damaged.")
