"""The steps that need no other pixel, as Triton functions on a row of pixels that is held as four channels."""

from typing import TypeAlias

import triton
import triton.language as tl

from visgraft.augment import steps
from visgraft.augment.steps import Step

# Triton functions may read only those globals that are constexpr.
BRIGHTNESS, CONTRAST, SATURATION, HUE, SHARPNESS, SOLARIZE, POSTERIZE, ERASE = (
    tl.constexpr(int(Step[name]))
    for name in ("BRIGHTNESS", "CONTRAST", "SATURATION", "HUE", "SHARPNESS", "SOLARIZE", "POSTERIZE", "ERASE")
)
AMOUNT, BOX, FILL, NOISE, NOISE_SEED = map(
    tl.constexpr, (steps.AMOUNT, steps.BOX, steps.FILL, steps.NOISE, steps.NOISE_SEED)
)
TO_LEVEL, NOISE_MEAN, NOISE_STD = map(tl.constexpr, (steps.TO_LEVEL, steps.NOISE_MEAN, steps.NOISE_STD))
RED_WEIGHT, GREEN_WEIGHT, BLUE_WEIGHT = map(tl.constexpr, steps.GREY_WEIGHTS)
# A step's row of the table holds its arguments, its kind, and the number of contrast steps before it.
KIND, TURN, ROW = map(tl.constexpr, range(steps.ARGUMENTS, steps.ARGUMENTS + 3))

Value: TypeAlias = tl.tensor
Values: TypeAlias = tl.tuple


@triton.jit
def clamp(value: Value) -> Value:
    return tl.minimum(tl.maximum(value, 0.0), 255.0)


@triton.jit
def grey(red: Value, green: Value, blue: Value, CHANNELS: tl.constexpr) -> Value:
    return red if CHANNELS == 1 else red * RED_WEIGHT + green * GREEN_WEIGHT + blue * BLUE_WEIGHT


@triton.jit
def apply_steps(
    pixels: Values, image: Values, y: Value, x: Value, first: Value, stop: Value, CHANNELS: tl.constexpr
) -> Values:
    """Steps `first` to `stop` of one image. All threads of a program take the same branches."""
    red, green, blue, alpha = pixels
    rows, means, height, width = image
    for position in range(first, stop):
        row = rows + position * ROW
        kind, amount = tl.load(row + KIND), tl.load(row + AMOUNT)
        if kind == ERASE:
            top, left = tl.load(row + BOX), tl.load(row + BOX + 1)
            bottom, right = tl.load(row + BOX + 2), tl.load(row + BOX + 3)
            if (y >= top) & (y < bottom):
                inside, place, area = (x >= left) & (x < right), y * width + x, height * width
                red = tl.where(inside, _fill(row, 0, place), red)
                green = tl.where(inside, _fill(row, 1, place + area), green)
                blue = tl.where(inside, _fill(row, 2, place + 2 * area), blue)
                alpha = tl.where(inside, _fill(row, 3, place + 3 * area), alpha)
        elif kind != 0:
            if kind == BRIGHTNESS:
                red, green, blue = red * amount, green * amount, blue * amount
            elif kind == SATURATION:
                greys = grey(red, green, blue, CHANNELS) * (1 - amount)
                red, green, blue = red * amount + greys, green * amount + greys, blue * amount + greys
            elif kind == CONTRAST:
                mean = tl.load(means + tl.load(row + TURN).to(tl.int32)) * (1 - amount)
                red, green, blue = red * amount + mean, green * amount + mean, blue * amount + mean
            elif kind == SOLARIZE:
                red, green, blue = _solarize(red, amount), _solarize(green, amount), _solarize(blue, amount)
            elif kind == POSTERIZE:
                red, green, blue = _posterize(red, amount), _posterize(green, amount), _posterize(blue, amount)
            elif (kind == HUE) & (CHANNELS > 1):
                red, green, blue = _turn_hue(red, green, blue, amount)
            red, green, blue = clamp(red), clamp(green), clamp(blue)
    return red, green, blue, alpha


@triton.jit
def _solarize(value: Value, threshold: Value) -> Value:
    return tl.where(clamp(tl.floor(value + TO_LEVEL)) >= threshold, 255 - value, value)


@triton.jit
def _posterize(value: Value, band: Value) -> Value:
    # A GPU's division is not exact, so the half keeps a band's first level from falling into the band below.
    return tl.floor((clamp(tl.floor(value + TO_LEVEL)) + 0.5) / band) * band


@triton.jit
def _turn_hue(red: Value, green: Value, blue: Value, amount: Value) -> Values:
    brightest = tl.maximum(tl.maximum(red, green), blue)
    chroma = brightest - tl.minimum(tl.minimum(red, green), blue)
    unit = 1 / tl.maximum(chroma, 1e-6)
    others = tl.where(green == brightest, (blue - red) * unit + 2, (red - green) * unit + 4)
    sixths = tl.where(red == brightest, (green - blue) * unit, others) + 6 * amount
    return (
        brightest - chroma * _dimming(sixths + 5),
        brightest - chroma * _dimming(sixths + 3),
        brightest - chroma * _dimming(sixths + 1),
    )


@triton.jit
def _dimming(sixths: Value) -> Value:
    # Triton's % keeps the sign of a negative number.
    phase = sixths - 6 * tl.floor(sixths / 6)
    return tl.minimum(tl.maximum(tl.minimum(phase, 4 - phase), 0.0), 1.0)


@triton.jit
def _fill(row: Value, CHANNEL: tl.constexpr, place: Value) -> Value:
    bits = tl.load(row + NOISE_SEED).to(tl.uint32, bitcast=True) + place.to(tl.uint32)
    for _ in tl.static_range(3):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    total = ((bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24)).to(tl.float32)
    return tl.load(row + FILL + CHANNEL) + (total - NOISE_MEAN) / NOISE_STD * tl.load(row + NOISE + CHANNEL)
