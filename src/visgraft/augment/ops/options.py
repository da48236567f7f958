"""Checks of the options that ops are made with."""

import math
from collections.abc import Sequence
from typing import Any

from visgraft.augment.ops.base import Range
from visgraft.core.checks import one_of, whole_number
from visgraft.core.errors import PipelineError

MAX_SIDE = 16_384


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a float, or raise if it is not finite or lies outside low..high."""
    try:
        converted = float(value)
    except (TypeError, ValueError, OverflowError):
        converted = math.nan
    if not (math.isfinite(converted) and low <= converted <= high):
        bounds = "" if low == -math.inf else f" of {low:g} or more" if high == math.inf else f" in {low:g}..{high:g}"
        raise PipelineError(f"{name} must be a finite number{bounds}, not {value!r}.")
    return converted


def probability(op: object, p: Any) -> float:
    return number(f"{type(op).__name__}'s p", p, 0.0, 1.0)


def count(name: str, value: Any, low: int, high: int = MAX_SIDE) -> int:
    if whole_number(name, value, low, PipelineError) > high:
        raise PipelineError(f"{name} must be a whole number up to {high}, not {value!r}.")
    return int(value)


def number_range(name: str, value: Any, low: float, high: float = math.inf) -> Range:
    """Return `value` as a (smallest, largest) pair within low..high, or raise."""
    if not is_sequence(value) or len(value) != 2:
        raise PipelineError(f"{name} must be a pair (smallest, largest), not {value!r}.")
    first, last = (number(name, end, low, high) for end in value)
    if first > last:
        raise PipelineError(f"{name} must be (smallest, largest), not {value!r}. Swap the two.")
    return first, last


def around_zero(name: str, value: Any, limit: float) -> Range:
    """A (smallest, largest) pair, or one number x for -x..x."""
    if is_sequence(value):
        return number_range(name, value, -limit, limit)
    reach = number(name, value, 0.0, limit)
    return -reach, reach


def per_channel(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[float, ...]:
    values = tuple(number(name, item, low, high) for item in listed(value))
    if len(values) not in (1, 3, 4):
        raise PipelineError(f"{name} must be one number, or one for each of 3 or 4 channels, not {value!r}.")
    return values


def height_and_width(name: str, size: Any) -> tuple[int, int]:
    sides = [count(name, side, 1) for side in listed(size)]
    if len(sides) not in (1, 2):
        raise PipelineError(f"{name} must be one number or (height, width), not {size!r}.")
    return sides[0], sides[-1]


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    # torchvision's InterpolationMode carries our names as its values.
    return one_of(name, getattr(value, "value", value), options, PipelineError)


def is_sequence(value: Any) -> bool:
    """True for lists, tuples and one-dimensional arrays or tensors."""
    return (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "ndim", 0) == 1


def listed(value: Any) -> list[Any]:
    return list(value) if is_sequence(value) else [value]
