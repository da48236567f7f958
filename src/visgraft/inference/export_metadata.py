"""What an ONNX file says about itself, so that a program can use it without visgraft, and visgraft can run it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from visgraft import __version__
from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.pixel_rules import PixelRules
from visgraft.data.images.colour import second_ground
from visgraft.loading.loader import decoded_side
from visgraft.models.spec import ModelSpec, Preprocessing, crop_fraction_of, describe_fault
from visgraft.tasks.framing import Framing
from visgraft.tasks.presenter import ExportGraph
from visgraft.tasks.table import task_named

FORMAT_VERSION = 1
# By the first key of `resize` that is there: the crop mode, and the keys of the height and the width.
_RESIZES: dict[str | None, tuple[Any, ...]] = {
    "max_longer_side": ("bounded", "shorter_side", "max_longer_side"),
    "shorter_side": ("center", "shorter_side", "shorter_side"),
    "max_height": ("within", "max_height", "max_width"),
    "min_height": ("center", "min_height", "min_width"),
    "fit_height": ("border", "fit_height", "fit_width"),
    None: ("squash", "height", "width"),
}


def describe(spec: ModelSpec, framing: Framing, graph: ExportGraph) -> tuple[dict[str, str], str]:
    """The file's metadata, and the same in words. docs/export.md explains each key."""
    (resize, crop), (mean, std) = framing.geometry(), framing.normalisation
    interpolation, is_grey = spec.preprocessing.interpolation, framing.channels == 1
    rules = spec.pixel_rules
    # As the loader has it: the detectors of the first release see every pixel.
    least_side = None if task_named(spec.task).is_dense and rules.revision == 1 else decoded_side(framing.pipeline())
    preprocessing: dict[str, object] = {
        "reduce_jpeg_to": least_side,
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
    reducing = f"Decode a JPEG at the least of 1/8, 1/4 and 1/2 that keeps a shorter side of {least_side}, if any. "
    words = (
        "Input `images`: float32 (batch, channel, height, width). The graph does no preprocessing. "
        f"{reducing if least_side else ''}{_pixels_in_words(rules)} "
        f"Resize the upright {'grey' if is_grey else 'RGB'} image "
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
        **_as_exported(spec, framing).to_metadata(),
    }
    return metadata, words


def described(metadata: Mapping[str, str], name: str) -> ModelSpec:
    """The model that the file `name` came from. Files that lack its description say enough in their other keys."""
    if "visgraft_version" not in metadata:
        raise ModelError(
            f"visgraft did not export {name}, so it does not say how to prepare images or what its outputs mean. "
            "Run it with onnxruntime, or start from its weights: visgraft train DATA --model NAME --weights FILE"
        )
    try:
        if (version := int(metadata["format_version"])) <= FORMAT_VERSION:
            return ModelSpec.from_metadata(metadata, name) or _from_plain_keys(metadata)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, ConfigError) as error:
        raise ModelError(
            f"the description in {name} is damaged ({describe_fault(error)}). Download or copy the file again."
        ) from error
    raise ModelError(
        f"{name} has format version {version}, and this visgraft reads up to {FORMAT_VERSION}. Upgrade visgraft."
    )


def _as_exported(spec: ModelSpec, framing: Framing) -> ModelSpec:
    own = framing.preprocessing
    # Where a detector crops nothing, its provider may have left a crop in its description.
    if framing.pads and not own.keeps_shape:
        own = replace(own, crop_mode="squash", crop_fraction=1.0)
    return replace(spec, options=_without_folders(spec.options), preprocessing=own)


def _without_folders(value: Any) -> Any:
    """The options of a user's own model may name files of this machine. The graph needs none of them."""
    if isinstance(value, Mapping):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(each) for each in value]
    # This flavour knows the separators of every system.
    if isinstance(value, str) and ((path := PureWindowsPath(value)).root or value.startswith("~")):
        return path.name
    return value


def _from_plain_keys(metadata: Mapping[str, str]) -> ModelSpec:
    steps, classes = json.loads(metadata["preprocessing"]), [str(each) for each in json.loads(metadata["classes"])]
    ground = steps.get("ground", 255)
    revision = 1 if steps.get("second_ground", 255) == ground else 2
    thresholds = json.loads(metadata.get("thresholds", "[]"))
    thresholds += [metadata["threshold"]] * len(classes) if "threshold" in metadata else []
    try:
        return ModelSpec(
            model="onnx", task=metadata["task"], classes=classes, preprocessing=_preprocessing_of(steps),
            pixel_rules=PixelRules(steps.get("levels"), ground, steps.get("color_profiles", False), revision),
            thresholds=tuple(map(float, thresholds)) or None, license=metadata.get("license"),
        )  # fmt: skip
    except ModelError as error:  # It does not name the file.
        raise ValueError(error) from error


def _preprocessing_of(steps: Mapping[str, Any]) -> Preprocessing:
    """The inverse of `Framing.geometry`."""
    resize, crop = steps["resize"], steps["center_crop"]
    kind = next((name for name in _RESIZES if name in resize), None)
    mode, *names = _RESIZES[kind] if resize else ("none",)
    resized = [resize[name] for name in names] or Preprocessing.size
    size = (crop["height"], crop["width"]) if crop else (resized[0], resized[1])
    return Preprocessing(
        size, min(map(crop_fraction_of, size, resized)), mode, steps["interpolation"], steps["mean"], steps["std"],
        round_down_to=steps.get("round_down_to"), crop_rounding=steps.get("crop_rounding"),
    )  # fmt: skip


def _pixels_in_words(rules: PixelRules) -> str:
    black, white = rules.levels or (0, 65535)
    profiles = "convert a colour profile to sRGB" if rules.profiles else "ignore a colour profile"
    return (
        f"Scale an image of more than 8 bits from {black}..{white} to 0..255, {profiles}, "
        f"and lay transparency over grey {rules.ground}."
    )


def _in_words(sizes: dict[str, int]) -> str:
    return " and ".join(f"a {name.replace('_', ' ')} of {pixels}" for name, pixels in sizes.items())
