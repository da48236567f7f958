"""A quicker stand-in for the frozen BatchNorm of transformers' detectors, with the same tensors and results."""

import re
from typing import Any

from torch import Tensor, nn

_EPSILON = 1e-5  # Fixed in transformers.
_BUFFERS = ("weight", "bias", "running_mean", "running_var")


class InPlaceFrozenNorm(nn.Module):
    """Overwrites its input. On a CPU, fresh memory for two more copies of each map costs more than the arithmetic."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name in _BUFFERS:
            self.register_buffer(name, original.get_buffer(name))

    def forward(self, maps: Tensor) -> Tensor:
        scale = self.weight * (self.running_var + _EPSILON).rsqrt()
        shift = self.bias - self.running_mean * scale
        return maps.mul_(scale[:, None, None]).add_(shift[:, None, None])


def normalise_in_place(model: Any) -> None:
    """Swap the norms of a ResNet backbone, where each takes a convolution's output that nothing else reads."""
    backbone = getattr(model.config, "backbone_config", None)
    kind = getattr(backbone, "backbone", None) or getattr(backbone, "model_type", "")
    if not re.fullmatch(r"(rt_detr_)?resnet\d*", kind):
        return
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("FrozenBatchNorm2d"):
                setattr(parent, name, InPlaceFrozenNorm(child))
