"""The Triton backend: one kernel for the flips, the last steps and the scaling. The torch backend does the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from visgraft.augment.backends import reference
from visgraft.augment.backends.reference.upload import upload
from visgraft.augment.backends.triton_pass.colours import KIND, ROW, TURN
from visgraft.augment.backends.triton_pass.kernel import FLIPS, SCALE, SHIFT, STRIP, photometric_pass
from visgraft.augment.inputs import Image, sizes_of
from visgraft.augment.params import Integers, Pass, Scaling
from visgraft.augment.steps import ARGUMENTS, MAX_CHANNELS, NOISE_SEED, Step

_IS_COVERED = np.isin(
    np.arange(max(Step) + 1),
    [
        Step.NONE, Step.BRIGHTNESS, Step.CONTRAST, Step.SATURATION, Step.HUE, Step.SHARPNESS, Step.SOLARIZE,
        Step.POSTERIZE, Step.ERASE,
    ],
)  # fmt: skip
# Offsets within an image are 32-bit.
_MOST_VALUES = 2**30
_FEWEST_COLUMNS, _MOST_COLUMNS, _COLUMNS_OF_A_WARP = 32, 256, 128


def render(images: Sequence[Image], passes: Sequence[Pass], scaling: Scaling, out: torch.Tensor) -> None:
    """Apply the passes. What the torch backend does first reaches the kernel unrounded, as float32."""
    *earlier, last = passes
    count, channels, height, width = out.shape
    cut = _first_covered(last.steps)
    is_whole = not earlier and not cut and last.keeps_frame(sizes_of(images)).all()
    fits = (last.sizes == (height, width)).all() and channels * height * width <= _MOST_VALUES
    if not fits or not (is_whole or last.steps[:, cut:].any()):
        reference.render(images, passes, scaling, out)
    elif is_whole:
        batch = images if isinstance(images, torch.Tensor) else torch.stack([_tensor(image) for image in images])
        _launch(batch.contiguous(), last, scaling, out)
    else:
        between = out.new_empty(count, height, width, channels, dtype=torch.float32)
        head = replace(last, steps=last.steps[:, :cut], arguments=last.arguments[:, :cut])
        reference.render(images, [*earlier, head], Scaling(), between.permute(0, 3, 1, 2))
        tail = replace(Pass.identity(last.sizes), steps=last.steps[:, cut:], arguments=last.arguments[:, cut:])
        _launch(between, tail, scaling, out)


def _first_covered(steps: Integers) -> int:
    """The position from which the kernel knows every step, and no image is sharpened twice."""
    sharpenings_left = (steps == Step.SHARPNESS)[:, ::-1].cumsum(axis=1)[:, ::-1]
    blocked = np.flatnonzero((~_IS_COVERED[steps] | (sharpenings_left > 1)).any(axis=0))
    return int(blocked[-1]) + 1 if len(blocked) else 0


def _tensor(image: Image) -> torch.Tensor:
    return torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image


def _table(one_pass: Pass, scaling: Scaling) -> NDArray[np.float32]:
    """All that the kernel needs to know, as (count, 1 + steps, ROW), so that it is uploaded at once."""
    count, slots = one_pass.steps.shape
    table = np.zeros((count, 1 + slots, ROW.value), np.float32)
    header, rows = table[:, 0], table[:, 1:]
    header[:, FLIPS.value : FLIPS.value + 2] = one_pass.flips
    header[:, SCALE.value : SCALE.value + MAX_CHANNELS] = scaling.scale
    header[:, SHIFT.value : SHIFT.value + MAX_CHANNELS] = scaling.shift
    rows[:, :, :ARGUMENTS] = one_pass.arguments
    rows[:, :, KIND.value] = one_pass.steps
    rows[:, :, TURN.value] = (one_pass.steps == Step.CONTRAST).cumsum(axis=1) - 1
    # A float32 cannot hold a seed's value, but it can carry its bits.
    rows.view(np.int32)[:, :, NOISE_SEED] = one_pass.arguments[:, :, NOISE_SEED]
    return table


def _launch(source: torch.Tensor, one_pass: Pass, scaling: Scaling, out: torch.Tensor) -> None:
    count, height, width, channels = source.shape
    columns = min(max(triton.next_power_of_2(width), _FEWEST_COLUMNS), _MOST_COLUMNS)
    tiles = triton.cdiv(height, STRIP.value) * triton.cdiv(width, columns)
    turns = int((one_pass.steps == Step.CONTRAST).sum(axis=1).max())
    table = upload(_table(one_pass, scaling), out.device)
    means = table.new_empty(count, max(turns, 1))

    def run(target: torch.Tensor, turn: int) -> None:
        photometric_pass[(count * tiles,)](
            source, table, means, target, height, width, one_pass.steps.shape[1], means.shape[1], turn, *out.stride(),
            CHANNELS=channels, COLUMNS=columns, MEASURE=turn < turns, num_warps=max(columns // _COLUMNS_OF_A_WARP, 1),
        )  # fmt: skip

    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(out):
        for turn in range(turns):
            # Atomic additions would come in any order, and so give another mean in each run.
            shares = table.new_empty(count, tiles)
            run(shares, turn)
            means[:, turn] = shares.sum(dim=1)
        run(out, turns)
