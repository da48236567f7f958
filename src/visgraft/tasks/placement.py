"""Puts a model on its device, in the memory layout in which it runs fastest."""

import torch
from torch import nn

from visgraft.models.detectors import TransformersDetector

# Convolutions are faster channels-last, but a user's own model may call `view`, which then fails.
_LAYOUT_SAFE_PACKAGES = ("timm", "torchvision")


def place(module: nn.Module, device: torch.device) -> str:
    """Move `module` in place, and return the layout that its input should have."""
    module.to(device)
    packages = {type(module).__module__.partition(".")[0]}
    if isinstance(module, TransformersDetector):  # Its convolutions are nearly all in its backbone.
        packages = {type(layer).__module__.partition(".")[0] for layer in module.modules()}
    if device.type == "mps" or packages.isdisjoint(_LAYOUT_SAFE_PACKAGES):
        return "nchw"
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return "channels_last"
