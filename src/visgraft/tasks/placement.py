"""Puts a model on its device, in the memory layout in which it runs fastest."""

import torch
from torch import nn

from visgraft.models.memory_layout import prefers_channels_last


def place(module: nn.Module, device: torch.device) -> str:
    """Move `module` in place, and return the layout that its input should have."""
    module.to(device)
    if device.type == "mps" or not prefers_channels_last(module):
        return "nchw"
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return "channels_last"
