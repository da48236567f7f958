"""What an ONNX file says about itself, so that a program can use it without visgraft."""

import json

from visgraft import __version__
from visgraft.core.pixel_rules import PixelRules
from visgraft.data.images.colour import second_ground
from visgraft.models.spec import ModelSpec
from visgraft.tasks.framing import Framing
from visgraft.tasks.presenter import ExportGraph

FORMAT_VERSION = 1


def describe(spec: ModelSpec, framing: Framing, graph: ExportGraph) -> tuple[dict[str, str], str]:
    """The file's metadata, and the same in words. docs/export.md explains each key."""
    (resize, crop), (mean, std) = framing.geometry(), framing.normalisation
    interpolation, is_grey = spec.preprocessing.interpolation, framing.channels == 1
    rules = spec.pixel_rules
    preprocessing: dict[str, object] = {
        "levels": rules.levels,
        "color_profiles": rules.profiles,
        "ground": rules.ground,
        "second_ground": second_ground(rules),
        "color": "L" if is_grey else "RGB",
        "resize": resize,
        "interpolation": interpolation,
        "antialias": interpolation != "nearest",
        "center_crop": crop,
        "divide_by": 255,
        "mean": mean,
        "std": std,
        "layout": "NCHW",
    }
    if multiple := framing.preprocessing.round_down_to:
        preprocessing["round_down_to"] = multiple
    rounding = f", with each side cut to a multiple of {multiple}" if multiple and multiple > 1 else ""
    if crop and spec.preprocessing.crop_rounding:
        preprocessing["crop_rounding"] = spec.preprocessing.crop_rounding
    if framing.fill:
        preprocessing["fill"] = framing.fill
    filling = f" with the colour {framing.fill} around it" if framing.fill else ""
    cropping = f"crop its centre to {_in_words(crop)}{filling}, " if crop else ""
    smoothing = ", antialiased" if preprocessing["antialias"] else ""
    words = (
        "Input `images`: float32 (batch, channel, height, width). The graph does no preprocessing. "
        f"{_pixels_in_words(rules)} Resize the upright {'grey' if is_grey else 'RGB'} image "
        f"to {_in_words(resize) or 'its own size'} ({interpolation}{smoothing}){rounding}, {cropping}"
        f"divide by 255, subtract the mean {list(mean)} and divide by the std {list(std)}. "
        f"{graph.words} The metadata's `classes` names the classes in order."
    )
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "visgraft_version": __version__,
        "task": spec.task,
        "classes": json.dumps(spec.classes),
        "preprocessing": json.dumps(preprocessing),
        **({"license": spec.license} if spec.license else {}),
        **graph.metadata,
    }
    return metadata, words


def _pixels_in_words(rules: PixelRules) -> str:
    black, white = rules.levels or (0, 65535)
    profiles = "convert a colour profile to sRGB" if rules.profiles else "ignore a colour profile"
    return (
        f"Scale an image of more than 8 bits from {black}..{white} to 0..255, {profiles}, "
        f"and lay transparency over grey {rules.ground}."
    )


def _in_words(sizes: dict[str, int]) -> str:
    return " and ".join(f"a {name.replace('_', ' ')} of {pixels}" for name, pixels in sizes.items())
