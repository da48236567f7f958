"""Named recipes. Each gives its ops without the normalisation, which belongs to the model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from visgraft.augment.ops.base import Op
from visgraft.augment.ops.color import ColorJitter
from visgraft.augment.ops.compose import RandomChoice
from visgraft.augment.ops.crop import CenterCrop, HorizontalFlip, RandomSizeCrop
from visgraft.augment.ops.erase import RandomErasing
from visgraft.augment.ops.options import height_and_width, number
from visgraft.augment.ops.policy import RandAugment, TrivialAugment
from visgraft.augment.ops.resize import RandomResize, RandomResizedCrop, Resize
from visgraft.core.checks import one_of
from visgraft.core.errors import PipelineError

Size = int | Sequence[int]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Near the mean of photos, and one number, so that it suits any channel count.
_GREY = 114


def none() -> list[Op]:
    return []


def flip() -> list[Op]:
    return [HorizontalFlip()]


def default(size: Size = 224, interpolation: str = "bilinear") -> list[Op]:
    """Photo sets are small and their subjects large, so crops are gentler than ImageNet's 8%."""
    return [RandomResizedCrop(size, (0.35, 1.0), interpolation=interpolation), HorizontalFlip()]


def imagenet(size: Size = 224, interpolation: str = "bilinear") -> list[Op]:
    return [*_crop_and_flip(size, interpolation), ColorJitter(0.4, 0.4, 0.4)]


def randaugment(size: Size = 224, interpolation: str = "bilinear", magnitude: int = 9) -> list[Op]:
    policy = RandAugment(2, magnitude, interpolation="bilinear", fill=_GREY)
    return [*_crop_and_flip(size, interpolation), policy, RandomErasing(0.25)]


def trivialaugment(size: Size = 224, interpolation: str = "bilinear") -> list[Op]:
    policy = TrivialAugment(interpolation="bilinear", fill=_GREY)
    return [*_crop_and_flip(size, interpolation), policy, RandomErasing(0.1)]


def detr(size: Size = 800, interpolation: str = "bilinear", max_size: int | None = None) -> list[Op]:
    """DETR's numbers, in proportion to `size`, the largest shorter side."""
    shorter = min(height_and_width("the preset's size", size))

    def scaled(*sides: int) -> list[int]:
        return [max(round(side * shorter / 800), 1) for side in sides]

    zoom = [RandomResize(scaled(400, 500, 600), interpolation), RandomSizeCrop(*scaled(384, 600))]
    longest = scaled(1333)[0] if max_size is None else max_size
    resize = RandomResize(scaled(*range(480, 801, 32)), interpolation, max_size=longest)
    return [HorizontalFlip(), RandomChoice([[], zoom]), resize]


def evaluation(size: Size = 224, interpolation: str = "bilinear", crop_fraction: float = 0.875) -> list[Op]:
    fraction = number("the preset's crop_fraction", crop_fraction, 0.1, 1)
    enlarged = math.floor(max(height_and_width("the preset's size", size)) / fraction)
    return [Resize(enlarged, interpolation), CenterCrop(size)]


def _crop_and_flip(size: Size, interpolation: str) -> list[Op]:
    return [RandomResizedCrop(size, interpolation=interpolation), HorizontalFlip()]


_ALL: tuple[Callable[..., list[Op]], ...] = (
    none, flip, default, imagenet, randaugment, trivialaugment, detr, evaluation
)  # fmt: skip
PRESETS = {preset.__name__: preset for preset in _ALL}


def standalone_entries(name: str, options: Mapping[str, Any]) -> list[Any]:
    """The preset as entries for `build_ops`. With no model to frame images for, one that sets no size is framed."""
    name = one_of("the preset", name, PRESETS, PipelineError)
    if name in ("none", "flip"):
        return [{"evaluation": options}, name]
    return [{name: options}]
