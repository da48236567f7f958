"""Image augmentation: ops draw per-sample numbers, and a backend applies them all in as few passes as it can."""

from visgraft.augment.declared import OPS
from visgraft.augment.ops.color import ColorJitter, Sharpness
from visgraft.augment.ops.geometry import CenterCrop, HorizontalFlip, RandomResizedCrop, Resize, VerticalFlip
from visgraft.augment.ops.scale import Normalize, Rescale
from visgraft.augment.pipeline import Pipeline

__all__ = [
    "OPS",
    "CenterCrop",
    "ColorJitter",
    "HorizontalFlip",
    "Normalize",
    "Pipeline",
    "RandomResizedCrop",
    "Rescale",
    "Resize",
    "Sharpness",
    "VerticalFlip",
]
