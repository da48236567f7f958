"""Channel counts for models with a width multiplier."""

from visgraft.core.errors import ModelError


def make_divisible(value: float, divisor: int = 8, minimum: int | None = None) -> int:
    """The multiple of `divisor` nearest to `value`, but never over 10% below it, nor below `minimum` (or `divisor`).

    It is MobileNet's rounding, which pretrained widths depend on: 36 gives 40, 35 gives 32, and 11 gives 16.
    """
    if divisor < 1:
        raise ModelError(f"make_divisible needs a divisor of 1 or more, not {divisor}.")
    nearest = max(int(value + divisor / 2) // divisor * divisor, divisor if minimum is None else minimum)
    return nearest if nearest >= 0.9 * value else nearest + divisor
