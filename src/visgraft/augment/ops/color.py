"""Ops that change colours. Their amounts mean what they mean in torchvision."""

import math

import numpy as np

from visgraft.augment.ops.base import Draws, Op, Range, arguments_of, within
from visgraft.augment.ops.options import around_zero, count, is_sequence, number, number_range, probability
from visgraft.augment.params import Floats, Params
from visgraft.augment.steps import RADIUS, Step
from visgraft.core.errors import PipelineError


class ColorJitter(Op):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order for each sample.

    Each option is a (smallest, largest) range or one number: `brightness=0.4` is the factors 0.6..1.4, and
    `hue=0.1` is a turn of -0.1..0.1 of the colour circle.
    """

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
        self.hue = around_zero("ColorJitter's hue", hue, 0.5)

    def write(self, params: Params, draws: Draws) -> None:
        factors = {Step.BRIGHTNESS: self.brightness, Step.CONTRAST: self.contrast, Step.SATURATION: self.saturation}
        ranges = {step: bounds for step, bounds in factors.items() if bounds != (1.0, 1.0)}
        if self.hue != (0.0, 0.0):
            ranges[Step.HUE] = self.hue
        if not ranges:
            return
        steps, numbers = np.array(list(ranges), np.int64), draws.uniform(8)
        columns = steps - Step.BRIGHTNESS
        lows, highs = np.array(list(ranges.values())).T
        amounts = lows + numbers[:, columns] * (highs - lows)
        order = numbers[:, 4 + columns].argsort(axis=1)
        params.add_steps(steps[order], arguments_of(amounts[np.arange(len(order))[:, None], order]))

    def source_side(self) -> None:
        return None


class Sharpness(Op):
    """Blur or sharpen by a random factor: 0 is a 3x3 blur, 1 changes nothing and 2 sharpens.

    `factor` is a (smallest, largest) range, or one number as in ColorJitter: 0.9 is the factors 0.1..1.9.
    """

    def __init__(self, factor: float | Range = (0.1, 1.9)) -> None:
        self.factor = _factors("Sharpness's factor", factor)

    def write(self, params: Params, draws: Draws) -> None:
        params.add_steps(Step.SHARPNESS, arguments_of(within(self.factor, draws.uniform())))


class _Occasional(Op):
    """One step, with probability `p`."""

    def __init__(self, p: float = 1.0) -> None:
        self.p = probability(self, p)

    def _add(self, params: Params, draws: Draws, step: Step, amounts: float | Floats = 0.0, radius: int = 0) -> None:
        numbers = draws.uniform()
        arguments = arguments_of(np.broadcast_to(amounts, numbers.shape))
        arguments[:, :, RADIUS] = radius
        params.add_steps(np.where(numbers < self.p, step, Step.NONE), arguments)


class Grayscale(_Occasional):
    """With probability `p`, give each colour channel the pixel's grey."""

    def write(self, params: Params, draws: Draws) -> None:
        self._add(params, draws, Step.SATURATION)


class SingleChannel(Op):
    """Read each image as one grey channel, as Pillow's `convert("L")` does. It must be the first op."""

    def write(self, params: Params, draws: Draws) -> None:
        params.read_as_grey()

    def source_side(self) -> None:
        return None


class AutoContrast(_Occasional):
    """With probability `p`, stretch each channel to 0..255."""

    def write(self, params: Params, draws: Draws) -> None:
        self._add(params, draws, Step.AUTOCONTRAST)


class Equalize(_Occasional):
    """With probability `p`, flatten each channel's histogram."""

    def write(self, params: Params, draws: Draws) -> None:
        self._add(params, draws, Step.EQUALIZE)


class Solarize(_Occasional):
    """With probability `p`, invert the values from `threshold` up, on the 0..255 scale."""

    def __init__(self, threshold: float = 128, p: float = 1.0) -> None:
        self.threshold = number("Solarize's threshold", threshold, 0, 256)
        if 0 < self.threshold < 1:
            raise PipelineError(f"Solarize's threshold is on the 0..255 scale, not {threshold!r}. Multiply it by 255.")
        super().__init__(p)

    def write(self, params: Params, draws: Draws) -> None:
        self._add(params, draws, Step.SOLARIZE, math.ceil(self.threshold))


class Posterize(_Occasional):
    """With probability `p`, keep the highest `bits` of each value's eight."""

    def __init__(self, bits: int = 4, p: float = 1.0) -> None:
        self.bits = count("Posterize's bits", bits, 0, 8)
        super().__init__(p)

    def write(self, params: Params, draws: Draws) -> None:
        self._add(params, draws, Step.POSTERIZE, 2 ** (8 - self.bits))


class GaussianBlur(_Occasional):
    """With probability `p`, blur with a `sigma` that is one number or drawn from a range.

    `kernel_size` is odd. By default it reaches three times the largest sigma each way.
    """

    def __init__(self, kernel_size: int | None = None, sigma: float | Range = (0.1, 2.0), p: float = 1.0) -> None:
        self.sigma = number_range("GaussianBlur's sigma", sigma if is_sequence(sigma) else (sigma, sigma), 1e-3, 100)
        size = 2 * math.ceil(3 * self.sigma[1]) + 1 if kernel_size is None else kernel_size
        self.kernel_size = count("GaussianBlur's kernel_size", size, 1, 1001)
        if not self.kernel_size % 2:
            raise PipelineError(f"GaussianBlur's kernel_size must be odd, not {kernel_size}.")
        super().__init__(p)

    def write(self, params: Params, draws: Draws) -> None:
        self._add(params, draws, Step.BLUR, within(self.sigma, draws.child("sigma").uniform()), self.kernel_size // 2)


def _factors(name: str, value: float | Range) -> Range:
    if is_sequence(value):
        return number_range(name, value, 0.0, 1e3)
    spread = number(name, value, 0.0, 999.0)
    return max(0.0, 1 - spread), 1 + spread
