"""Ops that change colours. Their amounts mean what they mean in torchvision."""

import numpy as np

from visgraft.augment.ops.base import Draws, Op, Range, is_sequence, number, number_range, within
from visgraft.augment.params import Params, Step


class ColorJitter(Op):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order for each sample.

    Each option is a (smallest, largest) range or one number: `brightness=0.4` is the factors 0.6..1.4, and
    `hue=0.1` is a turn of -0.1..0.1 of the colour circle.
    """

    draw_count = 8

    def __init__(
        self,
        brightness: float | Range = 0.0,
        contrast: float | Range = 0.0,
        saturation: float | Range = 0.0,
        hue: float | Range = 0.0,
    ) -> None:
        self.brightness = _factors("ColorJitter's brightness", brightness)
        self.contrast = _factors("ColorJitter's contrast", contrast)
        self.saturation = _factors("ColorJitter's saturation", saturation)
        if is_sequence(hue):
            self.hue = number_range("ColorJitter's hue", hue, -0.5, 0.5)
        else:
            turn = number("ColorJitter's hue", hue, 0.0, 0.5)
            self.hue = (-turn, turn)

    def write(self, params: Params, draws: Draws) -> None:
        factors = {Step.BRIGHTNESS: self.brightness, Step.CONTRAST: self.contrast, Step.SATURATION: self.saturation}
        ranges = {step: bounds for step, bounds in factors.items() if bounds != (1.0, 1.0)}
        if self.hue != (0.0, 0.0):
            ranges[Step.HUE] = self.hue
        if not ranges:
            return
        steps = np.array(list(ranges), np.int64)
        amounts = np.stack([within(bounds, draws[:, step]) for step, bounds in ranges.items()], axis=1)
        order = draws[:, 4 + steps].argsort(axis=1)
        params.add_steps(steps[order], amounts[np.arange(len(order))[:, None], order])


class Sharpness(Op):
    """Blur or sharpen by a random factor: 0 is a 3x3 blur, 1 changes nothing and 2 sharpens.

    `factor` is a (smallest, largest) range, or one number as in ColorJitter: 0.9 is the factors 0.1..1.9.
    """

    draw_count = 1

    def __init__(self, factor: float | Range = (0.1, 1.9)) -> None:
        self.factor = _factors("Sharpness's factor", factor)

    def write(self, params: Params, draws: Draws) -> None:
        params.add_steps(np.full(draws.shape, Step.SHARPNESS, np.int64), within(self.factor, draws))


def _factors(name: str, value: float | Range) -> Range:
    if is_sequence(value):
        return number_range(name, value, 0.0, 1e3)
    spread = number(name, value, 0.0, 999.0)
    return max(0.0, 1 - spread), 1 + spread
