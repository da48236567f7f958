"""What training, prediction, export and the report ask of a task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.sample import Pixels
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft
from visgraft.models.channels import input_channels
from visgraft.models.folding import Pair
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.report.markup import Html
from visgraft.tasks.doubts import Auditor
from visgraft.tasks.framing import Framing
from visgraft.tasks.linear_head import FittedHead, LinearHead
from visgraft.tasks.ridge import Ridge

Outputs = TypeVar("Outputs")
Arrays = dict[str, NDArray[Any]]
# What `Objective.score` gave for some samples, with their indices in the dataset.
Part = tuple[NDArray[np.intp], Arrays]
# As in summary.json: numbers, and tables such as `per_class`.
Metrics = dict[str, Any]
# Where the weights come from, how they are loaded, and the model's size and options: the keywords of `graft_model`.
GraftOptions = Mapping[str, Any]

# The decimals of a confidence in a file of results.
DIGITS = 6
_OFF = (None, False, "none", "default")


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool = True

    def merit(self, metrics: Metrics) -> float:
        """What two models are compared by. The higher one is better, and 0.01 is a point, or 1% less of an error."""
        value = metrics[self.name]
        return value if self.higher_is_better else -math.log(max(value, math.ulp(0)))


@dataclass(frozen=True)
class Evaluation:
    """How a model did on a dataset. Each `summarise` says which arrays `predictions` holds."""

    metrics: Metrics
    loss: float
    predictions: Arrays
    notes: Sequence[str] = ()

    @property
    def figures(self) -> Metrics:
        """All that a model may be chosen by."""
        return {"loss": self.loss, **self.metrics}


class Recipe(ABC):
    """Chooses what the user left open. Only a new run asks it, except to build the model.

    Attributes:
        augment: The default ops. They are spelt out, so that stored settings keep their meaning if a preset changes.
        unusable: The settings that the task has no use for.
    """

    augment: Sequence[str | dict[str, object]] = ()
    unusable: Sequence[str] = ()

    @abstractmethod
    def choose_model(self, request: Request, train: Dataset, world: World, has_own_weights: bool) -> Request:
        """Fill in what must be known before the model is built. With `has_own_weights` it fetches none."""

    @abstractmethod
    def graft(self, settings: Config, classes: Sequence[str], options: GraftOptions) -> Graft:
        """The model with its starting weights and a head for `classes`."""

    @abstractmethod
    def fill(self, request: Request, graft: Graft, train: Dataset, world: World) -> Request:
        """Fill in all the rest."""

    def input_options(self, request: Request, train: Dataset) -> GraftOptions:
        """What `graft` needs to fit a new run's input to its data."""
        return {}

    def default_augment(self, preprocessing: Preprocessing) -> list[str | dict[str, object]]:
        return list(self.augment)

    def training_view(self, request: Request, train: Dataset) -> tuple[Dataset, Preprocessing]:
        """What a new run would train on, as far as it can be known without fetching weights."""
        return train, self._weightless(request, train).preprocessing

    def _weightless(self, request: Request, train: Dataset) -> Graft:
        settings = request.settings
        options = {"weights": False, "image_size": settings.image_size, "options": settings.model.options}
        return self.graft(settings, train.classes, {**options, **self.input_options(request, train)})


class Objective(ABC, Generic[Outputs]):
    """Runs, trains and scores the model that `spec` describes.

    The model is an argument of each method, since it may be wrapped or averaged.
    """

    def __init__(self, spec: ModelSpec, model: nn.Module, framing: Framing) -> None:
        self.spec, self.framing = spec, framing

    def prepare(self, model: nn.Module, settings: Config, train: Dataset) -> None:
        """Set up the loss before training, and refuse a model that it cannot train."""

    def training_data(self, train: Dataset) -> Dataset:
        """What the steps are taken on, in `training_framing`. It may be parts of the images, under their keys."""
        return train

    @property
    def training_framing(self) -> Framing:
        return self.framing

    @abstractmethod
    def outputs(self, model: nn.Module, batch: Batch) -> Outputs: ...

    def totals(self, batch: Batch, global_count: int, world: World) -> tuple[float, ...]:
        """What the loss of a step is averaged over, on all ranks together. Every rank calls it with its batch."""
        return (global_count,)

    @abstractmethod
    def loss(self, outputs: Outputs, part: Batch, totals: tuple[float, ...]) -> Tensor:
        """This part's share of the step's loss, so that the parts of a step simply add up."""

    @abstractmethod
    def blank_batch(self, empty: Batch) -> Batch:
        """One sample for a rank that has none in a step."""

    def with_truth(self, batch: Batch, dataset: Dataset, indices: NDArray[np.intp]) -> Batch:
        """For `score`, where that needs more of the truth than a loader gives."""
        return batch

    @abstractmethod
    def score(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """The little that `summarise` needs to know of a batch."""

    @abstractmethod
    def summarise(self, parts: Sequence[Part], dataset: Dataset) -> Evaluation:
        """`parts` hold each sample once, in any order."""

    def foldable(self, model: nn.Module, device: torch.device, *, frozen_only: bool = False) -> list[Pair]:
        """The norms that may be folded into their convolutions."""
        return []

    def head(self, model: nn.Module, example: Tensor) -> LinearHead | None:
        """The layer that `solve_head` can fit, if there is one."""
        return None

    def solve_head(self, ridge: Ridge, truth: Tensor, *, to_tune: bool) -> FittedHead:
        """The head for the frozen features of `ridge`. With `to_tune`, it suits the loss of training."""
        raise NotImplementedError

    @property
    def needs_calibration(self) -> bool:
        """Whether part of `spec` is still to be chosen from how the final model does on training images."""
        return False

    def calibrate(self, on_training: Evaluation, dataset: Dataset) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, object]:
        """What was settled from the data, as plain values. A continued run gets it back, and settles nothing again."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""


def blank_features(empty: Batch) -> list[Tensor] | None:
    """For `Objective.blank_batch`."""
    return empty.features and [each.new_zeros(1, *each.shape[1:]) for each in empty.features]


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
        noun: What one of `spec.classes` is called, and several.
        unit: What `Targets.counts` counts.
        drawn: What `picture` shows, for the names of its files.
    """

    predict_options: frozenset[str] = frozenset()
    noun = ("class", "classes")
    unit = "images"
    drawn = ""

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
    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> dict[str, Html]:
        """The report's sections on an evaluation, by their titles."""

    def cautions(self, metrics: Metrics, val: Dataset) -> list[str]:
        """What the user must hear about the model that a run ends with."""
        return []

    @abstractmethod
    def exported(self, model: nn.Module) -> ExportGraph: ...

    def require_finite(self, values: Tensor | NDArray[Any]) -> None:
        if not torch.as_tensor(values).isfinite().all():
            raise ModelError(f"this {self.spec.model} gives scores that are not finite. Its weights are damaged.")


@dataclass(frozen=True)
class Task:
    """One kind of problem.

    Attributes:
        name: As in `Dataset.task`, `ModelSpec.task` and `--task`.
        metrics: Those that each validation logs. The first chooses the best model.
        is_dense: The truth moves with the pixels, so evaluation takes one image at a time and knows its size.
        may_select_by_loss: The losses of any two models can be compared.
        auditor: For `data audit`, which refuses a task that has none.
    """

    name: str
    metrics: tuple[Metric, ...]
    recipe: Recipe
    objective: Callable[[ModelSpec, nn.Module, Framing], Objective[Any]]
    presenter: Callable[[ModelSpec], Presenter[Any]]
    is_dense: bool = False
    may_select_by_loss: bool = True
    auditor: Auditor | None = None

    def metric(self, name: str | None) -> Metric:
        """The one that `select_by` names."""
        known = {each.name: each for each in (*self.metrics, *[Metric("loss", False)] * self.may_select_by_loss)}
        if name is not None and name.lower().removeprefix("val_") not in known:
            raise ConfigError(f"select_by is {name!r}, which the task {self.name} lacks. Use {' or '.join(known)}.")
        return self.metrics[0] if name is None else known[name.lower().removeprefix("val_")]

    def framing(self, spec: ModelSpec, model: nn.Module, layout: str = "nchw") -> Framing:
        pads = self.is_dense and (spec.preprocessing.keeps_shape or getattr(model, "takes_padding", False))
        return Framing(spec.preprocessing, pads, input_channels(model, spec.preprocessing.size), layout)

    def refuse_unusable(self, settings: Config) -> None:
        """Raise if a setting is on that would do nothing."""
        for name in self.recipe.unusable:
            if attrgetter(name)(settings) not in _OFF:
                raise ConfigError(f"{name} does not apply to the task {self.name}. Leave it out.")
