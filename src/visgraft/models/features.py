"""Turn a classifier into a backbone that gives feature maps, for detection and segmentation."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timm.models import FeatureInfo
from torch import Tensor, nn
from torchvision.models.feature_extraction import create_feature_extractor

from visgraft.core.errors import ModelError
from visgraft.models.blueprint import Blueprint
from visgraft.models.head import HEAD_NAMES
from visgraft.models.trial import run_without_effect


@dataclass(frozen=True)
class _Level:
    """One feature map: where it comes from, and its form."""

    name: str
    channels: int
    stride: int
    channels_last: bool


class Features(nn.Module):
    """Gives a list of NCHW maps. `body` gives them by name, in the model's own layout."""

    def __init__(self, body: nn.Module, levels: Sequence[_Level], chosen: Sequence[int]) -> None:
        super().__init__()
        self.body = body
        self._levels = [levels[index] for index in chosen]
        self.channels = [level.channels for level in self._levels]
        self.strides = [level.stride for level in self._levels]
        described = [{"num_chs": level.channels, "reduction": level.stride, "module": level.name} for level in levels]
        self.feature_info = FeatureInfo(described, tuple(chosen))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body(images)
        return [maps[each.name].permute(0, 3, 1, 2) if each.channels_last else maps[each.name] for each in self._levels]


def blank_images(blueprint: Blueprint, size: int | Sequence[int]) -> Tensor:
    """A batch of one, for finding a model's maps."""
    height, width = (size, size) if isinstance(size, int) else size
    return torch.zeros(1, blueprint.options.get("in_channels", 3), height, width)


def named_features(body: nn.Module, example: Tensor, out_indices: Sequence[int] | None) -> nn.Module:
    """A backbone from a module that gives its maps as a dict, from fine to coarse."""
    maps: Any = run_without_effect(body, example)
    levels = [_level(name, output.shape, example) for name, output in maps.items()]
    return Features(body, levels, checked_indices(out_indices, len(levels)))


def traced_features(model: nn.Module, example: Tensor, out_indices: Sequence[int] | None) -> nn.Module:
    """A backbone from any model that torch.fx can trace: its last map at each stride."""
    levels = _find_levels(model, example)
    if len(levels) < 2:
        raise ValueError("it has no maps at several strides")
    chosen = checked_indices(out_indices, len(levels))
    with warnings.catch_warnings():
        # Side heads run only in training, and are cut off anyway.
        warnings.filterwarnings("ignore", message="NOTE: The nodes obtained by tracing")
        body = create_feature_extractor(model, [levels[index].name for index in chosen])
    return Features(body, levels, chosen)


def _find_levels(model: nn.Module, example: Tensor) -> list[_Level]:
    """Run the model, and keep the last output at each stride among its top-level parts."""
    outputs: list[tuple[str, nn.Module, torch.Size]] = []

    def note(name: str, part: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            outputs.append((name, part, output.shape))

    parts = dict(model.named_children())
    for name, part in list(parts.items()):
        if isinstance(part, nn.Sequential | nn.ModuleList):
            parts |= {f"{name}.{inner_name}": inner for inner_name, inner in part.named_children()}
    hooks = [part.register_forward_hook(partial(note, name)) for name, part in parts.items()]
    try:
        run_without_effect(model, example)
    finally:
        for hook in hooks:
            hook.remove()

    calls = Counter(name for name, _, _ in outputs)
    by_stride = {}
    for name, part, shape in outputs:
        pooled = isinstance(part, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d) or shape[2:] == (1, 1)
        if pooled or name.partition(".")[0] in HEAD_NAMES:
            break
        # A shared activation runs in many places, so its name does not say which output is meant.
        if calls[name] == 1:
            level = _level(name, shape, example)
            by_stride[level.stride] = level
    return [by_stride[stride] for stride in sorted(by_stride)]


def _level(name: str, shape: torch.Size, example: Tensor) -> _Level:
    aspect = example.shape[2] / example.shape[3]
    channels_last = abs(math.log(shape[1] / shape[2] / aspect)) < abs(math.log(shape[2] / shape[3] / aspect))
    channels, height = (shape[3], shape[1]) if channels_last else (shape[1], shape[2])
    ratio = example.shape[2] / height
    # Convolutions without padding lose a little more than their stride.
    stride = int(ratio) if ratio.is_integer() else 2 ** round(math.log2(ratio))
    return _Level(name, channels, stride, channels_last)


def checked_indices(out_indices: Sequence[int] | None, count: int) -> tuple[int, ...]:
    """The user's choice among `count` maps, counted from 0."""
    if out_indices is None:
        return tuple(range(count))
    if isinstance(out_indices, Sequence) and all(
        isinstance(each, int) and -count <= each < count for each in out_indices
    ):
        chosen = tuple(index % count for index in out_indices)
        if chosen and len(set(chosen)) == len(chosen):
            return chosen
    raise ModelError(f"out_indices is {out_indices!r}. Give a list of distinct numbers from 0 to {count - 1}.")
