"""Steps that need the whole image first. Each has a preparation, which fills `table`, and a part for each row."""

import math
from typing import Any

import numpy as np

from visgraft.augment.backends.fused.canvas import Shape, copy, load_planes
from visgraft.augment.backends.fused.rows import grey_of, levels_of, stretch
from visgraft.augment.backends.fused.simd import (
    LANES,
    Pointer,
    advance,
    clamp,
    helper,
    lane,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    store,
)
from visgraft.augment.steps import AMOUNT, BILINEAR, FILL, MATRIX, RADIUS, TO_LEVEL, WARP_BITS, Step

# Enough for three tables of 256 levels, or for the widest blur.
TABLE_SIZE = 1024


@helper
def needs_whole_image(step: int) -> bool:
    is_global = step == Step.CONTRAST.value or step == Step.AUTOCONTRAST.value or step == Step.EQUALIZE.value
    return is_global or moves_pixels(step)


@helper
def moves_pixels(step: int) -> bool:
    """Such a step cannot work in place."""
    return step == Step.BLUR.value or step == Step.WARP.value


@helper
def prepare(step: int, arguments: Any, image: Pointer, shape: Shape, table: Pointer, counts: Pointer) -> None:
    if step == Step.CONTRAST.value:
        offset = _mean_grey(image, shape) * (1 - arguments[AMOUNT])
        for colour in range(shape.colours):
            table[2 * colour], table[2 * colour + 1] = arguments[AMOUNT], offset
    elif step == Step.AUTOCONTRAST.value:
        for colour in range(shape.colours):
            darkest, brightest = _extremes(advance(image, colour * shape.pitch), shape)
            factor = 255 / (brightest - darkest) if brightest - darkest > TO_LEVEL else 0.0
            table[2 * colour], table[2 * colour + 1] = factor if factor else 1.0, -darkest * factor
    elif step == Step.EQUALIZE.value:
        for colour in range(shape.colours):
            _equalizing_table(advance(image, colour * shape.pitch), shape, advance(table, 256 * colour), counts)
    elif step == Step.BLUR.value:
        radius, total = int(arguments[RADIUS]), 0.0
        for tap in range(2 * radius + 1):
            table[tap] = math.exp(-0.5 * ((tap - radius) / arguments[AMOUNT]) ** 2)
            total += table[tap]
        for tap in range(2 * radius + 1):
            table[tap] /= total


@helper
def make_row(
    step: int, arguments: Any, image: Pointer, y: int, row: Pointer, shape: Shape, table: Pointer, spare: Pointer
) -> None:
    """Make row `y` of the step's result. Unless the step moves pixels, `row` is that row of `image` itself."""
    if step == Step.WARP.value:
        _warp_row(arguments, image, y, row, shape)
    elif step == Step.BLUR.value:
        _blur_row(int(arguments[RADIUS]), image, y, row, shape, table, spare)
    else:
        for colour in range(shape.colours):
            plane = advance(row, colour * shape.pitch)
            if step == Step.EQUALIZE.value:
                for x in range(shape.width):
                    plane[x] = table[256 * colour + np.int32(plane[x])]
            else:
                stretch(plane, shape.pitch, table[2 * colour], table[2 * colour + 1])


@helper
def _mean_grey(image: Pointer, shape: Shape) -> float:
    gap = shape.pitch if shape.colours == 3 else 0
    total = 0.0
    for y in range(shape.height):
        row, sums = advance(image, y * shape.channels * shape.pitch), splat(0)
        for colour in range(shape.colours):
            for x in range(shape.width, shape.pitch):
                row[colour * gap + x] = 0
        for x in range(0, shape.pitch, LANES):
            red, green, blue = load_planes(row, x, gap)
            sums = sums + (grey_of(red, green, blue) if gap else red)
        for index in range(LANES):
            total += lane(sums, index)
    return total / (shape.height * shape.width)


@helper
def _extremes(plane: Pointer, shape: Shape) -> tuple[Any, Any]:
    lows = highs = splat(plane[0])
    for y in range(shape.height):
        row = advance(plane, y * shape.channels * shape.pitch)
        for x in range(shape.width, shape.pitch):
            row[x] = row[0]
        for x in range(0, shape.pitch, LANES):
            lows, highs = minimum(lows, load(row, x)), maximum(highs, load(row, x))
    darkest, brightest = plane[0], plane[0]
    for index in range(LANES):
        darkest, brightest = min(darkest, lane(lows, index)), max(brightest, lane(highs, index))
    return darkest, brightest


@helper
def _equalizing_table(plane: Pointer, shape: Shape, table: Pointer, counts: Pointer) -> None:
    """It also rounds the plane to whole levels, which then index the table."""
    for level in range(TABLE_SIZE):
        counts[level] = 0
    for y in range(shape.height):
        row = advance(plane, y * shape.channels * shape.pitch)
        for x in range(0, shape.pitch, LANES):
            store(row, x, levels_of(load(row, x)))
        for x in range(shape.width):
            # Neighbours are often equal, so four counters a level keep each from waiting for the one before.
            counts[256 * (x & 3) + np.int32(row[x])] += 1
    brightest = 0
    for level in range(256):
        counts[level] += counts[256 + level] + counts[512 + level] + counts[768 + level]
        brightest = level if counts[level] else brightest
    part, below = (shape.height * shape.width - counts[brightest]) // 255, 0
    for level in range(256):
        table[level] = min((below + part // 2) // part, 255) if part else level
        below += counts[level]


@helper
def _blur_row(radius: int, image: Pointer, y: int, row: Pointer, shape: Shape, bell: Pointer, spare: Pointer) -> None:
    stride, line = shape.channels * shape.pitch, advance(spare, radius)
    for colour in range(shape.colours):
        plane, out = advance(image, colour * shape.pitch), advance(row, colour * shape.pitch)
        for tap in range(2 * radius + 1):
            source, weight = advance(plane, _mirrored(y + tap - radius, shape.height) * stride), bell[tap]
            for x in range(0, shape.pitch, LANES):
                store(line, x, multiply_add(load(source, x), weight, load(line, x) if tap else splat(0)))
        for distance in range(1, radius + 1):
            for x in (-distance, shape.width - 1 + distance):
                line[x] = line[_mirrored(x, shape.width)]
        for x in range(0, shape.pitch, LANES):
            total = splat(0)
            for tap in range(2 * radius + 1):
                total = multiply_add(load(spare, x + tap), bell[tap], total)
            store(out, x, clamp(total, 0, 255))
    copy(advance(image, y * stride), row, shape.colours * shape.pitch, stride)


@helper
def _mirrored(position: int, length: int) -> int:
    if 0 <= position < length:
        return position
    position %= max(2 * length - 2, 1)
    return min(position, 2 * length - 2 - position)


@helper
def _warp_row(arguments: Any, image: Pointer, y: int, row: Pointer, shape: Shape) -> None:
    one, blends = 1 << WARP_BITS, arguments[BILINEAR] != 0
    height, width, pitch, stride = shape.height, shape.width, shape.pitch, shape.channels * shape.pitch
    step_x, step_y = int(arguments[MATRIX] * one), int(arguments[MATRIX + 3] * one)
    at_x = int(arguments[MATRIX + 1] * one) * y + int(arguments[MATRIX + 2] * one) - blends * (one // 2)
    at_y = int(arguments[MATRIX + 4] * one) * y + int(arguments[MATRIX + 5] * one) - blends * (one // 2)
    for x in range(width):
        left, top = at_x >> WARP_BITS, at_y >> WARP_BITS
        place = advance(image, top * stride + left)
        if not blends and shape.channels == 3 and 0 <= left < width and 0 <= top < height:
            row[x], row[pitch + x], row[2 * pitch + x] = place[0], place[pitch], place[2 * pitch]
        elif not blends:
            for channel in range(shape.channels):
                row[channel * pitch + x] = _at(image, top, left, channel, shape, arguments)
        else:
            across, down = np.float32((at_x & one - 1) / one), np.float32((at_y & one - 1) / one)
            is_inside = 0 <= left < width - 1 and 0 <= top < height - 1
            for channel in range(shape.channels):
                if is_inside:
                    near = advance(place, channel * pitch)
                    a, b, c, d = near[0], near[1], near[stride], near[stride + 1]
                else:
                    a = _at(image, top, left, channel, shape, arguments)
                    b = _at(image, top, left + 1, channel, shape, arguments)
                    c = _at(image, top + 1, left, channel, shape, arguments)
                    d = _at(image, top + 1, left + 1, channel, shape, arguments)
                upper, lower = a + (b - a) * across, c + (d - c) * across
                row[channel * pitch + x] = upper + (lower - upper) * down
        at_x, at_y = at_x + step_x, at_y + step_y


@helper
def _at(image: Pointer, y: int, x: int, channel: int, shape: Shape, arguments: Any) -> Any:
    if 0 <= x < shape.width and 0 <= y < shape.height:
        return image[(y * shape.channels + channel) * shape.pitch + x]
    return np.float32(arguments[FILL + channel])
