"""What an op is, and the checks of its options."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from visgraft.augment.params import Params
from visgraft.core.errors import PipelineError

Draws = NDArray[np.float64]
Range = tuple[float, float]


class Op(ABC):
    """One step of a pipeline. It never touches pixels."""

    draw_count: ClassVar[int] = 0

    @abstractmethod
    def write(self, params: Params, draws: Draws) -> None:
        """Add this op to `params`. `draws` holds `draw_count` numbers in [0, 1) for each sample."""

    def source_side(self) -> float | None:
        """The shorter side past which a larger source adds no detail after this op.

        None means that the op is indifferent to size, so that a later one decides; infinity, that every pixel counts.
        """
        return math.inf

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a float, or raise if it is not finite or lies outside low..high."""
    try:
        converted = float(value)
    except (TypeError, ValueError):
        converted = math.nan
    if not (math.isfinite(converted) and low <= converted <= high):
        bounds = "" if low == -math.inf else f" of {low:g} or more" if high == math.inf else f" in {low:g}..{high:g}"
        raise PipelineError(f"{name} must be a finite number{bounds}, not {value!r}.")
    return converted


def number_range(name: str, value: Any, low: float, high: float = math.inf) -> Range:
    """Return `value` as a (smallest, largest) pair within low..high, or raise."""
    if not is_sequence(value) or len(value) != 2:
        raise PipelineError(f"{name} must be a pair (smallest, largest), not {value!r}.")
    first, last = (number(name, end, low, high) for end in value)
    if first > last:
        raise PipelineError(f"{name} must be (smallest, largest), not {value!r}. Swap the two.")
    return first, last


def is_sequence(value: Any) -> bool:
    """True for lists, tuples and one-dimensional arrays or tensors."""
    return (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "ndim", 0) == 1


def within(bounds: Range, draws: Draws) -> Draws:
    """Spread draws from [0, 1) evenly over `bounds`."""
    return bounds[0] + draws * (bounds[1] - bounds[0])
