"""Separable, antialiased resampling, one output row at a time.

Source rows are blended first, because that runs along contiguous bytes whatever the channel; the blended row is then
filtered across. The weights are Pillow's and torch's: the filter is stretched by the reduction, and its taps are
normalised over the part that lies inside the crop.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from visgraft.augment.backends.fused.simd import LANES, Pointer, advance, helper, load, second_pixel, splat, store
from visgraft.augment.params import LENGTH, OFFSET, SCALED, START

# Output pixels filtered side by side, to hide the latency of each one's chain of additions.
GROUP = 4


class Taps(NamedTuple):
    """For each output pixel along one axis: its first source pixel, how many it blends, and their weights."""

    first: Any
    count: Any
    weights: Any


@njit(error_model="numpy")
def filter_taps(window: Any, size: int, extent: int, bicubic: bool) -> Taps:
    """The taps of `size` output pixels along an axis that is `extent` pixels long. None lies outside the image."""
    start, length, scaled = window[START], window[LENGTH], window[SCALED]
    step = length / scaled
    stretch = max(step, 1.0)
    reach = stretch * (2 if bicubic else 1)
    taps = Taps(np.empty(size, np.int64), np.empty(size, np.int64), np.empty((size, int(2 * reach) + 2), np.float32))
    for output in range(size):
        position = output + window[OFFSET]
        centre = (position + 0.5) * step
        low, high = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), length)
        first, last = max(low, -start), min(high, extent - start)
        if position < 0 or position >= scaled or last <= first:
            taps.first[output] = taps.count[output] = 0
            continue
        total = 0.0
        for tap in range(low, high):
            weight = _kernel(abs(tap + 0.5 - centre) / stretch, bicubic)
            total += weight
            if first <= tap < last:
                taps.weights[output, tap - first] = weight
        for tap in range(last - first):
            taps.weights[output, tap] /= total
        taps.first[output], taps.count[output] = start + first, last - first
    return taps


@njit(error_model="numpy")
def pair_columns(taps: Taps) -> tuple[int, int, Any, Any]:
    """Lay the column taps out for `filter_across`, where one vector covers two neighbouring RGB pixels.

    Returns the range of source columns in use, each output pixel's first element within it, and the weights.
    """
    size = len(taps.first)
    left, right, most = 1 << 62, 0, 0
    for output in range(size):
        if taps.count[output]:
            left = min(left, taps.first[output])
            right = max(right, taps.first[output] + taps.count[output])
            most = max(most, taps.count[output])
    left = min(left, right)
    groups = (size + GROUP - 1) // GROUP
    starts = np.zeros(groups * GROUP, np.int64)
    weights = np.zeros((groups, (most + 1) // 2, GROUP, LANES), np.float32)
    for output in range(size):
        for tap in range(taps.count[output]):
            starts[output] = 3 * (taps.first[output] - left)
            for channel in range(3):
                weights[output // GROUP, tap // 2, output % GROUP, 3 * (tap % 2) + channel] = taps.weights[output, tap]
    return left, right, starts, weights


@helper
def blend_down(source: Pointer, stride: int, weights: Pointer, count: int, blended: Pointer, length: int) -> None:
    """Blend `length` elements of `count` source rows, reading nothing past them."""
    wide = length - length % (4 * LANES)
    for x in range(0, wide, 4 * LANES):
        a = b = c = d = splat(0)
        for tap in range(count):
            row, weight = advance(source, tap * stride + x), weights[tap]
            a, b = a + load(row, 0) * weight, b + load(row, LANES) * weight
            c, d = c + load(row, 2 * LANES) * weight, d + load(row, 3 * LANES) * weight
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
                a = a + load(source, tap * stride + x) * weights[tap]
            store(blended, x, a)
    else:
        for x in range(length):
            blended[x] = 0
            for tap in range(count):
                blended[x] += source[tap * stride + x] * weights[tap]


@helper
def filter_across(blended: Pointer, starts: Pointer, weights: Pointer, groups: int, pairs: int, out: Pointer) -> None:
    """Filter a blended row into interleaved pixels. Each store spills five lanes, which the next one overwrites."""
    for group in range(groups):
        x = group * GROUP
        first, second = advance(blended, starts[x]), advance(blended, starts[x + 1])
        third, fourth = advance(blended, starts[x + 2]), advance(blended, starts[x + 3])
        a = b = c = d = splat(0)
        for element in range(0, 6 * pairs, 6):
            a = a + load(first, element) * load(weights, 0)
            b = b + load(second, element) * load(weights, LANES)
            c = c + load(third, element) * load(weights, 2 * LANES)
            d = d + load(fourth, element) * load(weights, 3 * LANES)
            weights = advance(weights, GROUP * LANES)
        store(out, 3 * x, a + second_pixel(a))
        store(out, 3 * x + 3, b + second_pixel(b))
        store(out, 3 * x + 6, c + second_pixel(c))
        store(out, 3 * x + 9, d + second_pixel(d))


@helper
def _kernel(distance: float, bicubic: bool) -> float:
    """A triangle, or Keys' cubic with a = -0.5."""
    if not bicubic:
        return max(1 - distance, 0.0)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2 if distance < 2 else 0.0
