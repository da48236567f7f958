"""The photometric pass as one Triton kernel.

A program walks down a strip of one image. It keeps the sums of the two rows above in registers, so sharpness costs
three reads of a pixel, which the cache serves, and not nine. Coordinates are clamped, so no read leaves the image.
"""

import triton
import triton.language as tl

from visgraft.augment.backends.triton_pass.colours import (
    AMOUNT,
    CONTRAST,
    KIND,
    ROW,
    SHARPNESS,
    TURN,
    Value,
    Values,
    apply_steps,
    clamp,
    grey,
)

STRIP = tl.constexpr(16)
# An image's rows of the table follow one that holds these.
FLIPS, SCALE, SHIFT = map(tl.constexpr, (0, 2, 6))
# Adding this to a float32 in 0..255 rounds it to a whole number, with ties to even as in torch.
_ROUNDER = tl.constexpr(2.0**23)


# Nothing is specialised on, so a new batch size, image size or pipeline needs no new compilation.
@triton.jit(
    do_not_specialize=[
        "source", "table", "means", "out", "height", "width", "slots", "turns", "turn", "image_stride",
        "channel_stride", "row_stride", "column_stride",
    ]
)  # fmt: skip
def photometric_pass(
    source: Value,
    table: Value,
    means: Value,
    out: Value,
    height: int,
    width: int,
    slots: int,
    turns: int,
    turn: int,
    image_stride: int,
    channel_stride: int,
    row_stride: int,
    column_stride: int,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MEASURE: tl.constexpr,
) -> None:
    """Write the contiguous NHWC `source` to `out`, after the steps of `table`. `means` is (count, turns).

    With MEASURE, stop before each image's contrast step number `turn`, and write to `out` only this program's share
    of the image's mean grey.
    """
    across = (width + COLUMNS - 1) // COLUMNS
    tiles = across * ((height + STRIP - 1) // STRIP)
    sample, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    top, x = tile // across * STRIP, tile % across * COLUMNS + tl.arange(0, COLUMNS)
    header = table + sample * (slots + 1) * ROW
    rows = header + ROW
    image = (rows, means + sample * turns, height, width)
    origin = (
        source + sample * height * width * CHANNELS,
        tl.load(header + FLIPS) != 0,
        tl.load(header + FLIPS + 1) != 0,
    )

    stop, sharp = slots, slots
    for position in range(slots):
        kind = tl.load(rows + position * ROW + KIND)
        sharp = tl.where(kind == SHARPNESS, position, sharp)
        if MEASURE:
            stop = tl.where((kind == CONTRAST) & (tl.load(rows + position * ROW + TURN) == turn), position, stop)
    sharp = tl.minimum(sharp, stop)
    is_sharpened = sharp < stop
    factor = tl.load(rows + sharp * ROW + AMOUNT, mask=is_sharpened, other=1.0)

    total = tl.full((COLUMNS,), 0.0, tl.float32)
    two_rows, one_row, middle = (total, total, total), (total, total, total), (total, total, total, total)
    # Each round reads the row below the one that it writes, so the first two only fill the registers.
    for y in range(top - 2, tl.minimum(top + STRIP, height)):
        pixels = middle
        middle = _read(origin, image, y + 1, x, sharp, CHANNELS)
        if is_sharpened:
            left = _read(origin, image, y + 1, x - 1, sharp, CHANNELS)
            right = _read(origin, image, y + 1, x + 1, sharp, CHANNELS)
            below = _added(_added(left, middle), right)
            around = _added(two_rows, below)
            # Each must be a new value: the compiler, unlike the interpreter, drops `a = b` if both began as one.
            two_rows, one_row = _added(one_row, below), below
            is_inner = (y > 0) & (y < height - 1) & (x > 0) & (x < width - 1)
            pixels = (
                _sharpen(pixels[0], around[0], factor, is_inner),
                _sharpen(pixels[1], around[1], factor, is_inner),
                _sharpen(pixels[2], around[2], factor, is_inner),
                pixels[3],
            )
        if y >= top:
            done = apply_steps(pixels, image, y, x, sharp + 1, stop, CHANNELS)
            if MEASURE:
                total += tl.where(x < width, grey(done[0], done[1], done[2], CHANNELS), 0.0)
            else:
                places = out + sample * image_stride + (y * row_stride + x * column_stride)
                for channel in tl.static_range(CHANNELS):
                    _write(places + channel * channel_stride, done[channel], header + channel, x < width)
    if MEASURE:
        tl.store(out + tl.program_id(0), tl.sum(total) / (height * width))


@triton.jit
def _read(origin: Values, image: Values, y: Value, x: Value, stop: Value, CHANNELS: tl.constexpr) -> Values:
    """The flipped image's pixels at (y, x), after the steps before `stop`."""
    source, flips_rows, flips_columns = origin
    height, width = image[2], image[3]
    y, x = tl.minimum(tl.maximum(y, 0), height - 1), tl.minimum(tl.maximum(x, 0), width - 1)
    row, column = tl.where(flips_rows, height - 1 - y, y), tl.where(flips_columns, width - 1 - x, x)
    places = source + (row * width + column) * CHANNELS
    red = tl.load(places).to(tl.float32)
    green, blue, alpha = red, red, red
    if CHANNELS > 1:
        green, blue = tl.load(places + 1).to(tl.float32), tl.load(places + 2).to(tl.float32)
    if CHANNELS > 3:
        alpha = tl.load(places + 3).to(tl.float32)
    return apply_steps((red, green, blue, alpha), image, y, x, 0, stop, CHANNELS)


@triton.jit
def _added(first: Values, second: Values) -> Values:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]


@triton.jit
def _sharpen(value: Value, around: Value, factor: Value, is_inner: Value) -> Value:
    return clamp(tl.where(is_inner, value * factor + (around + 4 * value) * ((1 - factor) / 13), value))


@triton.jit
def _write(places: Value, value: Value, header: Value, mask: Value) -> None:
    if places.dtype.element_ty == tl.uint8:
        value = clamp(value) + _ROUNDER - _ROUNDER
    else:
        value = value * tl.load(header + SCALE) + tl.load(header + SHIFT)
    tl.store(places, value.to(places.dtype.element_ty), mask=mask)
