"""How transformers' processors for detectors size, scale and pad an image."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from visgraft.models.first_release import is_first_release
from visgraft.models.spec import Preprocessing
from visgraft.models.transformers_models import read_preprocessing

# What each family's processor takes where its file says nothing.
_DETR: dict[str, Any] = {
    "size": {"shortest_edge": 800, "longest_edge": 1333}, "do_normalize": True, "do_pad": True, "resample": 2,
    "image_mean": list(Preprocessing.mean), "image_std": list(Preprocessing.std),
}  # fmt: skip
_RT_DETR = _DETR | {"size": {"height": 640, "width": 640}, "do_normalize": False, "do_pad": False}
_YOLOS_MULTIPLE = 16
_SCALING = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}


def read_processor(stated: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """Every field of `Preprocessing`, from a processor's file of any age. Without one, the type's own stands in."""
    if is_first_release():
        return _as_first_read(stated)
    kind = stated.get("image_processor_type") or stated.get("feature_extractor_type") or model_type
    kind = kind.lower().replace("_", "")
    config = _completed(stated, _RT_DETR if kind.startswith(("rtdetr", "dfine")) else _DETR)
    if config["resample"] not in _PILLOW_FILTERS:
        raise ValueError(f"its resample is {config['resample']!r}. Set it to 2 for bilinear, or 3 for bicubic")
    size, mode = _size_and_mode(config["size"], stated.get("max_size", _DETR["size"]["longest_edge"]))
    mode = mode if config.get("do_resize", True) else "none"
    pads = config["do_pad"] if "do_pad" in stated else stated.get("pad_and_return_pixel_mask", config["do_pad"])
    canvas = config.get("pad_size") if pads else None
    return _scaling(config) | {
        "size": size,
        "crop_mode": mode,
        "crop_fraction": 1.0,
        "interpolation": _PILLOW_FILTERS[config["resample"]],
        "round_down_to": (_YOLOS_MULTIPLE if kind.startswith("yolos") else 1) if mode == "bounded" else None,
        "pad_size": _size_and_mode(canvas, None)[0] if isinstance(canvas, list | dict) else canvas and (canvas,) * 2,
    }


def _as_first_read(stated: Mapping[str, Any]) -> dict[str, Any]:
    """That release took every processor for DETR's, rounded sizes its own way, and knew no padding."""
    config = _completed(stated, _DETR)
    sides = config["size"]
    if isinstance(sides, dict) and not sides.get("height") and not sides.get("shortest_edge"):
        sides = sides | {"shortest_edge": _DETR["size"]["shortest_edge"]}
    size, mode = _size_and_mode(sides, stated.get("max_size"))
    is_bicubic = mode == "squash" and config["resample"] == 3 and "max_size" not in stated
    known = {"size": size, "crop_mode": mode, "crop_fraction": 1.0}
    return _scaling(stated) | known | {"interpolation": "bicubic" if is_bicubic else "bilinear"}


def _scaling(config: Mapping[str, Any]) -> dict[str, Any]:
    return read_preprocessing({key: config[key] for key in _SCALING if key in config})


def _completed(stated: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {**defaults, **{key: value for key, value in stated.items() if value is not None}}


def _size_and_mode(size: Any, max_size: int | None) -> tuple[tuple[int, int], str]:
    """`max_size` is the cap that older files state beside a plain number."""
    if isinstance(size, list):
        height, width = size
        return (height, width), "squash"
    size = {"shortest_edge": size, "longest_edge": max_size} if isinstance(size, int) else size
    if size.get("shortest_edge") or size.get("longest_edge"):
        shorter = size.get("shortest_edge") or size["longest_edge"]
        return (shorter, size.get("longest_edge") or _longer_side(shorter)), "bounded"
    if size.get("max_height"):
        return (size["max_height"], size["max_width"]), "within"
    return (size["height"], size["width"]), "squash"


def resized(own: Preprocessing, side: int | None) -> Preprocessing:
    """With another shorter side. A model that takes squares keeps to squares, and the padding grows with the image."""
    if side is None:
        return own
    mode = own.crop_mode
    if mode == "squash":
        size = (side, side)
    elif mode == "within":
        size = _scaled(own.size, side, min(own.size))
    else:
        size, mode = (side, _longer_side(side)), "bounded"
    canvas = own.pad_size and _scaled(own.pad_size, max(size), max(own.size))
    return replace(own, size=size, crop_mode=mode, crop_fraction=1.0, pad_size=canvas)


def framed_size(own: Preprocessing, height: int, width: int) -> tuple[int, int]:
    """What the processor makes of an image that keeps its shape. Its floats round as they must to give its pixels."""
    multiple = own.round_down_to or 1
    if own.crop_mode == "within":
        scale = min(own.size[0] / height, own.size[1] / width)
        height, width = int(height * scale), int(width * scale)
    elif own.crop_mode == "bounded":
        (short, long), (shorter, longest) = sorted((height, width)), own.size
        exact = longest * short / long if long / short * shorter > longest else shorter
        # YOLOS' processor resizes even a tall image whose width stays.
        if round(exact) != short or (multiple > 1 and width < height):
            short, long = round(exact), int(exact * long / short)
        height, width = (long, short) if width < height else (short, long)
    return max(height // multiple, 1) * multiple, max(width // multiple, 1) * multiple


def _scaled(sides: tuple[int, int], new: int, old: int) -> tuple[int, int]:
    return math.ceil(sides[0] * new / old), math.ceil(sides[1] * new / old)


def _longer_side(shorter: int) -> int:
    return shorter * 5 // 3
