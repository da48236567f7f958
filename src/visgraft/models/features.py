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
from visgraft.models import factories, timm_models
from visgraft.models.blueprint import Blueprint
from visgraft.models.head import HEAD_NAMES
from visgraft.models.spec import describe_fault
from visgraft.models.transformers_models import TransformersClassifier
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


class _HiddenStates(nn.Module):
    """The outputs of a transformers model's stem and stages, with a ViT's tokens put back on their grid."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        output = self.model(pixel_values=images, output_hidden_states=True)
        states = getattr(output, "reshaped_hidden_states", None) or output.hidden_states
        if states[0].ndim == 3:
            height, width = (side // self.model.config.patch_size for side in images.shape[-2:])
            states = [tokens[:, -height * width :].mT.unflatten(2, (height, width)) for tokens in states]
        return {f"hidden_states.{index}": state for index, state in enumerate(states)}


def extract_features(model: Any, blueprint: Blueprint, out_indices: Sequence[int] | None) -> nn.Module:
    """A backbone with the weights of `model`, which `blueprint` describes."""
    try:
        if hasattr(model, "pretrained_cfg") and blueprint.name not in factories.MODELS and ":" not in blueprint.name:
            return _from_timm(model, blueprint, out_indices)
        size = blueprint.options.get("image_size") or getattr(model, "image_size", 224)
        if isinstance(model, TransformersClassifier):
            size = getattr(model.model.config, "image_size", size)
        height, width = (size, size) if isinstance(size, int) else size
        example = torch.zeros(1, blueprint.options.get("in_channels", 3), height, width)
        if isinstance(model, TransformersClassifier):
            return _from_transformers(model, example, out_indices)
        return _from_graph(model, example, out_indices)
    except ModelError:
        raise
    except Exception as error:  # Tracing runs the model's own code.
        raise ModelError(
            f"cannot take feature maps from {blueprint.name}: {describe_fault(error)}. "
            "Build timm's model of this architecture, with these weights."
        ) from error


def _from_timm(model: Any, blueprint: Blueprint, out_indices: Sequence[int] | None) -> nn.Module:
    choice = {} if out_indices is None else {"out_indices": _checked(out_indices, len(model.feature_info))}
    backbone: Any = timm_models.construct(blueprint.name, blueprint.options, features_only=True, **choice)
    # timm's wrappers put the model under a prefix, or flatten "stages.0" into "stages_0".
    weights = {name.replace(".", "_"): tensor for name, tensor in model.state_dict().items()}
    wanted = {name: name.replace(".", "_") for name in backbone.state_dict()}
    backbone.load_state_dict(
        {name: weights[flat if flat in weights else flat.partition("_")[2]] for name, flat in wanted.items()}
    )
    backbone.channels, backbone.strides = backbone.feature_info.channels(), backbone.feature_info.reduction()
    channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
    made = sorted(backbone.feature_info.out_indices)
    order = [made.index(index) for index in backbone.feature_info.out_indices]
    if channels_last or order != sorted(order):
        backbone.output_fmt = "NCHW"
        backbone.register_forward_hook(partial(_arrange, order, channels_last))
    return backbone


def _arrange(order: list[int], channels_last: bool, module: nn.Module, inputs: Any, maps: list[Tensor]) -> list[Tensor]:
    """timm gives the maps in the order that it made them, and Swin's with their channels last."""
    return [maps[index].permute(0, 3, 1, 2) if channels_last else maps[index] for index in order]


def _from_transformers(model: Any, example: Tensor, out_indices: Sequence[int] | None) -> nn.Module:
    body = _HiddenStates(model.model.base_model)
    maps: Any = run_without_effect(body, example)
    levels = [_level(name, output.shape, example) for name, output in maps.items()]
    return Features(body.train(model.training), levels, _checked(out_indices, len(levels)))


def _from_graph(model: nn.Module, example: Tensor, out_indices: Sequence[int] | None) -> nn.Module:
    levels = _find_levels(model, example)
    if len(levels) < 2:
        raise ValueError("it has no maps at several strides")
    chosen = _checked(out_indices, len(levels))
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


def _checked(out_indices: Sequence[int] | None, count: int) -> tuple[int, ...]:
    if out_indices is None:
        return tuple(range(count))
    if isinstance(out_indices, Sequence) and all(
        isinstance(each, int) and -count <= each < count for each in out_indices
    ):
        chosen = tuple(index % count for index in out_indices)
        if chosen and len(set(chosen)) == len(chosen):
            return chosen
    raise ModelError(f"out_indices is {out_indices!r}. Give a list of distinct numbers from 0 to {count - 1}.")
