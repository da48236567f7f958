"""What an op is, and where its random numbers come from."""

import inspect
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from visgraft.augment.params import Floats, Params
from visgraft.augment.steps import ARGUMENTS
from visgraft.core.errors import PipelineError, suggest
from visgraft.core.rng import uniform

Range = tuple[float, float]


@dataclass(frozen=True)
class Draws:
    """The random numbers of some samples, for one purpose."""

    seed: int
    epoch: int
    indices: ArrayLike
    purpose: str = "augment"

    def uniform(self, count: int = 1) -> Floats:
        """(samples, count) numbers in [0, 1). Asking again gives the same ones."""
        return uniform(self.seed, self.epoch, self.indices, self.purpose, count)

    def child(self, name: str) -> "Draws":
        """Numbers that are independent of these."""
        return replace(self, purpose=f"{self.purpose}/{name}")


class Op(ABC):
    """One step of a pipeline. It never touches pixels. Its public attributes are its constructor's arguments."""

    def __new__(cls, *args: Any, **options: Any) -> Self:
        # Python's own TypeError would not name the options that are near.
        _, *parameters = inspect.signature(cls.__init__).parameters.values()
        names = [each.name for each in parameters]
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            for name in options:
                if name not in names:
                    hint = suggest(name, names) or f" It takes {', '.join(names) or 'none'}."
                    raise PipelineError(f"{cls.__name__} has no option {name!r}.{hint}")
        return super().__new__(cls)

    @abstractmethod
    def write(self, params: Params, draws: Draws) -> None:
        """Add this op to `params`."""

    def source_side(self) -> float | None:
        """The shorter side past which a larger source adds no detail after this op.

        None means that the op is indifferent to size, so that a later one decides; infinity, that every pixel counts.
        """
        return math.inf

    @property
    def resizes(self) -> bool:
        """Whether it may resample an image."""
        return False

    @property
    def crops(self) -> bool:
        """Whether it cuts every image to a stated size."""
        return False

    @property
    def scales(self) -> bool:
        """Whether it sets the scale of the output's values."""
        return False

    @property
    def erases(self) -> bool:
        """Whether it may fill a box with a value that is on the scale of the pixels at that point."""
        return False

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({options})"


def write_ops(ops: Sequence[Op], params: Params, draws: Draws) -> None:
    """An op's draws are keyed on its kind, not its position, so adding another op does not change them."""
    seen: Counter[str] = Counter()
    for op in ops:
        kind = params.op = type(op).__name__
        op.write(params, draws.child(f"{kind}/{seen[kind]}"))
        seen[kind] += 1


def source_side(ops: Sequence[Op]) -> float | None:
    """`Op.source_side` of ops that run one after another."""
    return next((side for op in ops if (side := op.source_side()) is not None), None)


def within(bounds: Range, numbers: Floats) -> Floats:
    """Spread numbers from [0, 1) evenly over `bounds`."""
    return bounds[0] + numbers * (bounds[1] - bounds[0])


def arguments_of(amounts: Floats) -> Floats:
    """The arguments of steps that take only an amount, from (count, steps) amounts."""
    arguments = np.zeros((*amounts.shape, ARGUMENTS))
    arguments[:, :, 0] = amounts
    return arguments
