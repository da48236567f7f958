"""Which places of an image speak for a model's answer."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.core.errors import ModelError
from visgraft.models.pooling import has_channels_last, spaced_stages
from visgraft.models.stages import stage_layers

# Single pixels are too noisy to show, so their map is averaged into this many cells a side.
_CELLS = 14
_MOST_EXTRA_TOKENS = 16
_LARGEST_STRIDE = 64


def saliency(model: nn.Module, images: Tensor, answer: Callable[[Tensor], Tensor], *, both_ways: bool) -> Tensor:
    """(images, height, width) from 0 to 1, on the CPU. `answer` runs `model`, and gives a number for each image.

    A place counts by its gradient times what sets its features apart from the image's mean, over the later stages.
    With `both_ways`, it also counts if it lowers the answer.
    """
    size, images = (images.shape[2], images.shape[3]), images.detach().requires_grad_()
    taps: list[tuple[nn.Module, Tensor]] = []

    def tap(layer: nn.Module, _: object, output: object) -> None:
        values = output[0] if isinstance(output, tuple | list) else output
        if isinstance(values, Tensor) and values.requires_grad and values.ndim in (3, 4) and len(values) == len(images):
            taps.append((layer, values))

    with torch.enable_grad(), ExitStack() as hooks:
        for layer in _later_stages(model):
            hooks.enter_context(layer.register_forward_hook(tap))
        total = answer(images.clone()).sum()
        mapped = [(layer, each) for layer, each in taps if _as_maps(layer, each, size) is not None] or [(model, images)]
        gradients = torch.autograd.grad(total, [each for _, each in mapped], allow_unused=True)
    heat = torch.zeros(len(images), 1, *size)
    for (layer, values), gradient in zip(mapped, gradients, strict=True):
        if gradient is None:
            continue
        maps, slopes = (each if values is images else _as_maps(layer, each, size) for each in (values, gradient))
        assert maps is not None and slopes is not None
        maps, slopes = maps.detach().float().cpu(), slopes.float().cpu()
        effects = ((maps - maps.mean(dim=(2, 3), keepdim=True)) * slopes).sum(dim=1, keepdim=True)
        effects = effects.abs() if both_ways else effects.relu()
        effects = F.adaptive_avg_pool2d(effects, (min(effects.shape[2], _CELLS), min(effects.shape[3], _CELLS)))
        heat += F.interpolate(_over(effects, effects.mean(dim=(2, 3), keepdim=True)), size, mode="bilinear")
    heat -= heat.amin(dim=(2, 3), keepdim=True)
    return _over(heat, heat.amax(dim=(2, 3), keepdim=True))[:, 0]


def _over(values: Tensor, scale: Tensor) -> Tensor:
    return (values / scale).nan_to_num(0, 0, 0)


def _later_stages(model: nn.Module) -> list[nn.Module]:
    """With the last but one, since a head that reads a class token ignores the other tokens of the last."""
    with suppress(ModelError):
        stages = stage_layers(model)
        return [stages[at][-1] for at in sorted({*spaced_stages(len(stages))[1:], max(len(stages) - 2, 0)})]
    return []


def _as_maps(layer: nn.Module, values: Tensor, size: tuple[int, int]) -> Tensor | None:
    """(images, channels, rows, columns). None for tokens that fill no grid of the image's shape, or for one place."""
    if values.ndim == 4:
        maps = values.permute(0, 3, 1, 2) if has_channels_last(layer, values) else values
        return maps if maps.shape[2] * maps.shape[3] > 1 else None
    for stride in range(1, _LARGEST_STRIDE + 1):
        rows, columns = size[0] // stride, size[1] // stride
        if rows * columns > 1 and 0 <= values.shape[1] - rows * columns <= _MOST_EXTRA_TOKENS:
            return values[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))
    return None
