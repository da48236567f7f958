"""Image augmentation: ops draw per-sample numbers, and a backend applies them all in as few passes as it can."""

from visgraft.augment.declared import OPS
from visgraft.augment.module import Module
from visgraft.augment.ops.affine import RandomAffine, RandomRotation
from visgraft.augment.ops.color import (
    AutoContrast,
    ColorJitter,
    Equalize,
    GaussianBlur,
    Grayscale,
    Posterize,
    Sharpness,
    SingleChannel,
    Solarize,
)
from visgraft.augment.ops.compose import RandomApply, RandomChoice
from visgraft.augment.ops.crop import CenterCrop, HorizontalFlip, RandomCrop, RandomSizeCrop, VerticalFlip
from visgraft.augment.ops.erase import CutOut, RandomErasing
from visgraft.augment.ops.mix import CutMix, MixUp, Mosaic
from visgraft.augment.ops.policy import RandAugment, TrivialAugment
from visgraft.augment.ops.resize import RandomResize, RandomResizedCrop, Resize
from visgraft.augment.ops.scale import Normalize, Rescale
from visgraft.augment.pipeline import Pipeline

__all__ = [
    "OPS", "AutoContrast", "CenterCrop", "ColorJitter", "CutMix", "CutOut", "Equalize", "GaussianBlur", "Grayscale",
    "HorizontalFlip", "MixUp", "Module", "Mosaic", "Normalize", "Pipeline", "Posterize", "RandAugment", "RandomAffine",
    "RandomApply", "RandomChoice", "RandomCrop", "RandomErasing", "RandomResize", "RandomResizedCrop", "RandomRotation",
    "RandomSizeCrop", "Rescale", "Resize", "Sharpness", "SingleChannel", "Solarize", "TrivialAugment",
    "VerticalFlip",
]  # fmt: skip
