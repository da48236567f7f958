"""Which input sizes a model can take, found by building it and running it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import product

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from visgraft.models.blueprint import Blueprint
from visgraft.models.channels import input_channels
from visgraft.models.providers import construct
from visgraft.models.trial import run_without_effect
from visgraft.weights.adapting.positions import MOST_LEADING_TOKENS, stated_grid
from visgraft.weights.matching.words import words

Size = tuple[int, int]

USUAL_STRIDE = 32
# A smaller window is a convolutional stem, and says nothing of the strides after it.
_SMALLEST_PATCH = 8


def size_multiple(module: nn.Module, size: Size) -> int:
    """What the sides of an input near `size` should be multiples of.

    A patch embedding drops what is left over, and with it an edge of the picture. Other models pad, so for a small
    input less than their stride will do.
    """
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is not None and first.kernel_size == first.stride and min(first.stride) >= _SMALLEST_PATCH:
        return math.lcm(*first.stride)
    return min(USUAL_STRIDE, 2 ** max(math.floor(math.log2(math.sqrt(math.prod(size)) / 4)), 0))


def nearest_sizes(pixels: float, aspect: float, multiple: int) -> list[Size]:
    """The sizes in those multiples around `pixels` and `aspect`, which is width over height. The nearest is first."""

    def around(side: float) -> set[int]:
        return {multiple * max(rounded(side / multiple), 1) for rounded in (math.floor, math.ceil)}

    def distance(size: Size) -> float:
        return math.hypot(math.log(size[0] * size[1] / pixels), math.log(size[1] / size[0] / aspect))

    height = math.sqrt(pixels / aspect)
    return sorted(sorted((h, w) for h in around(height) for w in around(height * aspect)), key=distance)


def size_of_shape(blueprint: Blueprint, square: Size, aspect: float) -> Size:
    """A size of about that shape and as many pixels as `square`, or `square` if the model and its weights need it."""
    # The model that trains must get the same draws as when its size is given.
    with torch.random.fork_rng(devices=[]):
        module = _blank_model(blueprint, square)
        channels, multiple, shapes = input_channels(module, square), size_multiple(module, square), _shapes(module)
        del module
        for step in (multiple, 2 * multiple, 4 * multiple):
            height, width = nearest_sizes(math.prod(square), aspect, step)[0]
            # With as many pixels as the square, a layer that has weights for each place fits by chance.
            sizes = [(height, width), (height, width + step)]
            if height != width and all(_takes(blueprint, size, channels, shapes) for size in sizes):
                return height, width
    return square


def nearest_taken(blueprint: Blueprint, wanted: Size) -> Size:
    """The size near `wanted` that the model's maps cover exactly, or its own if it or its weights take no other."""
    own = tuple(blueprint.preprocessing.get("size") or (224, 224))
    with torch.random.fork_rng(devices=[]):
        module = _blank_model(blueprint, own := (own[0], own[1]))
        channels, multiple, shapes = input_channels(module, own), size_multiple(module, (224, 224)), _shapes(module)
        del module
        side = round(math.sqrt(math.prod(wanted)))
        # Windows of 7 or 8 cells must divide the maps of some models, and others take only squares.
        for sides, step in product((wanted, (side, side)), (multiple, 2 * multiple, 7 * multiple, 8 * multiple)):
            height, width = (max(round(each / step), 1) * step for each in sides)
            if _takes(blueprint, (height, width), channels, shapes):
                return height, width
    return own


def _takes(blueprint: Blueprint, size: Size, channels: int, shapes: Mapping[str, torch.Size]) -> bool:
    try:
        module = _blank_model(blueprint, size)
        run_without_effect(module, torch.zeros(1, channels, *size))
    except Exception:  # A model refuses a size with errors of every kind, assertions included.
        return False
    return blueprint.weights is None or _shapes(module) == shapes


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    """Of all parameters but the tables of positions, which loading resamples."""
    grid = stated_grid(module)
    return {
        name: parameter.shape
        for name, parameter in module.named_parameters()
        if not nn.parameter.is_lazy(parameter) and not _is_resampled(name, parameter, grid)
    }


def _is_resampled(name: str, parameter: Tensor, grid: Size | None) -> bool:
    """A row for each of the grid's places, and for a few tokens."""
    if grid is None or parameter.squeeze().ndim != 2 or parameter.ndim > 3:
        return False
    said = words(name.split(".")[-1:])
    return (
        {"pos", "embed"} <= said
        and "relative" not in said
        and 0 <= parameter.shape[-2] - math.prod(grid) <= MOST_LEADING_TOKENS
    )


def _blank_model(blueprint: Blueprint, size: Size) -> nn.Module:
    with _ZerosForDraws():
        return construct(blueprint.name, blueprint.options | {"image_size": list(size)})


class _ZerosForDraws(TorchFunctionMode):
    """Drawing the weights is most of the time that building a model takes."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        tensor = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(tensor, Tensor) and re.fullmatch(r"\w*(uniform|normal)_", getattr(func, "__name__", "")):
            tensor.detach().zero_()
            return tensor
        return func(*args, **(kwargs or {}))
