"""What a model file says about itself: how to rebuild the model, feed it, and name its outputs."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Integral
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.pixel_rules import DEFAULT_RULES, FIRST_RULES, PixelRules
from visgraft.core.urls import without_secrets
from visgraft.models.output_scale import OutputScale
from visgraft.models.review import Familiar, Risks
from visgraft.weights.checksum import METADATA_KEY

FORMAT_VERSION = 2
# What each version added. A file has the lowest version that holds it, so a new field changes no other file's bytes.
_FIELDS = {
    1: ("model", "options", "task", "classes", "preprocessing"),
    2: ("thresholds", "output_scale", "pixel_rules", "license"),
}
# What a run adds as it ends. Each is written only if it is there.
_FROM_TRAINING = ("trained_on", "familiar", "risks")
MAX_IMAGE_SIDE = 16384


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the model's input at evaluation. The defaults are ImageNet's.

    Attributes:
        size: The input's height and width.
        crop_fraction: The image is resized to `size / crop_fraction`, and its centre is cropped to `size`.
            Above 1, that leaves a black border.
        crop_mode: "center" keeps the aspect ratio in that resize; "squash" does not. With "bounded", for detectors,
            nothing is cropped, and `size` is the shorter side and the cap on the longer one. With "within", the
            image keeps its shape and just fits into `size`. With "none", it keeps its size. "border" is a
            classifier's "within": the rest of the input gets the mean colour.
        mean, std: For each channel, on the 0..1 scale.
        round_down_to: For "bounded": sides are worked out as in transformers, and cut to a multiple of this.
        pad_size: The height and width to which a detector pads each image, at its bottom and right.
        crop_rounding: "floor" starts the crop as transformers does, and None as torchvision does. They are at most a
            pixel apart, so comparisons leave it out.
    """

    size: tuple[int, int] = (224, 224)
    crop_fraction: float = 0.875
    crop_mode: Literal["center", "squash", "border", "bounded", "within", "none"] = "center"
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    round_down_to: int | None = None
    pad_size: tuple[int, int] | None = None
    crop_rounding: Literal["floor"] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name in ("size", "mean", "std"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "pad_size", None if self.pad_size is None else tuple(self.pad_size))
        rules = {
            "size": _is_size(self.size),
            "pad_size": self.pad_size is None or _is_size(self.pad_size),
            "round_down_to": self.round_down_to is None or 1 <= self.round_down_to <= MAX_IMAGE_SIDE,
            "crop_fraction": 0.1 <= self.crop_fraction <= 2,
            "crop_mode": self.crop_mode in ("center", "squash", "border", "bounded", "within", "none"),
            "interpolation": self.interpolation in ("bilinear", "bicubic", "nearest"),
            "crop_rounding": self.crop_rounding in (None, "floor"),
            "mean": len(self.mean) > 0 and all(math.isfinite(value) for value in self.mean),
            "std": len(self.std) == len(self.mean) and all(0 < value < math.inf for value in self.std),
        }
        if broken := next((name for name, holds in rules.items() if not holds), None):
            raise ModelError(f"the preprocessing's {broken} is {getattr(self, broken)!r}; it must be {_NEEDS[broken]}.")

    @property
    def keeps_shape(self) -> bool:
        """Whether each image gets a size of its own."""
        return self.crop_mode in ("bounded", "within", "none")

    @property
    def is_whole(self) -> bool:
        """Whether the whole image is squashed to `size`."""
        return self.crop_mode == "squash" and self.crop_fraction == 1


def crop_fraction_of(side: int, resized: int) -> float:
    """The fraction for a crop of `side` pixels out of exactly `resized`. The plain quotient can round to one less."""
    fraction = side / resized
    return fraction if math.floor(side / fraction) == resized else math.nextafter(fraction, 0)


def _is_size(sides: tuple[int, ...]) -> bool:
    return len(sides) == 2 and all(isinstance(side, Integral) and 1 <= side <= MAX_IMAGE_SIDE for side in sides)


_NEEDS = {
    "pad_size": f"a height and a width from 1 to {MAX_IMAGE_SIDE}",
    "round_down_to": f"from 1 to {MAX_IMAGE_SIDE}",
    "size": f"a height and a width from 1 to {MAX_IMAGE_SIDE}",
    "crop_fraction": "from 0.1 to 2",
    "crop_mode": "center, squash, border, bounded, within or none",
    "interpolation": "bilinear, bicubic or nearest",
    "crop_rounding": "floor or null",
    "mean": "one number a channel",
    "std": "one positive number a channel",
}


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The description in a model file's metadata.

    Attributes:
        model: A name that builds without the network: see `Graft.name`.
        options: For the constructor. `num_classes`, `in_channels` and `image_size` mean the same for every model.
        classes: The name of each output, in order.
        thresholds: For each tag, the probability from which it is given.
        output_scale: How the network's outputs become values in the user's units, or calibrated scores.
        pixel_rules: How images are decoded: give the `pixel_rules` of the dataset that the model was trained on.
        license: That of the weights it started from, if known: see `Graft.license`.
        trained_on: Digests by which `evaluate` knows the training images.
        familiar, risks: What `predict --review` goes by.
    """

    model: str
    options: dict[str, Any] = field(default_factory=dict)
    task: str = "classify"
    classes: list[str]
    preprocessing: Preprocessing = Preprocessing()
    thresholds: tuple[float, ...] | None = None
    output_scale: OutputScale | None = None
    pixel_rules: PixelRules = DEFAULT_RULES
    license: str | None = None
    trained_on: str | None = field(default=None, repr=False)
    familiar: Familiar | None = None
    risks: Risks | None = None

    def __post_init__(self) -> None:
        if self.thresholds is not None and not all(0 <= each <= 1 for each in self.thresholds):
            raise ModelError("each threshold must be a probability, from 0 to 1.")
        scale = self.output_scale.centre if self.output_scale else None
        if any(each is not None and len(each) != len(self.classes) for each in (self.thresholds, scale)):
            raise ModelError(
                f"thresholds and output_scale must have one entry for each of {len(self.classes)} classes."
            )

    @property
    def version(self) -> int:
        own = self.preprocessing
        if own.round_down_to or own.pad_size or own.crop_mode in ("border", "within", "none"):
            return 2
        if own.crop_rounding or own.crop_fraction > 1 or own.interpolation == "nearest":
            return 2
        if any(getattr(self, name) for name in _FROM_TRAINING):
            return 2
        return 2 if self.license or self.thresholds or self.output_scale or self.pixel_rules != FIRST_RULES else 1

    def to_metadata(self) -> dict[str, str]:
        """One key only: safetensors writes several in a random order, and equal models must give equal files."""
        values = asdict(self) | {"options": without_secrets(self.options)}
        values["preprocessing"] = {name: value for name, value in values["preprocessing"].items() if value is not None}
        content = {name: values[name] for number in range(1, self.version + 1) for name in _FIELDS[number]}
        content |= {name: values[name] for name in _FROM_TRAINING if values[name]}
        try:
            return {METADATA_KEY: json.dumps(content | {"version": self.version}, sort_keys=True)}
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"cannot describe {self.model} in a file: {error}. Use only numbers, text and lists as its options."
            ) from error

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], name: str) -> "ModelSpec | None":
        """The description in the metadata of the file `name`, or None if it has none."""
        if METADATA_KEY not in metadata:
            return None
        try:
            content = json.loads(metadata[METADATA_KEY])
            if content["version"] <= FORMAT_VERSION:
                return TypeAdapter(cls).validate_python({"pixel_rules": FIRST_RULES, **content})
        except (ValueError, TypeError, KeyError, RecursionError, ConfigError, ModelError) as error:
            raise ModelError(
                f"the description in {name} is damaged ({describe_fault(error)}). Download or copy the file again."
            ) from error
        raise ModelError(
            f"{name} has format version {content['version']}, and this visgraft reads up to {FORMAT_VERSION}. "
            "Upgrade visgraft."
        )


def describe_fault(error: Exception) -> str:
    """One short line for a fault in a description that someone else wrote."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
