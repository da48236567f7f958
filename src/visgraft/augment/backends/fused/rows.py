"""Steps that work on one row at a time, which stays in the first-level cache from each to the next."""

from typing import Any

import numpy as np

from visgraft.augment.backends.fused.canvas import Shape, copy, load_planes, store_planes
from visgraft.augment.backends.fused.simd import (
    LANES,
    Pointer,
    Vector,
    clamp,
    floor,
    helper,
    load,
    maximum,
    minimum,
    multiply_add,
    neighbours,
    store,
    where_at_least,
)
from visgraft.augment.steps import BOX, FILL, GREY_WEIGHTS, NOISE, NOISE_MEAN, NOISE_SEED, NOISE_STD, TO_LEVEL


@helper
def stretch(row: Pointer, count: int, factor: float, offset: float) -> None:
    """`value * factor + offset` on `count` elements, which serves brightness and both kinds of contrast."""
    for x in range(0, count, LANES):
        store(row, x, clamp(multiply_add(load(row, x), factor, offset), 0, 255))


@helper
def saturate(row: Pointer, pitch: int, factor: float) -> None:
    rest = 1 - factor
    weights = np.float32(GREY_WEIGHTS[0] * rest), np.float32(GREY_WEIGHTS[1] * rest), np.float32(GREY_WEIGHTS[2] * rest)
    for x in range(0, pitch, LANES):
        red, green, blue = load_planes(row, x, pitch)
        grey = multiply_add(blue, weights[2], multiply_add(red, weights[0], green * weights[1]))
        red = clamp(multiply_add(red, factor, grey), 0, 255)
        green = clamp(multiply_add(green, factor, grey), 0, 255)
        blue = clamp(multiply_add(blue, factor, grey), 0, 255)
        store_planes(row, x, pitch, red, green, blue)


@helper
def turn_hue(row: Pointer, pitch: int, turn: float) -> None:
    for x in range(0, pitch, LANES):
        red, green, blue = load_planes(row, x, pitch)
        top = maximum(red, maximum(green, blue))
        chroma = top - minimum(red, minimum(green, blue))
        lean = where_at_least(red, top, green - blue, where_at_least(green, top, blue - red, red - green))
        sector = where_at_least(red, top, 0, where_at_least(green, top, 2, 4))
        sixths = lean / maximum(chroma, 1e-6) + sector + 6 * turn
        red = clamp(multiply_add(0 - chroma, _dimming(sixths + 5), top), 0, 255)
        green = clamp(multiply_add(0 - chroma, _dimming(sixths + 3), top), 0, 255)
        blue = clamp(multiply_add(0 - chroma, _dimming(sixths + 1), top), 0, 255)
        store_planes(row, x, pitch, red, green, blue)


@helper
def solarize(row: Pointer, count: int, threshold: float) -> None:
    for x in range(0, count, LANES):
        values = load(row, x)
        store(row, x, clamp(where_at_least(levels_of(values), threshold, 255 - values, values), 0, 255))


@helper
def posterize(row: Pointer, count: int, band: float) -> None:
    for x in range(0, count, LANES):
        store(row, x, floor(levels_of(load(row, x)) * (1 / band)) * band)


@helper
def sharpen(above: Pointer, middle: Pointer, below: Pointer, shape: Shape, factor: float) -> None:
    """Write the sharpened `middle` row over `above`, which no later row needs."""
    count = shape.colours * shape.pitch
    around = (1 - factor) / 13
    own = factor + 4 * around
    before = sums = load(above, 0) + load(middle, 0) + load(below, 0)
    for x in range(0, count, LANES):
        # The last of these loads reach one vector past the rows, for a lane that is an edge or padding.
        after = load(above, x + LANES) + load(middle, x + LANES) + load(below, x + LANES)
        sharpened = multiply_add(load(middle, x), own, (neighbours(before, sums, after) + sums) * around)
        store(above, x, clamp(sharpened, 0, 255))
        before, sums = sums, after
    for colour in range(shape.colours):
        for edge in (colour * shape.pitch, colour * shape.pitch + shape.width - 1):
            above[edge] = middle[edge]
    copy(middle, above, count, shape.channels * shape.pitch)


@helper
def erase(row: Pointer, y: int, shape: Shape, arguments: Any) -> None:
    if not arguments[BOX] <= y < arguments[BOX + 2]:
        return
    left, right = max(int(arguments[BOX + 1]), 0), min(int(arguments[BOX + 3]), shape.width)
    for channel in range(shape.channels):
        fill, spread = np.float32(arguments[FILL + channel]), np.float32(arguments[NOISE + channel] / NOISE_STD)
        counter = int(arguments[NOISE_SEED]) + (channel * shape.height + y) * shape.width
        for x in range(left, right):
            row[channel * shape.pitch + x] = fill + spread * _noise(counter + x) if spread else fill


@helper
def grey_of(red: Vector, green: Vector, blue: Vector) -> Vector:
    return multiply_add(blue, GREY_WEIGHTS[2], multiply_add(red, GREY_WEIGHTS[0], green * GREY_WEIGHTS[1]))


@helper
def levels_of(values: Vector) -> Vector:
    """Whole levels in 0..255, even from a NaN, so they are safe as indices."""
    return clamp(floor(values + TO_LEVEL), 0, 255)


@helper
def _dimming(sixths: Vector) -> Vector:
    """How much of the chroma a channel lacks at this place on the colour circle."""
    phase = multiply_add(floor(sixths * (1 / 6)), -6, sixths)
    return clamp(minimum(phase, 4 - phase), 0, 1)


@helper
def _noise(counter: int) -> Any:
    bits = counter & 0xFFFFFFFF
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    total = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24)
    return np.float32(np.int32(total)) - np.float32(NOISE_MEAN)
