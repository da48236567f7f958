"""How transformers' processors for classifiers size and scale an image, read without importing transformers."""

import math
from collections.abc import Mapping
from typing import Any

from visgraft.models.spec import Preprocessing, crop_fraction_of

Settings = Mapping[str, Any]
Size = tuple[int, int]

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": list(Preprocessing.mean), "image_std": list(Preprocessing.std)}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_SQUASHED = {"size": 224, "resample": 3, "crop_size": 224, "do_center_crop": False, "default_to_square": True}
_CROPPED = _SQUASHED | {"do_center_crop": True, "default_to_square": False}
# What each family's class takes where its file says nothing.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "beit": _SQUASHED | _HALVES,
    "bit": _CROPPED | _OPENAI,
    "clip": _CROPPED | _OPENAI,
    "convnext": _SQUASHED | _HALVES | {"size": 384, "crop_pct": 0.875, "default_to_square": False},
    "deit": _SQUASHED | _HALVES | {"size": 256, "do_center_crop": True},
    "donut": _SQUASHED | _HALVES | {"do_thumbnail": True},
    "efficientnet": _SQUASHED | _HALVES | {"size": 346, "crop_size": 289, "include_top": True},
    "imagegpt": _SQUASHED | _HALVES | {"size": 256, "resample": 2, "do_color_quantize": True},
    "levit": _CROPPED | _IMAGENET,
    "mobilenetv1": _CROPPED | _HALVES | {"size": 256, "resample": 2},
    "mobilenetv2": _CROPPED | _HALVES | {"size": 256, "resample": 2},
    "mobilevit": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "perceiver": _SQUASHED | _IMAGENET | {"crop_size": 256, "do_center_crop": True},
    "poolformer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "pvt": _SQUASHED | _IMAGENET,
    "segformer": _SQUASHED | _IMAGENET | {"size": 512, "resample": 2},
    "siglip": _SQUASHED | _HALVES | {"size": [224, 224], "default_to_square": False},
    "textnet": _SQUASHED | _IMAGENET | {"size": 640, "resample": 2, "size_divisor": 32, "default_to_square": False},
    "vit": _SQUASHED | _HALVES | {"resample": 2},
}
_MODEL_TYPES = {
    "beit": ("data2vec-vision",),
    "bit": ("dinov2", "dinov2_with_registers", "focalnet", "hiera"),
    "convnext": ("convnextv2", "cvt", "regnet", "resnet"),
    "donut": ("donut-swin",),
    "mobilevit": ("mobilevitv2",),
    "pvt": ("pvt_v2",),
    "vit": ("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_msn"),
}
_OTHER_GEOMETRY = ("do_thumbnail", "do_align_long_axis", "pad_size", "do_pan_and_scan", "size_divisor", "max_size")
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_SQUASHES_FROM = 384


def read_processor(stated: Settings, model_type: str) -> tuple[dict[str, Any], str | None]:
    """The fields of `Preprocessing` that a processor's file of any age gives, and why they fall short, if they do.

    Fine-tuning needs only the colours' scale to be the processor's, so that alone raises a `ValueError`.
    """
    kind = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    family = _family(kind, model_type)
    config = _DEFAULTS.get(family, {}) | {key: value for key, value in stated.items() if value is not None}
    known = _scaling(config, family)
    try:
        known |= _geometry(config, family) | {"crop_rounding": "floor"}
    except _Indescribable as reason:
        return known, f"its processor, {kind or family}, {reason}"
    known["interpolation"] = _PILLOW_FILTERS.get(config.get("resample", 2), "bicubic")
    if config.get("resample", 2) not in _PILLOW_FILTERS:
        return known, f"its processor resamples with Pillow's filter {config['resample']!r}"
    return known, None if family in _DEFAULTS else f"its processor is of the unknown kind {kind or family}"


class _Indescribable(Exception):
    """What the processor does that no `Preprocessing` can say."""


def _family(kind: str | None, model_type: str) -> str:
    if kind:
        return kind.lower().partition("imageprocessor")[0].partition("featureextractor")[0]
    return next((name for name, types in _MODEL_TYPES.items() if model_type in types), model_type.replace("_", ""))


def _scaling(config: Settings, family: str) -> dict[str, Any]:
    if config.get("do_flip_channel_order") or family == "pplcnet":
        raise ValueError("it reorders the colour channels, which visgraft cannot describe")
    if config.get("do_color_quantize"):
        raise ValueError("it turns colours into the numbers of a palette, which visgraft cannot describe")
    normalises = config.get("do_normalize", True) and family != "mobilevit"
    mean, std = (config.get("image_mean"), config.get("image_std")) if normalises else (0.0, 1.0)
    if mean is None or std is None:
        return {}
    rescales = config.get("do_rescale", True)
    scale = 255 * (config.get("rescale_factor", 1 / 255) if rescales else 1)
    offset = 1 if family == "efficientnet" and rescales and config.get("rescale_offset") else 0
    # EfficientNet's divides by the std once more, as the layers in front of Keras' model do.
    again = config["image_std"] if family == "efficientnet" and config["include_top"] else 1.0
    return {
        "mean": tuple(round((value + offset) / scale, 9) for value in _per_channel(mean)),
        "std": tuple(
            round(one * other / scale, 9) for one, other in zip(*map(_per_channel, (std, again)), strict=False)
        ),
    }


def _per_channel(values: Any) -> list[float]:
    return values if isinstance(values, list) else [values] * 3


def _geometry(config: Settings, family: str) -> dict[str, Any]:
    if other := next((key for key in _OTHER_GEOMETRY if config.get(key)), None):
        raise _Indescribable(f"sets {other}")
    if "size" not in config or not config.get("do_resize", True):
        raise _Indescribable("leaves each image at a size of its own")
    resized, by_edge = _sides(config["size"], config.get("default_to_square", True))
    crops = config.get("do_center_crop", "crop_size" in config)
    final = _sides(config["crop_size"], True)[0] if crops else None
    if family == "perceiver" and crops:
        raise _Indescribable("crops before it resizes")
    if family == "convnext":
        if crops and final != resized:
            raise _Indescribable("crops twice")
        final, by_edge = resized, resized[0] < _CONVNEXT_SQUASHES_FROM
    if family == "poolformer":
        by_edge = resized[0] == resized[1]
    if family == "poolformer" or (family == "convnext" and by_edge):
        resized = int(resized[0] / config["crop_pct"]), int(resized[1] / config["crop_pct"])
    elif family == "levit" and by_edge:
        resized = (int(256 / 224 * resized[0]),) * 2
    if by_edge and final is None:
        raise _Indescribable("keeps each image's shape")
    final = final or resized
    fractions = (config.get("crop_pct"), *map(crop_fraction_of, final, resized))
    for fraction in filter(None, fractions):
        if tuple(math.floor(side / fraction) for side in final) == resized:
            return {"size": final, "crop_fraction": fraction, "crop_mode": "center" if by_edge else "squash"}
    raise _Indescribable("crops another share of the height than of the width")


def _sides(size: Any, is_square: bool) -> tuple[Size, bool]:
    """The height and width, and whether they stand for the shorter side. Older files have a plain number."""
    if isinstance(size, int):
        return (size, size), not is_square
    if isinstance(size, list):
        height, width = size
        return (height, width), False
    if size.get("longest_edge") or size.get("max_height"):
        raise _Indescribable("keeps each image's shape")
    edge = size.get("shortest_edge")
    return ((edge, edge), True) if edge else ((size["height"], size["width"]), False)
