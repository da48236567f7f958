"""What `train` asks of the two ways to spend a run: one schedule, or a ladder of stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from visgraft.config.schema import Config
from visgraft.models.spec import ModelSpec
from visgraft.runs.run import Run
from visgraft.runs.saved_model import SavedModel
from visgraft.tasks.explaining import Explainer
from visgraft.tasks.figures import Arrays, Metrics


@dataclass(frozen=True)
class Outcome:
    """The model that a run ends with, and how it did on the validation images.

    Attributes:
        start_figures: Those of a validation before the first step, which has no line in `metrics.jsonl`.
        details: More for `summary.json`.
    """

    model: SavedModel
    spec: ModelSpec
    metrics: Metrics
    predictions: Arrays
    steps: int
    explainer: Explainer
    start_figures: Mapping[str, float] = field(default_factory=dict)
    details: Mapping[str, object] = field(default_factory=dict)


class Program(ABC):
    """Making one writes nothing, and shows every mistake in `config`."""

    config: Config

    @property
    @abstractmethod
    def extent(self) -> str:
        """How much it will train, in a few words."""

    @abstractmethod
    def finish(self, run: Run, on_resume: Callable[[int], bool]) -> Outcome:
        """Train from the newest checkpoint of `run`. `on_resume` gets its step, and says if the data has changed."""
