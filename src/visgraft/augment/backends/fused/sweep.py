"""One pass over one image: rows stream from the source, through the steps, into the output.

Usually the rows live in a ring of three, since only sharpness looks at a neighbour. A step that needs the whole image,
such as contrast, ends one sweep down the rows and begins the next; then all rows are kept, and kept twice if a step
moves pixels from one row to another.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from visgraft.augment.backends.fused import rows, whole
from visgraft.augment.backends.fused.canvas import Shape, Target, copy, split, write_row
from visgraft.augment.backends.fused.resample import (
    GROUP,
    blend_down,
    filter_across,
    filter_taps,
    overshoots,
    pack_columns,
)
from visgraft.augment.backends.fused.simd import LANES, Pointer, advance, helper, pointer_to, prefetch, start_of
from visgraft.augment.params import COLUMNS, LENGTH, OFFSET, ROWS, SCALED, SIZE, START
from visgraft.augment.steps import AMOUNT, ARGUMENTS, Step

# Room before and after the spare row, for loads that reach past it and for the mirrored ends of the widest blur.
_MARGIN = whole.TABLE_SIZE + 2 * LANES
_ROWS_AHEAD = 2


class Workspace(NamedTuple):
    """Scratch memory. Each sharpness moves the rows up a slot, so they start `lag` slots down."""

    table: Pointer
    counts: Pointer
    spare: Pointer
    slots: Pointer
    other_slots: Pointer
    slot_count: int
    lag: int


class Source(NamedTuple):
    """An image, and how output rows come from it. With no `groups` they are copied, and the tables are unused."""

    corner: int
    is_bytes: bool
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
    vectors: int
    clamps: bool


@helper
def plan(window: Any, channels: int, steps: Any) -> tuple[Shape, int, int, int]:
    """The output's shape, its lag, its slots, and the float32 elements of scratch memory that it needs."""
    height, width = window[ROWS, SIZE], window[COLUMNS, SIZE]
    shape = Shape(height, width, (width + LANES - 1) // LANES * LANES, channels, min(channels, 3))
    lag, keeps_all, copies = 0, False, 1
    for position in range(len(steps)):
        lag += steps[position] == Step.SHARPNESS.value
        keeps_all |= whole.needs_whole_image(steps[position])
        copies = 2 if whole.moves_pixels(steps[position]) else copies
    slots = height + lag if keeps_all else 2 * lag + 1
    return shape, lag, slots, whole.TABLE_SIZE + 3 * _MARGIN + (copies * slots + 1) * channels * shape.pitch


# Each level of calls compiles all below it once more, so this one is inlined.
@njit(inline="always")
def set_up(
    address: int, is_bytes: bool, extents: Any, channels: int, window: Any, flips: Any, kind: int, steps: Any,
    scratch: Any, counts: Any,
) -> tuple[Source, Shape, Workspace, Any]:  # fmt: skip
    """For one pass on the contiguous HWC image at `address`, which holds uint8 or float32.

    The last result has the tables that the source points into, which must stay alive as long.
    """
    shape, lag, slots, _ = plan(window, channels, steps)
    table = pointer_to((np.intp(scratch.ctypes.data) + 63) // 64 * 64, np.float32)
    spare = advance(table, whole.TABLE_SIZE + _MARGIN)
    first = advance(spare, channels * shape.pitch + _MARGIN)
    space = Workspace(table, start_of(counts), spare, first, advance(first, slots * channels * shape.pitch), slots, lag)

    copied = _is_copy(window[ROWS], extents[ROWS]) and _is_copy(window[COLUMNS], extents[COLUMNS])
    down = filter_taps(window[ROWS], 0 if copied else shape.height, extents[ROWS], kind)
    across = filter_taps(window[COLUMNS], 0 if copied else shape.width, extents[COLUMNS], kind)
    left, right, starts, weights = pack_columns(across, channels)
    blended = np.zeros(channels * (right - left) + LANES * (weights.shape[1] + 1), np.float32)
    top = 0
    if copied:
        top, left = window[ROWS, START] + window[ROWS, OFFSET], window[COLUMNS, START] + window[COLUMNS, OFFSET]
    stride = channels * extents[COLUMNS]
    is_resampled = window[ROWS, LENGTH] != window[ROWS, SCALED] or window[COLUMNS, LENGTH] != window[COLUMNS, SCALED]
    source = Source(
        address + (top * stride + channels * left) * (1 if is_bytes else 4), is_bytes, stride,
        flips[ROWS], flips[COLUMNS],
        start_of(down.first), start_of(down.count), start_of(down.weights), down.weights.shape[1],
        start_of(blended), channels * (right - left),
        start_of(starts), start_of(weights), len(starts) // GROUP, weights.shape[1], is_resampled and overshoots(kind),
    )  # fmt: skip
    return source, shape, space, (down, starts, weights, blended)


@njit(inline="always")
def plain_sweep(source: Source, shape: Shape, space: Workspace, target: Target, tables: Any) -> None:
    """What `sweeps` comes to without steps."""
    for y in range(shape.height):
        _read_row(source, shape, y, space.slots, space.spare)
        write_row(space.slots, y, shape, target, space.spare)
    _hold(tables)


@helper
def _hold(tables: Any) -> None:
    """A use of `tables`, after which Numba may free them."""


@helper
def sweeps(
    source: Source, shape: Shape, space: Workspace, steps: Any, arguments: Pointer, target: Target, tables: Any
) -> None:
    """`tables` is only here to stay alive while `source` points into it."""
    slots, others, size = space.slots, space.other_slots, shape.channels * shape.pitch
    # The step that opens the sweep, which is -1 for reading the source; and the slot of the image's first row.
    opener, top = -1, space.lag
    while True:
        end, lag = opener + 1, 0
        while end < len(steps) and not whole.needs_whole_image(steps[end]):
            lag += steps[end] == Step.SHARPNESS.value
            end += 1
        image, own = advance(slots, top * size), advance(arguments, opener * ARGUMENTS)
        if opener >= 0:
            whole.prepare(steps[opener], own, image, shape, space.table, space.counts)
            if whole.moves_pixels(steps[opener]):
                slots, others = others, slots
        for newest in range(shape.height + lag):
            y, slot = newest, newest + top
            row = _row(slots, slot, space, size)
            if y < shape.height and opener < 0:
                _read_row(source, shape, y, row, space.spare)
            elif y < shape.height:
                whole.make_row(steps[opener], own, image, y, row, shape, space.table, space.spare)
            for position in range(opener + 1, end):
                step, given = steps[position], advance(arguments, position * ARGUMENTS)
                if step == Step.SHARPNESS.value:
                    # A row is sharpened once the one below it is in, and lands in the slot above its own.
                    y, slot, below = y - 1, slot - 2, row
                    row = _row(slots, slot, space, size)
                    if 0 <= y < shape.height:
                        _sharpen(row, _row(slots, slot + 1, space, size), below, y, shape, given[AMOUNT])
                elif 0 <= y < shape.height:
                    _apply_step(step, given, row, y, shape)
            if y >= 0 and end == len(steps):
                write_row(row, y, shape, target, space.spare)
        if end == len(steps):
            return
        opener, top = end, top - lag


@helper
def _read_row(source: Source, shape: Shape, y: int, row: Pointer, spare: Pointer) -> None:
    if source.flip_rows:
        y = shape.height - 1 - y
    first = (source.first_rows[y] if source.groups else y) * source.stride
    as_bytes = advance(pointer_to(source.corner, np.uint8), first)
    as_floats = advance(pointer_to(source.corner, np.float32), first)
    if source.groups:
        weights, count = advance(source.row_weights, y * source.row_weights_stride), source.row_counts[y]
        if source.is_bytes:
            blend_down(as_bytes, source.stride, weights, count, source.blended, source.blended_length)
        else:
            blend_down(as_floats, source.stride, weights, count, source.blended, source.blended_length)
        starts, weights = source.column_starts, source.column_weights
        filter_across(source.blended, starts, weights, source.groups, source.vectors, shape.channels, spare)
    if source.is_bytes and not source.groups:
        # The processor's own prefetching does not follow rows that go upwards.
        ahead = source.corner + first + _ROWS_AHEAD * (-source.stride if source.flip_rows else source.stride)
        for offset in range(0, shape.channels * shape.width, 64):
            prefetch(ahead + offset)
        split(as_bytes, row, shape, source.flip_columns)
    else:
        split(spare if source.groups else as_floats, row, shape, source.flip_columns)
    if source.clamps:
        rows.stretch(row, shape.channels * shape.pitch, np.float32(1), np.float32(0))


@helper
def _apply_step(step: int, arguments: Pointer, row: Pointer, y: int, shape: Shape) -> None:
    amount, count = np.float32(arguments[AMOUNT]), shape.colours * shape.pitch
    if step == Step.BRIGHTNESS.value:
        rows.stretch(row, count, amount, np.float32(0))
    elif step == Step.SOLARIZE.value:
        rows.solarize(row, count, amount)
    elif step == Step.POSTERIZE.value:
        rows.posterize(row, count, amount)
    elif step == Step.ERASE.value:
        rows.erase(row, y, shape, arguments)
    elif step == Step.SATURATION.value and shape.colours == 3:
        rows.saturate(row, shape.pitch, amount)
    elif step == Step.HUE.value and shape.colours == 3:
        rows.turn_hue(row, shape.pitch, amount)


@helper
def _sharpen(above: Pointer, middle: Pointer, below: Pointer, y: int, shape: Shape, factor: float) -> None:
    if 0 < y < shape.height - 1:
        rows.sharpen(above, middle, below, shape, factor)
    else:
        copy(middle, above, 0, shape.channels * shape.pitch)


@helper
def _row(slots: Pointer, slot: int, space: Workspace, size: int) -> Pointer:
    return advance(slots, slot % space.slot_count * size)


@helper
def _is_copy(window: Any, extent: int) -> bool:
    """True if the axis needs neither resampling nor padding."""
    start, offset, size = window[START], window[OFFSET], window[SIZE]
    inside = offset >= 0 and offset + size <= window[LENGTH] and 0 <= start + offset <= extent - size
    return inside and window[SCALED] == window[LENGTH]
