"""One pass over one image: rows stream from the source, through the photometric steps, into the output.

Rows live on a canvas whose slots wrap around. Usually it is a ring of three, since only sharpness looks at other
rows. Contrast needs the mean of the whole image, so it ends one sweep down the rows and begins the next; then the
canvas holds them all.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from visgraft.augment.backends.fused import rows
from visgraft.augment.backends.fused.resample import GROUP, blend_down, filter_across, filter_taps, pair_columns
from visgraft.augment.backends.fused.simd import LANES, Pointer, advance, helper, pointer_to
from visgraft.augment.params import COLUMNS, LENGTH, OFFSET, ROWS, SCALED, SIZE, START, Step


class Canvas(NamedTuple):
    """Working rows for an output of `height` by `width`."""

    first: Pointer
    slots: int
    spare: Pointer
    height: int
    width: int
    pitch: int


class Source(NamedTuple):
    """An image, and how output rows come from it. With no `groups` they are copied, and the tables are unused."""

    corner: Pointer
    stride: int
    flip_rows: bool
    flip_columns: bool
    first_rows: Pointer
    row_counts: Pointer
    row_weights: Pointer
    row_weights_stride: int
    blended: Pointer
    blended_length: int
    column_starts: Pointer
    column_weights: Pointer
    groups: int
    pairs: int
    overshoots: bool


class Target(NamedTuple):
    """Where finished rows go. `affine` is three scales, then three shifts."""

    pixels: Pointer
    planar: bool
    affine: tuple[float, ...]


@njit(error_model="numpy")
def canvas_size(window: Any, steps: Any) -> tuple[int, int]:
    """The slots of a canvas for this image, and the elements of each of a row's planes."""
    slots = 1
    for step in steps:
        slots += 2 * (step == Step.SHARPNESS.value)
    for step in steps:
        if step == Step.CONTRAST.value:
            slots += window[ROWS, SIZE]
            break
    return slots, (window[COLUMNS, SIZE] + LANES - 1) // LANES * LANES


@njit(error_model="numpy")
def render_image(
    pixels: Pointer, extents: Any, window: Any, flips: Any, bicubic: bool, steps: Any, amounts: Any, target: Target,
    scratch: Any,
) -> None:  # fmt: skip
    """Run one pass. `scratch` has room for the canvas, a spare row, and eight vectors of margins."""
    slots, pitch = canvas_size(window, steps)
    aligned = pointer_to(np.intp(scratch.ctypes.data) // 64 * 64 + 128, scratch)
    canvas = Canvas(advance(aligned, 3 * pitch + 2 * LANES), slots, aligned, window[0, SIZE], window[1, SIZE], pitch)

    copied = _is_copy(window[ROWS], extents[ROWS]) and _is_copy(window[COLUMNS], extents[COLUMNS])
    down = filter_taps(window[ROWS], 0 if copied else canvas.height, extents[ROWS], bicubic)
    across = filter_taps(window[COLUMNS], 0 if copied else canvas.width, extents[COLUMNS], bicubic)
    left, right, starts, weights = pair_columns(across)
    blended = np.zeros(3 * (right - left) + 6 * weights.shape[1] + LANES, np.float32)
    top = 0
    if copied:
        top, left = window[ROWS, START] + window[ROWS, OFFSET], window[COLUMNS, START] + window[COLUMNS, OFFSET]
    stride = 3 * extents[COLUMNS]
    source = Source(
        advance(pixels, top * stride + 3 * left), stride, flips[ROWS], flips[COLUMNS],
        _start_of(down.first), _start_of(down.count), _start_of(down.weights), down.weights.shape[1],
        _start_of(blended), 3 * (right - left),
        _start_of(starts), _start_of(weights), len(starts) // GROUP, weights.shape[1], bicubic,
    )  # fmt: skip
    _sweeps(source, canvas, steps, amounts, target, (down, starts, weights, blended))


@helper
def _sweeps(source: Source, canvas: Canvas, steps: Any, amounts: Any, target: Target, tables: Any) -> None:
    """`tables` is only here to stay alive: Numba frees an array after its last use, whatever points into it."""
    begin = shift = 0
    mean = 0.0
    from_source = True
    while True:
        end = begin if from_source else begin + 1
        while end < len(steps) and steps[end] != Step.CONTRAST.value:
            end += 1
        lag = 0
        for position in range(begin, end):
            lag += steps[position] == Step.SHARPNESS.value
        grey = 0.0
        for newest in range(canvas.height + lag):
            y, slot = newest, newest - shift
            if from_source and y < canvas.height:
                _read_row(source, canvas, y, _row(canvas, slot))
            for position in range(begin, end):
                if steps[position] == Step.SHARPNESS.value:
                    # A row is sharpened once the one below it is in, and lands in the slot above its own.
                    y, slot = y - 1, slot - 2
                if 0 <= y < canvas.height:
                    _apply_step(canvas, y, slot, steps[position], amounts[position], mean)
            if y >= 0 and end < len(steps):
                grey += rows.grey_sum(_row(canvas, slot), canvas.width, canvas.pitch)
            elif y >= 0:
                _write_row(target, canvas, y, _row(canvas, slot))
        if end == len(steps):
            return
        begin, shift, mean, from_source = end, shift + lag, grey / (canvas.height * canvas.width), False


@helper
def _read_row(source: Source, canvas: Canvas, y: int, row: Pointer) -> None:
    if source.flip_rows:
        y = canvas.height - 1 - y
    if not source.groups:
        rows.split(advance(source.corner, y * source.stride), row, canvas.width, canvas.pitch, source.flip_columns)
        return
    first = advance(source.corner, source.first_rows[y] * source.stride)
    weights = advance(source.row_weights, y * source.row_weights_stride)
    blend_down(first, source.stride, weights, source.row_counts[y], source.blended, source.blended_length)
    filter_across(
        source.blended, source.column_starts, source.column_weights, source.groups, source.pairs, canvas.spare
    )
    rows.split(canvas.spare, row, canvas.width, canvas.pitch, source.flip_columns)
    if source.overshoots:
        rows.stretch(row, canvas.pitch, np.float32(1), np.float32(0))


@helper
def _apply_step(canvas: Canvas, y: int, slot: int, step: int, amount: float, mean: float) -> None:
    row, pitch = _row(canvas, slot), canvas.pitch
    if step == Step.BRIGHTNESS.value:
        rows.stretch(row, pitch, amount, np.float32(0))
    elif step == Step.CONTRAST.value:
        rows.stretch(row, pitch, amount, np.float32(mean * (1 - amount)))
    elif step == Step.SATURATION.value:
        rows.saturate(row, pitch, amount)
    elif step == Step.HUE.value:
        rows.turn_hue(row, pitch, amount)
    elif 0 < y < canvas.height - 1:
        rows.sharpen(row, _row(canvas, slot + 1), _row(canvas, slot + 2), canvas.spare, canvas.width, pitch, amount)
    else:
        rows.copy(_row(canvas, slot + 1), row, pitch)


@helper
def _write_row(target: Target, canvas: Canvas, y: int, row: Pointer) -> None:
    width, pitch = canvas.width, canvas.pitch
    if target.planar:
        out = advance(target.pixels, y * width)
        rows.write_planar(row, out, width, pitch, canvas.height * width, target.affine, canvas.spare)
    else:
        rows.write_interleaved(row, advance(target.pixels, 3 * y * width), width, pitch, target.affine, canvas.spare)


@helper
def _row(canvas: Canvas, slot: int) -> Pointer:
    return advance(canvas.first, slot % canvas.slots * 3 * canvas.pitch)


@helper
def _is_copy(window: Any, extent: int) -> bool:
    """True if the axis needs neither resampling nor padding."""
    start, offset, size = window[START], window[OFFSET], window[SIZE]
    inside = offset >= 0 and offset + size <= window[LENGTH] and 0 <= start + offset <= extent - size
    return inside and window[SCALED] == window[LENGTH]


@helper
def _start_of(array: Any) -> Pointer:
    return pointer_to(np.intp(array.ctypes.data), array)
