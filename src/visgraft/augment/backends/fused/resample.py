"""Separable resampling, one output row at a time.

Source rows are blended first, because that runs along contiguous bytes whatever the channel; the blended row is then
filtered across. Antialiased weights are Pillow's and torch's: the filter is stretched by the reduction, and its taps
are normalised over the part that lies inside the crop.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from visgraft.augment.backends.fused.simd import (
    LANES,
    Pointer,
    Vector,
    advance,
    allocating_helper,
    helper,
    load,
    multiply_add,
    rotate,
    splat,
    store,
)
from visgraft.augment.params import LENGTH, OFFSET, SCALED, START
from visgraft.augment.steps import Filter

# Output pixels filtered side by side, to hide the latency of each one's chain of additions.
GROUP = 4


class Taps(NamedTuple):
    """For each output pixel along one axis: its first source pixel, how many it blends, and their weights."""

    first: Any
    count: Any
    weights: Any


@allocating_helper
def filter_taps(window: Any, size: int, extent: int, kind: int) -> Taps:
    """The taps of `size` output pixels along an axis that is `extent` pixels long. None lies outside the image."""
    start, length, scaled = window[START], window[LENGTH], window[SCALED]
    if length == scaled:
        kind = Filter.NEAREST.value
    step = length / scaled
    stretch = max(step, 1.0) if kind == Filter.BILINEAR.value or kind == Filter.BICUBIC.value else 1.0
    reach = stretch * (2 if overshoots(kind) else 1)
    room = int(max(2 * reach, step)) + 2
    taps = Taps(np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros((size, room), np.float32))
    for output in range(size):
        position = output + window[OFFSET]
        centre = (position + 0.5) * step
        if kind == Filter.AREA.value:
            low, high = position * length // scaled, ((position + 1) * length - 1) // scaled + 1
        elif kind == Filter.NEAREST.value or kind == Filter.NEAREST_EXACT.value:
            low = (2 * position + (kind == Filter.NEAREST_EXACT.value)) * length // (2 * scaled)
            high = low + 1
        else:
            low, high = math.floor(centre - reach + 0.5), math.floor(centre + reach + 0.5)
        first, last = max(low, 0, -start), min(high, length, extent - start)
        if position < 0 or position >= scaled or last <= first:
            continue
        total = 0.0
        for tap in range(low, high):
            inside = min(max(tap, 0), length - 1)
            # Past the crop's edge, OpenCV's cubic repeats the last pixel; the other filters do without.
            if inside != tap and kind != Filter.PLAIN_BICUBIC.value:
                continue
            if kind == Filter.AREA.value:
                weight = min((tap + 1) * scaled, (position + 1) * length) - max(tap * scaled, position * length) + 0.0
            else:
                weight = _kernel(abs(tap + 0.5 - centre) / stretch, kind)
            total += weight
            if first <= inside < last:
                taps.weights[output, inside - first] += weight
        for tap in range(last - first):
            taps.weights[output, tap] /= total
        taps.first[output], taps.count[output] = start + first, last - first
    return taps


@allocating_helper
def pack_columns(taps: Taps, channels: int) -> tuple[int, int, Any, Any]:
    """Lay the column taps out for `filter_across`, where one vector covers as many neighbouring pixels as fit.

    Returns the range of source columns in use, each output pixel's first element within it, and the weights.
    """
    size, packed = len(taps.first), LANES // channels
    left, right, most = 1 << 62, 0, 0
    for output in range(size):
        if taps.count[output]:
            left = min(left, taps.first[output])
            right = max(right, taps.first[output] + taps.count[output])
            most = max(most, taps.count[output])
    left = min(left, right)
    groups = (size + GROUP - 1) // GROUP
    starts = np.zeros(groups * GROUP, np.int64)
    weights = np.zeros((groups, (most + packed - 1) // packed, GROUP, LANES), np.float32)
    for output in range(size):
        vector = place = 0
        for tap in range(taps.count[output]):
            starts[output] = channels * (taps.first[output] - left)
            for channel in range(channels):
                weights[output // GROUP, vector, output % GROUP, place + channel] = taps.weights[output, tap]
            place += channels
            if place + channels > LANES:
                vector, place = vector + 1, 0
    return left, right, starts, weights


@helper
def blend_down(source: Pointer, stride: int, weights: Pointer, count: int, blended: Pointer, length: int) -> None:
    """Blend `length` elements of `count` source rows, reading nothing past them."""
    wide = length - length % (4 * LANES)
    for x in range(0, wide, 4 * LANES):
        a = b = c = d = splat(0)
        for tap in range(count):
            row, weight = advance(source, tap * stride + x), weights[tap]
            a, b = multiply_add(load(row, 0), weight, a), multiply_add(load(row, LANES), weight, b)
            c, d = multiply_add(load(row, 2 * LANES), weight, c), multiply_add(load(row, 3 * LANES), weight, d)
        store(blended, x, a)
        store(blended, x + LANES, b)
        store(blended, x + 2 * LANES, c)
        store(blended, x + 3 * LANES, d)
    if length >= LANES:
        for rest in range(wide, length, LANES):
            # The last vector overlaps the one before instead of running past the row.
            x = min(rest, length - LANES)
            a = splat(0)
            for tap in range(count):
                a = multiply_add(load(source, tap * stride + x), weights[tap], a)
            store(blended, x, a)
    else:
        for x in range(length):
            blended[x] = 0
            for tap in range(count):
                blended[x] += source[tap * stride + x] * weights[tap]


@helper
def filter_across(
    blended: Pointer, starts: Pointer, weights: Pointer, groups: int, vectors: int, channels: int, out: Pointer
) -> None:
    """Filter a blended row into interleaved pixels. Each store spills a few lanes, which the next one overwrites."""
    stride = LANES // channels * channels
    for group in range(groups):
        x = group * GROUP
        first, second = advance(blended, starts[x]), advance(blended, starts[x + 1])
        third, fourth = advance(blended, starts[x + 2]), advance(blended, starts[x + 3])
        a = b = c = d = splat(0)
        for vector in range(vectors):
            a = multiply_add(load(first, vector * stride), load(weights, 0), a)
            b = multiply_add(load(second, vector * stride), load(weights, LANES), b)
            c = multiply_add(load(third, vector * stride), load(weights, 2 * LANES), c)
            d = multiply_add(load(fourth, vector * stride), load(weights, 3 * LANES), d)
            weights = advance(weights, GROUP * LANES)
        store(out, channels * x, _add_pixels(a, channels))
        store(out, channels * (x + 1), _add_pixels(b, channels))
        store(out, channels * (x + 2), _add_pixels(c, channels))
        store(out, channels * (x + 3), _add_pixels(d, channels))


@helper
def overshoots(kind: int) -> bool:
    """Cubic filters have negative weights, so their results can leave 0..255."""
    return kind == Filter.BICUBIC.value or kind == Filter.PLAIN_BICUBIC.value


@helper
def _add_pixels(values: Vector, channels: int) -> Vector:
    """The sum of the pixels in a vector, in its first lanes."""
    if channels == 3:
        return values + rotate(values, 3)
    values = values + rotate(values, 4)
    if channels == 1:
        values = values + rotate(values, 2)
        values = values + rotate(values, 1)
    return values


@helper
def _kernel(distance: float, kind: int) -> float:
    """A constant, a triangle, or Keys' cubic with Pillow's or OpenCV's constant."""
    if kind == Filter.NEAREST.value or kind == Filter.NEAREST_EXACT.value:
        return 1.0
    if not overshoots(kind):
        return max(1 - distance, 0.0)
    a = -0.5 if kind == Filter.BICUBIC.value else -0.75
    if distance < 1:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a if distance < 2 else 0.0
