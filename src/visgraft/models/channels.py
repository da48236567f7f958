"""How many channels a model takes, and a normalisation for that many, and the rounding of layers' widths."""

from dataclasses import replace
from itertools import cycle, islice
from statistics import fmean

import timm.layers
import torch
from torch import nn

from visgraft.core.errors import ModelError
from visgraft.models.spec import Preprocessing
from visgraft.models.trial import run_without_effect


def input_channels(module: nn.Module, size: tuple[int, int]) -> int:
    """The channels of the images that `module` takes, at the (height, width) `size`: 3 unless it shows otherwise."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    stated = None if first is None else first.in_channels
    likely = 1 if stated == 1 else 3
    # A trial would fix the shapes of lazy layers, and draw their weights.
    if stated == 3 or any(map(nn.parameter.is_lazy, module.parameters())):
        return likely
    # The first convolution alone cannot tell: a model may fold pixels into channels, or make grey, before it.
    fitting = (channels for channels in dict.fromkeys([3, 1, stated or 3]) if _runs(module, (channels, *size)))
    # If none runs, the size is at fault, and the caller's own trial will say so.
    return next(fitting, likely)


def with_channels(preprocessing: Preprocessing, channels: int) -> Preprocessing:
    """With one `mean` and `std` for each of `channels`."""
    if channels == len(preprocessing.mean):
        return preprocessing
    mean, std = (
        (fmean(values),) if channels == 1 else tuple(islice(cycle(values), channels))
        for values in (preprocessing.mean, preprocessing.std)
    )
    return replace(preprocessing, mean=mean, std=std)


def _runs(module: nn.Module, shape: tuple[int, int, int]) -> bool:
    like = next((each for each in module.parameters() if each.is_floating_point()), torch.empty(0))
    try:
        with torch.random.fork_rng(devices=[]):
            run_without_effect(module, torch.zeros(1, *shape, dtype=like.dtype, device=like.device))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A model refuses an input with errors of every kind, assertions included.
        return False
    return True


def make_divisible(value: float, divisor: int = 8, minimum: int | None = None) -> int:
    """The multiple of `divisor` nearest to `value`, but never over 10% below it, nor below `minimum` (or `divisor`).

    It is MobileNet's rounding, which pretrained widths depend on: 36 gives 40, 35 gives 32, and 11 gives 16.
    """
    if divisor < 1:
        raise ModelError(f"make_divisible needs a divisor of 1 or more, not {divisor}.")
    return timm.layers.make_divisible(value, divisor, minimum)
