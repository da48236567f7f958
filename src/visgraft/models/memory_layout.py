"""Convolutions are faster channels-last, but a model that calls `view` then fails."""

from torch import nn

_LAYOUT_SAFE_PACKAGES = ("timm", "torchvision")


def is_layout_safe(module: nn.Module) -> bool:
    """Whether its class comes from a library whose models take either memory layout."""
    return type(module).__module__.partition(".")[0] in _LAYOUT_SAFE_PACKAGES


def prefers_channels_last(module: nn.Module) -> bool:
    """What the model says in an attribute of this name, or else whether its library is known to be safe."""
    return bool(getattr(module, "prefers_channels_last", is_layout_safe(module)))
