"""The linear layer that gives a model's scores, which can be fitted on frozen features."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.models.head import Layer, find_head

Scores = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FittedHead:
    """`left_out` has the scores of each image by a fit without it. `settled` is for `Objective.load_state_dict`."""

    weight: Tensor
    bias: Tensor
    left_out: Tensor
    settled: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class LinearHead:
    """`scores` runs the whole model on images."""

    layer: Layer
    scores: Scores

    @property
    def has_bias(self) -> bool:
        return self.layer.bias is not None

    @property
    def width(self) -> int:
        return self.layer.weight[0].numel()

    @torch.no_grad()
    def run(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What the layer takes in, one row an image, and the model's scores."""
        inputs: list[Tensor] = []
        with self.layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
            scores = self.scores(images)
        return inputs[-1].flatten(1) if inputs else scores[:, :0], scores

    def as_fitted(self, features: Tensor) -> FittedHead:
        """The layer as it is, on the CPU, with its scores for `features`."""
        weight = self.layer.weight.detach().flatten(1).float().cpu()
        bias = torch.zeros(len(weight)) if self.layer.bias is None else self.layer.bias.detach().float().cpu()
        return FittedHead(weight, bias, F.linear(features, weight, bias))

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor) -> None:
        self.layer.weight.copy_(weight.view_as(self.layer.weight))
        if self.layer.bias is not None:
            self.layer.bias.copy_(bias)


def find_linear_head(model: nn.Module, scores: Scores, example: Tensor) -> LinearHead | None:
    """None if the last layer is frozen, or if something follows it, such as pooling, an activation or a second head."""
    layer = find_head(model.eval(), example=example)
    if layer is None or not layer.weight.requires_grad:
        return None
    head = LinearHead(layer, scores)
    features, found = head.run(example)
    weight = layer.weight.flatten(1)
    if weight.shape != (found.shape[1], features.shape[1]):
        return None
    return head if torch.allclose(F.linear(features, weight, layer.bias), found, rtol=1e-2, atol=1e-3) else None
