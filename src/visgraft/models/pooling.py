"""A head that also reads the pooled outputs of earlier stages, on any model whose head is one linear layer."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.core.errors import ModelError
from visgraft.models.head import find_head
from visgraft.models.stages import stage_layers

OPTIONS = ("pooled_stages", "pooled_maxima", "pooled_width")
# As an option, it takes the pooling out of a stored model.
OWN_HEAD = {"pooled_stages": None}
_DEPTHS = 4
# Between a stage and the head. Several threads may run one model.
_waiting = threading.local()


@dataclass(frozen=True)
class Pooling:
    """The head takes its own input, then the mean over the places of each of `stages`, then with `maxima` those too.

    `width` counts all of these, so that a model can be built without running it.
    """

    stages: tuple[int, ...]
    maxima: bool
    width: int

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self | None:
        stages, maxima, width = map(options.get, OPTIONS)
        if stages is None:
            return None
        if not (isinstance(stages, list) and all(isinstance(each, int) for each in stages) and isinstance(width, int)):
            raise ModelError("pooled_stages must be a list of numbers, beside a pooled_width. Leave it out.")
        return cls(tuple(stages), bool(maxima), width)

    def as_options(self) -> dict[str, object]:
        return dict(zip(OPTIONS, (list(self.stages), self.maxima, self.width), strict=True))

    def attach(self, model: nn.Module) -> None:
        """Change `model` in place. Its tensors keep their names, and only the weight of its head changes in shape."""
        head, layers = find_head(model), stage_layers(model)
        if head is None:
            return
        if not isinstance(head, nn.Linear) or self.stages != tuple(
            at for at in range(len(layers)) if at in self.stages
        ):
            raise ModelError(f"{type(model).__name__} has no linear head, or lacks the stages {list(self.stages)}.")
        head.in_features, head.weight = self.width, nn.Parameter(head.weight.new_zeros(head.out_features, self.width))
        for stage in self.stages:
            layers[stage][-1].register_forward_hook(partial(_keep, f"stage {stage}", self.maxima))
        head.register_forward_pre_hook(partial(_widen, [f"stage {stage}" for stage in self.stages]))


def without_pooling(options: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in options.items() if name not in OPTIONS}


def spaced_stages(count: int) -> tuple[int, ...]:
    """The stages that end each quarter of a model."""
    return tuple(sorted({-(-count * quarter // _DEPTHS) - 1 for quarter in range(1, _DEPTHS + 1)}))


def pooled(layer: nn.Module, output: object, maxima: bool) -> list[Tensor]:
    """The mean of a stage's maps or tokens, as (images, channels), and with `maxima` their maximum."""
    values = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(values, Tensor) or values.ndim not in (3, 4):
        raise ModelError(f"a {type(layer).__name__} gives neither feature maps nor tokens, so it cannot be pooled.")
    values = values.float()
    if values.ndim == 4 and not has_channels_last(layer, values):
        values = values.flatten(2).transpose(1, 2)
    else:
        # A transformer has a few tokens that are far larger than the rest.
        values = F.layer_norm(values.flatten(1, -2), values.shape[-1:])
    return [values.mean(dim=1), values.amax(dim=1)] if maxima else [values.mean(dim=1)]


def has_channels_last(layer: nn.Module, maps: Tensor) -> bool:
    """Linear layers work on the last axis, and convolutions on the second."""
    parts = list(layer.modules())
    by_linear = any(isinstance(each, nn.Linear) and each.out_features == maps.shape[-1] for each in parts)
    return by_linear and not any(isinstance(each, nn.Conv2d) and each.out_channels == maps.shape[1] for each in parts)


def _keep(name: str, maxima: bool, layer: nn.Module, _: object, output: object) -> None:
    setattr(_waiting, name, pooled(layer, output, maxima))


def _widen(names: Sequence[str], _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    of_stages = [vars(_waiting).pop(name) for name in names]
    parts = [part.to(inputs[0].dtype) for of_a_kind in zip(*of_stages, strict=True) for part in of_a_kind]
    return (torch.cat([inputs[0], *parts], dim=1),)
