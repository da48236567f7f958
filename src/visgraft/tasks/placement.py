"""Puts a model on its device, in the memory layout in which it runs fastest."""

import torch
from torch import nn

# Convolutions are faster channels-last, but a user's own model may call `view`, which then fails.
_LAYOUT_SAFE_PACKAGES = ("timm", "torchvision")


def place(module: nn.Module, device: torch.device) -> str:
    """Move `module` in place, and return the layout that its input should have."""
    module.to(device)
    if device.type == "mps" or type(module).__module__.partition(".")[0] not in _LAYOUT_SAFE_PACKAGES:
        return "nchw"
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return "channels_last"
