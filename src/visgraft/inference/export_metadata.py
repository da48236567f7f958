"""What an ONNX file says about itself, so that a program can use it without visgraft."""

import json
import math

from visgraft import __version__
from visgraft.models.spec import ModelSpec

FORMAT_VERSION = 1
OUTPUTS = {"classify": ("logits",), "detect": ("scores", "boxes")}

_OUTPUTS_IN_WORDS = {
    "classify": "Output `logits`: (batch, class). Softmax gives confidences.",
    "detect": "Output `scores`: (batch, query, class), probabilities. Output `boxes`: (batch, query, 4), "
    "x1, y1, x2, y2 as shares of the image's width and height, not clipped. Do not pad the images.",
}


def describe(spec: ModelSpec) -> tuple[dict[str, str], str]:
    """The file's metadata, and the same in words. docs/export.md explains each key."""
    own = spec.preprocessing
    resize, crop = _framing(spec)
    preprocessing = {
        "color": "RGB",
        "resize": resize,
        "interpolation": own.interpolation,
        "antialias": True,
        "center_crop": crop,
        "divide_by": 255,
        "mean": own.mean,
        "std": own.std,
        "layout": "NCHW",
    }
    cropping = f"crop its centre to {_in_words(crop)}, " if crop else ""
    words = (
        "Input `images`: float32 (batch, channel, height, width). The graph does no preprocessing. "
        f"Resize the upright RGB image to {_in_words(resize)} ({own.interpolation}, antialiased), {cropping}"
        f"divide by 255, subtract the mean {list(own.mean)} and divide by the std {list(own.std)}. "
        f"{_OUTPUTS_IN_WORDS[spec.task]} The metadata's `classes` names the classes in order."
    )
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "visgraft_version": __version__,
        "task": spec.task,
        "classes": json.dumps(spec.classes),
        "preprocessing": json.dumps(preprocessing),
    }
    return metadata, words


def _framing(spec: ModelSpec) -> tuple[dict[str, int], dict[str, int] | None]:
    """The resize and the crop, in pixels, so that no reader has to round as we do."""
    own = spec.preprocessing
    if own.crop_mode == "bounded":
        return {"shorter_side": own.size[0], "max_longer_side": own.size[1]}, None
    size = {"height": own.size[0], "width": own.size[1]}
    if spec.task == "detect":
        return size, None
    enlarged = {name: math.floor(side / own.crop_fraction) for name, side in size.items()}
    return enlarged if own.crop_mode == "squash" else {"shorter_side": max(enlarged.values())}, size


def _in_words(sizes: dict[str, int]) -> str:
    return " and ".join(f"a {name.replace('_', ' ')} of {pixels}" for name, pixels in sizes.items())
