"""Cropping, resampling, flipping and warping in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from visgraft.augment.backends.reference.upload import upload
from visgraft.augment.params import LENGTH, OFFSET, SCALED, SIZE, START, Flags, Floats, Integers
from visgraft.augment.steps import BILINEAR, FILL, MATRIX, WARP_BITS, Filter

_MODES = {
    Filter.BILINEAR: ("bilinear", True),
    Filter.BICUBIC: ("bicubic", True),
    Filter.PLAIN_BILINEAR: ("bilinear", False),
    Filter.PLAIN_BICUBIC: ("bicubic", False),
}


def reframe(pixels: Tensor, axes: Integers, kind: Filter) -> Tensor:
    """Crop, resample and crop one CHW image."""
    window = axes.T.tolist()
    pixels = _crop(pixels, window[START], window[LENGTH])
    if window[SCALED] != window[LENGTH]:
        pixels = pixels.float()
        # One axis at a time, always the last: torch's antialiased kernel goes wrong down an image one pixel wide.
        for scaled in window[SCALED]:
            pixels = _resample_last_axis(pixels.transpose(1, 2).contiguous(), scaled, kind)
        if kind in (Filter.BICUBIC, Filter.PLAIN_BICUBIC):
            pixels = pixels.clamp(0, 255)
    return _crop(pixels, window[OFFSET], window[SIZE])


def flip(batch: Tensor, flips: Flags) -> Tensor:
    for axis in range(2):
        if flips[:, axis].any():
            flipped = upload(flips[:, axis], batch.device)
            batch = torch.where(flipped[:, None, None, None], batch.flip(2 + axis), batch)
    return batch


def warp(batch: Tensor, arguments: Floats) -> Tensor:
    count, channels, height, width = batch.shape
    device, one = batch.device, 1 << WARP_BITS
    matrices = upload(arguments[:, MATRIX : MATRIX + 6] * one, device, torch.int64).view(count, 2, 3, 1, 1)
    fill = upload(arguments[:, FILL : FILL + channels, None, None], device, torch.float32)
    blends = upload(arguments[:, BILINEAR, None, None, None], device, torch.int64)
    columns, rows = torch.arange(width, device=device), torch.arange(height, device=device)[:, None]
    # Blending starts from the pixel whose centre lies before the point; without it, all weight is on one pixel.
    points = matrices[:, :, 0] * columns + matrices[:, :, 1] * rows + matrices[:, :, 2] - blends * (one // 2)
    (left, top), (across, down) = (points >> WARP_BITS).unbind(1), ((points % one) * blends / one).split(1, dim=1)

    def at(y: Tensor, x: Tensor) -> Tensor:
        places = (y.clamp(0, height - 1) * width + x.clamp(0, width - 1)).view(count, 1, -1).expand(-1, channels, -1)
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return torch.where(inside[:, None], batch.flatten(2).gather(2, places).view(batch.shape), fill)

    if not arguments[:, BILINEAR].any():
        return at(top, left)
    upper, lower = (at(y, left).lerp(at(y, left + 1), across) for y in (top, top + 1))
    return upper.lerp(lower, down)


def _crop(pixels: Tensor, origin: list[int], size: list[int]) -> Tensor:
    """Whatever lies outside the image is black."""
    (top, left), (height, width) = origin, size
    inside = pixels[:, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if list(inside.shape[1:]) == size:
        return inside
    cropped = pixels.new_zeros(len(pixels), height, width)
    top, left = max(-top, 0), max(-left, 0)
    cropped[:, top : top + inside.shape[1], left : left + inside.shape[2]] = inside
    return cropped


def _resample_last_axis(pixels: Tensor, scaled: int, kind: Filter) -> Tensor:
    length = pixels.shape[2]
    if scaled == length:
        return pixels
    if kind in _MODES:
        mode, antialias = _MODES[kind]
        return F.interpolate(pixels[None], (pixels.shape[1], scaled), mode=mode, antialias=antialias)[0]
    outputs = torch.arange(scaled, device=pixels.device)
    if kind != Filter.AREA:
        return pixels[:, :, (2 * outputs + (kind == Filter.NEAREST_EXACT)) * length // (2 * scaled)]
    # In units of 1 / scaled, every pixel's edges are whole numbers.
    sources = (outputs * length // scaled)[:, None] + torch.arange(length // scaled + 2, device=pixels.device)
    begins, ends = (outputs * length)[:, None], ((outputs + 1) * length)[:, None]
    overlaps = (torch.minimum((sources + 1) * scaled, ends) - torch.maximum(sources * scaled, begins)).clamp(min=0)
    return (pixels[:, :, sources.clamp(max=length - 1)] * (overlaps / length)).sum(dim=3)
