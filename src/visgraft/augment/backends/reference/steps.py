"""Each step in plain torch, on a float32 NCHW batch whose images have their own arguments."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from visgraft.augment.backends.reference.geometry import warp
from visgraft.augment.backends.reference.upload import upload
from visgraft.augment.params import Floats, Integers
from visgraft.augment.steps import (
    AMOUNT,
    BOX,
    FILL,
    GREY_WEIGHTS,
    NOISE,
    NOISE_MEAN,
    NOISE_SEED,
    NOISE_STD,
    RADIUS,
    TO_LEVEL,
    Step,
)


def apply_steps(batch: Tensor, steps: Integers, arguments: Floats) -> Tensor:
    """Change `batch` in place. At each position, the images that have the same step there take it together."""
    for position in range(steps.shape[1]):
        for step in np.unique(steps[:, position]).tolist():
            if step == Step.NONE:
                continue
            takers = np.flatnonzero(steps[:, position] == step)
            chosen = slice(None) if len(takers) == len(batch) else upload(takers, batch.device)
            own = arguments[takers, position]
            if step in (Step.WARP, Step.ERASE):
                batch[chosen] = (warp if step == Step.WARP else _erase)(batch[chosen], own)
            else:
                batch[chosen, :3] = _COLOUR_STEPS[step](batch[chosen, :3], own).clamp(0, 255)
    return batch


def _column(batch: Tensor, arguments: Floats, first: int, count: int = 1) -> Tensor:
    """Some of each image's arguments, shaped to act on its channels."""
    return upload(arguments[:, first : first + count, None, None], batch.device, torch.float32)


def _blend(batch: Tensor, other: Tensor | float, arguments: Floats) -> Tensor:
    factor = _column(batch, arguments, AMOUNT)
    return batch * factor + other * (1 - factor)


def _grey(batch: Tensor) -> Tensor:
    if batch.shape[1] == 1:
        return batch
    red, green, blue = batch.split(1, dim=1)
    return red * GREY_WEIGHTS[0] + green * GREY_WEIGHTS[1] + blue * GREY_WEIGHTS[2]


def _levels(batch: Tensor) -> Tensor:
    return (batch + TO_LEVEL).floor().clamp(0, 255)


def _turn_hue(batch: Tensor, arguments: Floats) -> Tensor:
    if batch.shape[1] == 1:
        return batch
    red, green, blue = batch.split(1, dim=1)
    brightest = batch.amax(dim=1, keepdim=True)
    chroma = brightest - batch.amin(dim=1, keepdim=True)
    unit = 1 / chroma.clamp(min=1e-6)
    sixths = torch.where(
        red == brightest,
        (green - blue) * unit,
        torch.where(green == brightest, (blue - red) * unit + 2, (red - green) * unit + 4),
    )
    starts = torch.arange(5, 0, -2, device=batch.device)[:, None, None]
    phases = (sixths + 6 * _column(batch, arguments, AMOUNT) + starts) % 6
    return brightest - chroma * torch.minimum(phases, 4 - phases).clamp(0, 1)


def _sharpen(batch: Tensor, arguments: Floats) -> Tensor:
    """Blend with a 3x3 blur that weighs the middle five times. The outermost pixels stay as they are."""
    if min(batch.shape[2:]) <= 2:
        return batch
    inner = batch[..., 1:-1, 1:-1]
    columns = batch[:, :, :-2] + batch[:, :, 1:-1] + batch[:, :, 2:]
    blurred = (columns[..., :-2] + columns[..., 1:-1] + columns[..., 2:] + 4 * inner) / 13
    result = batch.clone()
    result[..., 1:-1, 1:-1] = _blend(inner, blurred, arguments)
    return result


def _solarize(batch: Tensor, arguments: Floats) -> Tensor:
    return torch.where(_levels(batch) >= _column(batch, arguments, AMOUNT), 255 - batch, batch)


def _posterize(batch: Tensor, arguments: Floats) -> Tensor:
    band = _column(batch, arguments, AMOUNT)
    return (_levels(batch) / band).floor() * band


def _autocontrast(batch: Tensor, arguments: Floats) -> Tensor:
    darkest = batch.amin(dim=(2, 3), keepdim=True)
    span = batch.amax(dim=(2, 3), keepdim=True) - darkest
    return torch.where(span > TO_LEVEL, (batch - darkest) * (255 / span), batch)


def _equalize(batch: Tensor, arguments: Floats) -> Tensor:
    """Pillow's rule: the levels below the brightest one share 255 equal parts."""
    levels = _levels(batch).long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, torch.ones_like(levels))
    part = (levels.shape[2] - counts.gather(2, levels.amax(dim=2, keepdim=True))) // 255
    table = (counts.cumsum(dim=2) - counts + part // 2) // part.clamp(min=1)
    return torch.where(part > 0, table.gather(2, levels), levels).view(batch.shape).float()


def _blur(batch: Tensor, arguments: Floats) -> Tensor:
    reach = int(arguments[:, RADIUS].max())
    offsets = np.arange(-reach, reach + 1)
    bells = np.exp(-0.5 * (offsets / arguments[:, AMOUNT, None]) ** 2) * (abs(offsets) <= arguments[:, RADIUS, None])
    weights = _column(batch, bells / bells.sum(axis=1, keepdims=True), 0, len(offsets))
    for axis in (2, 3):
        length = batch.shape[axis]
        mirrored = np.pad(np.arange(length), reach, mode="reflect")
        padded = batch.index_select(axis, upload(mirrored, batch.device))
        batch = torch.zeros_like(batch)
        for tap in range(len(offsets)):
            batch += padded.narrow(axis, tap, length) * weights[:, tap, None]
    return batch


def _erase(batch: Tensor, arguments: Floats) -> Tensor:
    channels, height, width = batch.shape[1:]
    top, left, bottom, right = _column(batch, arguments, BOX, 4).split(1, dim=1)
    rows, columns = torch.arange(height, device=batch.device)[:, None], torch.arange(width, device=batch.device)
    fill = _column(batch, arguments, FILL, channels)
    if arguments[:, NOISE].any():
        seeds = upload(arguments[:, NOISE_SEED, None], batch.device, torch.int64)
        noise = _noise(seeds + torch.arange(batch[0].numel(), device=batch.device))
        fill = fill + noise.view(batch.shape) * _column(batch, arguments, NOISE, channels)
    return torch.where((rows >= top) & (rows < bottom) & (columns >= left) & (columns < right), fill, batch)


def _noise(counters: Tensor) -> Tensor:
    bits = counters & 0xFFFFFFFF
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    total = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24)
    return (total - NOISE_MEAN) / NOISE_STD


_COLOUR_STEPS: dict[int, Callable[[Tensor, Floats], Tensor]] = {
    Step.BRIGHTNESS: lambda batch, arguments: _blend(batch, 0.0, arguments),
    Step.CONTRAST: lambda batch, arguments: _blend(batch, _grey(batch).mean(dim=(2, 3), keepdim=True), arguments),
    Step.SATURATION: lambda batch, arguments: _blend(batch, _grey(batch), arguments),
    Step.HUE: _turn_hue,
    Step.SHARPNESS: _sharpen,
    Step.SOLARIZE: _solarize,
    Step.POSTERIZE: _posterize,
    Step.AUTOCONTRAST: _autocontrast,
    Step.EQUALIZE: _equalize,
    Step.BLUR: _blur,
}
