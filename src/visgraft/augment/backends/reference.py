"""The plain torch backend. It runs on any device, and it defines what every other backend must give."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from visgraft.augment.inputs import Image
from visgraft.augment.params import GREY_WEIGHTS, LENGTH, OFFSET, SCALED, SIZE, START, Params, Pass, Step


def render(images: Sequence[Image], params: Params, out: torch.Tensor) -> None:
    """Apply `params` to each image, in float32, and write the results into `out`."""
    scale, shift = (out.new_tensor(part, dtype=torch.float32)[:, None, None] for part in (params.scale, params.shift))
    for sample, image in enumerate(images):
        # The copy is for NumPy arrays that are read-only or run backwards, which torch cannot share.
        pixels = (torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image).permute(2, 0, 1)
        for one_pass in params.passes:
            pixels = _move(pixels, one_pass, sample)
            for step, amount in zip(one_pass.steps[sample], one_pass.amounts[sample].tolist(), strict=True):
                pixels = _STEPS[step](pixels, amount).clamp(0, 255)
        out[sample] = pixels.round() if out.dtype == torch.uint8 else pixels * scale + shift


def _move(pixels: torch.Tensor, one_pass: Pass, sample: int) -> torch.Tensor:
    window = one_pass.windows[sample].T.tolist()
    pixels = _crop(pixels, window[START], window[LENGTH]).float()
    # One axis at a time, and always the last: torch's antialiased kernel goes wrong down an image one pixel wide.
    for length, scaled in zip(window[LENGTH], window[SCALED], strict=True):
        pixels = pixels.transpose(1, 2)
        if scaled != length:
            size = (pixels.shape[1], scaled)
            pixels = F.interpolate(pixels[None].contiguous(), size, mode=one_pass.interpolation, antialias=True)[0]
    pixels = _crop(pixels.clamp(0, 255), window[OFFSET], window[SIZE])
    return pixels.flip([1 + axis for axis, flipped in enumerate(one_pass.flips[sample]) if flipped])


def _crop(pixels: torch.Tensor, origin: list[int], size: list[int]) -> torch.Tensor:
    """Negative padding cuts, so one call both crops and fills with black."""
    (top, left), (height, width) = origin, size
    return F.pad(pixels, (-left, left + width - pixels.shape[2], -top, top + height - pixels.shape[1]))


def _grey(pixels: torch.Tensor) -> torch.Tensor:
    red, green, blue = pixels
    return red * GREY_WEIGHTS[0] + green * GREY_WEIGHTS[1] + blue * GREY_WEIGHTS[2]


def _blend(pixels: torch.Tensor, other: torch.Tensor, factor: float) -> torch.Tensor:
    return pixels * factor + other * (1 - factor)


def _turn_hue(pixels: torch.Tensor, turn: float) -> torch.Tensor:
    red, green, blue = pixels
    brightest = pixels.amax(dim=0)
    chroma = brightest - pixels.amin(dim=0)
    unit = 1 / chroma.clamp(min=1e-6)
    sixths = torch.where(
        red == brightest,
        (green - blue) * unit,
        torch.where(green == brightest, (blue - red) * unit + 2, (red - green) * unit + 4),
    )
    phases = (sixths + 6 * turn + pixels.new_tensor([5, 3, 1])[:, None, None]) % 6
    return brightest - chroma * torch.minimum(phases, 4 - phases).clamp(0, 1)


def _sharpen(pixels: torch.Tensor, factor: float) -> torch.Tensor:
    """Blend with a 3x3 blur that weighs the middle five times. The outermost pixels stay as they are."""
    if min(pixels.shape[1:]) <= 2:
        return pixels
    inner = pixels[:, 1:-1, 1:-1]
    columns = pixels[:, :-2] + pixels[:, 1:-1] + pixels[:, 2:]
    blurred = (columns[:, :, :-2] + columns[:, :, 1:-1] + columns[:, :, 2:] + 4 * inner) / 13
    result = pixels.clone()
    result[:, 1:-1, 1:-1] = _blend(inner, blurred, factor)
    return result


_STEPS = {
    Step.BRIGHTNESS: lambda pixels, factor: pixels * factor,
    Step.CONTRAST: lambda pixels, factor: _blend(pixels, _grey(pixels).mean(), factor),
    Step.SATURATION: lambda pixels, factor: _blend(pixels, _grey(pixels), factor),
    Step.HUE: _turn_hue,
    Step.SHARPNESS: _sharpen,
}
