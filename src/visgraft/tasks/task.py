"""What training asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.errors import ConfigError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.models.build import Graft
from visgraft.models.channels import input_channels
from visgraft.models.folding import Pair
from visgraft.models.output_scale import OutputScale
from visgraft.models.outputs import scores_of, with_scores
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.tasks.doubts import Auditor
from visgraft.tasks.figures import Evaluation, Metric, Part
from visgraft.tasks.framing import Framing
from visgraft.tasks.linear_head import FittedHead, LinearHead
from visgraft.tasks.own_code import OwnCode
from visgraft.tasks.presenter import Presenter
from visgraft.tasks.ridge import Ridge

Outputs = TypeVar("Outputs")
# Where the weights come from, how they are loaded, and the model's size and options: the keywords of `graft_model`.
GraftOptions = Mapping[str, Any]

_OFF = (None, False, "none", "default")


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

    Attributes:
        named_loss: What the one of `Task.losses` that the settings name has made.
    """

    own = OwnCode()
    named_loss: Callable[..., Tensor] | None = None
    _returned: object = None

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

    def comparable(self, outputs: Outputs, batch: Batch) -> object:
        """The outputs in the size and units of the batch's truth."""
        return outputs

    def for_own_loss(self, outputs: Outputs, batch: Batch) -> object:
        """`comparable`, amid whatever else the user's module has just returned."""
        returned, self._returned = self._returned, None
        return with_scores(returned, self.comparable(outputs, batch))

    def _scores_in(self, returned: object) -> Any:
        self._returned = returned if self.own.module is not None and self.own.loss is not None else None
        return scores_of(returned)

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

    def compared(self, parts: Sequence[Part], evaluation: Evaluation, dataset: Dataset) -> tuple[object, object]:
        """The predictions and the truth, as the user's metrics get them."""
        raise NotImplementedError

    def evaluation(self, parts: Sequence[Part], dataset: Dataset) -> Evaluation:
        """`summarise`, with the user's metrics."""
        found = self.summarise(parts, dataset)
        if not self.own.metrics:
            return found
        own = self.own.figures(*self.compared(parts, found, dataset), found.predictions.get("probabilities"))
        return replace(found, metrics=found.metrics | own)

    def foldable(self, model: nn.Module, device: torch.device, *, frozen_only: bool = False) -> list[Pair]:
        """The norms that may be folded into their convolutions."""
        return []

    def head(self, model: nn.Module, example: Tensor) -> LinearHead | None:
        """The layer that `solve_head` can fit, if there is one."""
        return None

    def solve_head(self, ridge: Ridge, truth: Tensor, *, to_tune: bool) -> FittedHead:
        """The head for the frozen features of `ridge`. With `to_tune`, it suits the loss of training."""
        raise NotImplementedError

    def beside_known(self, fitted: FittedHead, known: FittedHead, is_known: Tensor, truth: Tensor) -> FittedHead:
        """The rows of `known` where `is_known`, and those of `fitted` for the new classes."""
        weight = torch.where(is_known[:, None], known.weight, fitted.weight)
        return replace(fitted, weight=weight, bias=torch.where(is_known, known.bias, fitted.bias))

    def take_over(self, earlier: ModelSpec, rows: Sequence[int | None]) -> None:
        """Keep what that model had settled for the classes whose `rows` come from it."""

    @property
    def needs_calibration(self) -> bool:
        """Whether part of `spec` is still to be chosen from how the final model does on training images."""
        return False

    def calibrate(self, on_training: Evaluation, dataset: Dataset) -> None:
        raise NotImplementedError

    def for_confidence(self, outputs: Outputs) -> dict[str, Tensor]:
        """What `fit_confidence` needs among the predictions, beyond `score`."""
        return {}

    def fit_confidence(self, evaluation: Evaluation, dataset: Dataset) -> tuple[OutputScale | None, Evaluation]:
        """The output scale of the final model, and its evaluation under that scale."""
        return self.spec.output_scale, evaluation

    def state_dict(self) -> dict[str, object]:
        """What was settled from the data, as plain values. A continued run gets it back, and settles nothing again."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""


def blank_features(empty: Batch) -> list[Tensor] | None:
    """For `Objective.blank_batch`."""
    return empty.features and [each.new_zeros(1, *each.shape[1:]) for each in empty.features]


@dataclass(frozen=True)
class Task:
    """One kind of problem.

    Attributes:
        name: As in `Dataset.task`, `ModelSpec.task` and `--task`.
        metrics: Those that each validation logs. The first chooses the best model.
        is_dense: The truth moves with the pixels, so evaluation takes one image at a time and knows its size.
        may_select_by_loss: The losses of any two models can be compared.
        auditor: For `data audit`, which refuses a task that has none.
        losses: The factories that `optim.loss` can name.
    """

    name: str
    metrics: tuple[Metric, ...]
    recipe: Recipe
    objective: Callable[[ModelSpec, nn.Module, Framing], Objective[Any]]
    presenter: Callable[[ModelSpec], Presenter[Any]]
    is_dense: bool = False
    may_select_by_loss: bool = True
    auditor: Auditor | None = None
    losses: Mapping[str, Callable[..., Callable[..., Tensor]]] = field(default_factory=dict)

    def metric(self, name: str | None) -> Metric:
        """The one that `select_by` names. A minus in front says that lower is better."""
        known: dict[str, Metric] = {}
        for each in (*self.metrics, *[Metric("loss", False)] * self.may_select_by_loss):
            known.setdefault(each.name, each)  # A user's metric that takes the name of ours keeps its direction.
        if name is None:
            return self.metrics[0]
        bare, folded = name.removeprefix("-"), {own.lower(): each for own, each in known.items()}
        if not (found := known.get(bare) or folded.get(bare.lower().removeprefix("val_"))):
            raise ConfigError(f"select_by is {name!r}, which the task {self.name} lacks. Use {' or '.join(known)}.")
        return found if bare == name else replace(found, higher_is_better=False)

    def framing(self, spec: ModelSpec, model: nn.Module, layout: str = "nchw") -> Framing:
        pads = self.is_dense and (spec.preprocessing.keeps_shape or getattr(model, "takes_padding", False))
        return Framing(spec.preprocessing, pads, input_channels(model, spec.preprocessing.size), layout)

    def refuse_unusable(self, settings: Config) -> None:
        """Raise if a setting is on that would do nothing."""
        for name in self.recipe.unusable:
            if attrgetter(name)(settings) not in _OFF:
                raise ConfigError(f"{name} does not apply to the task {self.name}. Leave it out.")
