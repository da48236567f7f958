"""The user's own module, loss, metrics and observer, and the errors that they raise."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.errors import ConfigError, VisgraftError
from visgraft.core.world import World

Loss = Callable[[Any, Batch], Tensor]
OwnMetrics = Mapping[str, Callable[[Any, Any], float]]
Observer = Callable[[dict[str, Any]], object]


# What people call the argument that takes the truth, or that takes probabilities.
TRUTHS = frozenset({"y", "y_true", "truth", "target", "targets", "label", "labels"})
_PROBABILITIES = frozenset({"probabilities", "probs", "y_score", "y_prob", "y_proba"})


def argument_names(function: Callable[..., object]) -> list[str]:
    """The first two, where they are known."""
    try:
        names = list(inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters)
    except (TypeError, ValueError):
        names = []
    return [*names, "", ""][:2]


class OwnCodeError(VisgraftError):
    """Carries the user's error, as its cause, to where the run can be saved. Other ranks get one without a cause."""


@contextmanager
def running(what: str) -> Iterator[None]:
    try:
        yield
    except VisgraftError:
        raise
    except Exception as error:
        raise OwnCodeError(f"{what} failed with {error!r}.") from error


def raise_on_every_rank(failure: OwnCodeError | None, world: World) -> None:
    """Every rank calls it, since a save needs them all."""
    if world.any(failure):
        message = next(filter(None, world.gather(str(failure or ""))))
        raise failure or OwnCodeError(f"on another rank, {message}")


@dataclass(frozen=True)
class OwnCode:
    """The arguments of `train` of the same names."""

    module: nn.Module | None = None
    loss: Loss | None = None
    metrics: OwnMetrics = field(default_factory=dict)
    observe: Observer | None = None

    def __bool__(self) -> bool:
        return self.is_in_a_step or bool(self.metrics) or self.observe is not None

    @property
    def is_in_a_step(self) -> bool:
        return self.module is not None or self.loss is not None

    def around_the_model(self) -> AbstractContextManager[None]:
        return nullcontext() if self.module is None else running("the module")

    def mean_loss(self, outputs: object, batch: Batch) -> Tensor:
        assert self.loss is not None
        with running("the loss"):
            loss = self.loss(outputs, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = (
                f"{loss.dtype} of the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise ConfigError(
                f"the loss returns a {found}, where a scalar tensor is due. Return the mean over the batch, "
                "as with .mean(), and do not call .item() on it."
            )
        return loss.reshape(()).float()

    def figures(self, predicted: object, truth: object, probabilities: NDArray[Any] | None) -> dict[str, float]:
        """scikit-learn's metrics take the truth first, and the names of a function's arguments tell."""
        found = {}
        for name, metric in self.metrics.items():
            names, given = argument_names(metric), predicted
            if probabilities is not None and _PROBABILITIES.intersection(names):
                is_binary = "y_score" in names and probabilities.shape[1] == 2 and np.ndim(truth) == 1  # type: ignore[arg-type]
                given = probabilities[:, 1].copy() if is_binary else probabilities.copy()
            with running(f"the metric {name!r}"):
                value = metric(truth, given) if names[0] in TRUTHS else metric(given, truth)
            try:
                found[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise OwnCodeError(
                    f"the metric {name!r} returns a {type(value).__name__} that is not one number. Return a float."
                ) from None
        return found
