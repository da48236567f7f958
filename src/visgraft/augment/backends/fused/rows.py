"""Photometric work on one row, which stays in the first-level cache between steps.

A row is three float32 planes, `pitch` elements apart. Each plane is padded to whole vectors, so these loops need no
tail; what the padding holds never reaches a pixel.
"""

from typing import Any

from visgraft.augment.backends.fused.simd import (
    LANES,
    Pointer,
    Vector,
    advance,
    clamp,
    floor,
    helper,
    lane,
    load,
    load_pixels,
    maximum,
    minimum,
    reverse,
    splat,
    store,
    store_pixels,
    where_equal,
)
from visgraft.augment.params import GREY_WEIGHTS


@helper
def split(pixels: Pointer, row: Pointer, width: int, pitch: int, mirror: bool) -> None:
    """Fill a row from interleaved RGB, reading nothing past its `width` pixels."""
    whole = width - width % LANES
    if mirror:
        for x in range(0, whole, LANES):
            red, green, blue = load_pixels(pixels, 3 * (width - LANES - x))
            _store_planes(row, x, pitch, reverse(red), reverse(green), reverse(blue))
    else:
        for x in range(0, whole, LANES):
            red, green, blue = load_pixels(pixels, 3 * x)
            _store_planes(row, x, pitch, red, green, blue)
    for x in range(whole, width):
        for channel in range(3):
            row[channel * pitch + x] = pixels[3 * (width - 1 - x if mirror else x) + channel]


@helper
def copy(row: Pointer, into: Pointer, pitch: int) -> None:
    for x in range(0, 3 * pitch, LANES):
        store(into, x, load(row, x))


@helper
def stretch(row: Pointer, pitch: int, factor: float, offset: float) -> None:
    """`value * factor + offset`, which serves brightness and contrast."""
    for x in range(0, 3 * pitch, LANES):
        store(row, x, clamp(load(row, x) * factor + offset, 0, 255))


@helper
def saturate(row: Pointer, pitch: int, factor: float) -> None:
    for x in range(0, pitch, LANES):
        red, green, blue = _load_planes(row, x, pitch)
        grey = _grey(red, green, blue) * (1 - factor)
        red, green, blue = red * factor + grey, green * factor + grey, blue * factor + grey
        _store_planes(row, x, pitch, clamp(red, 0, 255), clamp(green, 0, 255), clamp(blue, 0, 255))


@helper
def turn_hue(row: Pointer, pitch: int, turn: float) -> None:
    for x in range(0, pitch, LANES):
        red, green, blue = _load_planes(row, x, pitch)
        brightest = maximum(red, maximum(green, blue))
        chroma = brightest - minimum(red, minimum(green, blue))
        lean = where_equal(red, brightest, green - blue, where_equal(green, brightest, blue - red, red - green))
        sector = where_equal(red, brightest, 0, where_equal(green, brightest, 2, 4))
        sixths = lean / maximum(chroma, 1e-6) + sector + 6 * turn
        red = brightest - chroma * _dimming(sixths + 5)
        green = brightest - chroma * _dimming(sixths + 3)
        blue = brightest - chroma * _dimming(sixths + 1)
        _store_planes(row, x, pitch, red, green, blue)


@helper
def sharpen(above: Pointer, middle: Pointer, below: Pointer, sums: Pointer, width: int, pitch: int, f: float) -> None:
    """Write the sharpened `middle` row over `above`, which no later row needs. `sums` is a spare row with margins."""
    for x in range(0, 3 * pitch, LANES):
        store(sums, x, load(above, x) + load(middle, x) + load(below, x))
    around = (1 - f) / 13
    own = f + 4 * around
    for x in range(0, 3 * pitch, LANES):
        block = load(sums, x - 1) + load(sums, x) + load(sums, x + 1)
        store(above, x, clamp(block * around + load(middle, x) * own, 0, 255))
    for plane in range(0, 3 * pitch, pitch):
        above[plane] = middle[plane]
        above[plane + width - 1] = middle[plane + width - 1]


@helper
def grey_sum(row: Pointer, width: int, pitch: int) -> float:
    whole = width - width % LANES
    sums = splat(0)
    for x in range(0, whole, LANES):
        red, green, blue = _load_planes(row, x, pitch)
        sums = sums + _grey(red, green, blue)
    total = 0.0
    for index in range(LANES):
        total += lane(sums, index)
    for x in range(whole, width):
        total += row[x] * GREY_WEIGHTS[0] + row[pitch + x] * GREY_WEIGHTS[1] + row[2 * pitch + x] * GREY_WEIGHTS[2]
    return total


@helper
def write_planar(
    row: Pointer, out: Pointer, width: int, pitch: int, plane_size: int, affine: Any, spare: Pointer
) -> None:
    """Write a row, scaled and shifted, into three planes that lie `plane_size` apart."""
    whole = width - width % LANES
    for channel in range(3):
        source, target = advance(row, channel * pitch), advance(out, channel * plane_size)
        scale, shift = affine[channel], affine[3 + channel]
        for x in range(0, whole, LANES):
            store(target, x, load(source, x) * scale + shift)
        if whole < width:
            store(spare, 0, load(source, whole) * scale + shift)
            for x in range(whole, width):
                target[x] = spare[x - whole]


@helper
def write_interleaved(row: Pointer, out: Pointer, width: int, pitch: int, affine: Any, spare: Pointer) -> None:
    """Write a row, scaled and shifted, as interleaved RGB."""
    whole = width - width % LANES
    for x in range(0, width, LANES):
        red, green, blue = _load_planes(row, x, pitch)
        red, green, blue = red * affine[0] + affine[3], green * affine[1] + affine[4], blue * affine[2] + affine[5]
        store_pixels(advance(out, 3 * x) if x < whole else spare, 0, red, green, blue)
    for element in range(3 * whole, 3 * width):
        out[element] = spare[element - 3 * whole]


@helper
def _load_planes(row: Pointer, x: int, pitch: int) -> tuple[Vector, Vector, Vector]:
    return load(row, x), load(row, pitch + x), load(row, 2 * pitch + x)


@helper
def _store_planes(row: Pointer, x: int, pitch: int, red: Vector, green: Vector, blue: Vector) -> None:
    store(row, x, red)
    store(row, pitch + x, green)
    store(row, 2 * pitch + x, blue)


@helper
def _grey(red: Vector, green: Vector, blue: Vector) -> Vector:
    return red * GREY_WEIGHTS[0] + green * GREY_WEIGHTS[1] + blue * GREY_WEIGHTS[2]


@helper
def _dimming(sixths: Vector) -> Vector:
    """How much of the chroma a channel lacks at this place on the colour circle."""
    phase = sixths - floor(sixths * (1 / 6)) * 6
    return clamp(minimum(phase, 4 - phase), 0, 1)
