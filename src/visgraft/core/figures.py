"""Numbers for people to read."""

from collections.abc import Mapping
from typing import Any


def figure(value: float, decimals: int = 3, *, grouped: bool = False) -> str:
    """With that many decimals, unless its size makes them pointless or too few: 0.920, 294123, 3.1e-05."""
    separator = "," * grouped
    if isinstance(value, int) or 1e4 <= abs(value) < 1e12:
        return f"{value:{separator}.0f}"
    return f"{value:{separator}.{decimals}f}" if value == 0 or 0.01 <= abs(value) < 1e4 else f"{value:.3g}"


def counted(count: int, noun: str, plural: str = "", *, grouped: bool = False) -> str:
    """Such as "1 image" or "2 classes"."""
    return f"{figure(int(count), grouped=grouped)} {noun if count == 1 else plural or noun + 's'}"


def bounds_in_words(name: str, metrics: Mapping[str, Any]) -> str:
    """Of the first metric, which is called `name`."""
    low, high, baseline = map(figure, (*metrics["interval"], metrics["baseline"]))
    return f"The 95% interval of {name} is {low} to {high}. Ignoring the images would give {baseline}."
