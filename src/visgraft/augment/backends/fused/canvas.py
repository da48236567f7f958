"""Working rows, and how pixels get into and out of them.

A row is one float32 plane a channel, `pitch` elements apart. Planes are padded to whole vectors, so loops over them
need no tail; what the padding holds never reaches a pixel.
"""

from typing import Any, NamedTuple

import numpy as np

from visgraft.augment.backends.fused.simd import (
    LANES,
    Pointer,
    Vector,
    advance,
    clamp,
    helper,
    is_aligned,
    load,
    load_pixels,
    multiply_add,
    pointer_to,
    reverse,
    store,
    store_pixels,
    stream,
)
from visgraft.augment.steps import MAX_CHANNELS


class Shape(NamedTuple):
    """Of the image being made. Colour steps act on the first `colours` planes."""

    height: int
    width: int
    pitch: int
    channels: int
    colours: int


class Target(NamedTuple):
    """Where finished rows go. Strides count elements; with a `plane_stride` of 1 the channels are interleaved."""

    address: int
    is_bytes: bool
    streams: bool  # Past the caches, which spares reading each line before it is written.
    row_stride: int
    plane_stride: int
    scaling: Pointer  # MAX_CHANNELS scales, then as many shifts.


@helper
def load_planes(row: Pointer, x: int, pitch: int) -> tuple[Vector, Vector, Vector]:
    return load(row, x), load(row, pitch + x), load(row, 2 * pitch + x)


@helper
def store_planes(row: Pointer, x: int, pitch: int, red: Vector, green: Vector, blue: Vector) -> None:
    store(row, x, red)
    store(row, pitch + x, green)
    store(row, 2 * pitch + x, blue)


@helper
def copy(row: Pointer, into: Pointer, begin: int, end: int) -> None:
    for x in range(begin, end, LANES):
        store(into, x, load(row, x))


@helper
def split(pixels: Pointer, row: Pointer, shape: Shape, mirror: bool) -> None:
    """Fill a row from interleaved pixels, reading nothing past them."""
    width, pitch, channels = shape.width, shape.pitch, shape.channels
    whole = 0 if channels == 4 else width - width % LANES
    if channels == 1:
        for x in range(0, whole, LANES):
            store(row, x, reverse(load(pixels, width - LANES - x)) if mirror else load(pixels, x))
    elif mirror:
        for x in range(0, whole, LANES):
            red, green, blue = load_pixels(pixels, 3 * (width - LANES - x))
            store_planes(row, x, pitch, reverse(red), reverse(green), reverse(blue))
    else:
        for x in range(0, whole, LANES):
            red, green, blue = load_pixels(pixels, 3 * x)
            store_planes(row, x, pitch, red, green, blue)
    for x in range(whole, width):
        for channel in range(channels):
            row[channel * pitch + x] = pixels[channels * (width - 1 - x if mirror else x) + channel]


@helper
def write_row(row: Pointer, y: int, shape: Shape, target: Target, spare: Pointer) -> None:
    """Write row `y`, scaled and shifted, and nothing past its last pixel."""
    is_planar = target.plane_stride != 1
    for plane in range(shape.channels if is_planar else 1):
        first = y * target.row_stride + plane * target.plane_stride
        # Bytes take a detour through the spare row, so that one compiled kernel serves every type.
        out = spare if target.is_bytes else advance(pointer_to(target.address, np.float32), first)
        if is_planar:
            scale, shift = target.scaling[plane], target.scaling[MAX_CHANNELS + plane]
            _write_plane(advance(row, plane * shape.pitch), out, shape.width, scale, shift, target.streams)
        else:
            _interleave(row, out, shape, target.scaling)
        if target.is_bytes:
            count = shape.width * (1 if is_planar else shape.channels)
            _narrow(spare, advance(pointer_to(target.address, np.uint8), first), count)


@helper
def _write_plane(plane: Pointer, out: Pointer, width: int, scale: Any, shift: Any, streams: bool) -> None:
    whole = width - width % LANES
    if streams and is_aligned(out):
        for x in range(0, whole, LANES):
            stream(out, x, multiply_add(load(plane, x), scale, shift))
    else:
        for x in range(0, whole, LANES):
            store(out, x, multiply_add(load(plane, x), scale, shift))
    if whole < width:
        # The row is finished, so its last vector can be scaled where it lies.
        store(plane, whole, multiply_add(load(plane, whole), scale, shift))
        for x in range(whole, width):
            out[x] = plane[x]


@helper
def _interleave(row: Pointer, out: Pointer, shape: Shape, scaling: Pointer) -> None:
    width, pitch, channels = shape.width, shape.pitch, shape.channels
    whole = width - width % LANES if channels == 3 else 0
    scales, shifts = (scaling[0], scaling[1], scaling[2]), (scaling[4], scaling[5], scaling[6])
    for x in range(0, whole, LANES):
        red, green, blue = load_planes(row, x, pitch)
        red, green = multiply_add(red, scales[0], shifts[0]), multiply_add(green, scales[1], shifts[1])
        store_pixels(out, 3 * x, red, green, multiply_add(blue, scales[2], shifts[2]))
    for channel in range(channels):
        plane = advance(row, channel * pitch)
        for x in range(whole, width, LANES):
            store(plane, x, multiply_add(load(plane, x), scaling[channel], scaling[MAX_CHANNELS + channel]))
        for x in range(whole, width):
            out[channels * x + channel] = plane[x]


@helper
def _narrow(values: Pointer, out: Pointer, count: int) -> None:
    for x in range(0, count, LANES):
        store(values, x, clamp(load(values, x), 0, 255))
    for x in range(count):
        out[x] = np.uint8(np.int32(np.rint(values[x])))
