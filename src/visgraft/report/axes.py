"""Round numbers along the side of a chart."""

import math


def tick_spacing(span: float) -> float:
    """The round number that cuts `span` into at most five parts."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= span / 5)


def round_levels(low: float, high: float) -> list[float]:
    """Evenly spaced round numbers that reach at least from `low` to `high`."""
    if high - low <= 1e-6 * abs(high):
        low, high = min(low, 0.0), max(high, 0.0) or 1.0
    spacing = tick_spacing(high - low)
    return [count * spacing for count in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]


def short(value: float) -> str:
    size = abs(value)
    return f"{value / 1e6:g}M" if size >= 1e6 else f"{value / 1e3:g}k" if size >= 1e4 else f"{value:g}"
