"""Image models from transformers. They go by the name "transformers/<model type>", with their config as options."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from visgraft.core.errors import ModelError, suggest
from visgraft.core.extras import require_extra
from visgraft.models.blueprint import Blueprint
from visgraft.models.features import blank_images, named_features
from visgraft.models.first_release import is_first_release
from visgraft.models.processors import read_processor
from visgraft.models.provider import ModelProvider, Options, checked_preprocessing, reading
from visgraft.weights.sources import Location

PREFIX = "transformers/"
PROCESSOR_FILE = "preprocessor_config.json"

_BICUBIC_IN_PILLOW = 3
_TASKS = {"multi_label_classification": "multilabel", "regression": "regress"}
# Settings that say how the model was saved or is to be run, and nothing about its layers.
_BOOKKEEPING = (
    *("architectures", "auto_map", "dtype", "id2label", "label2id", "model_type", "num_labels", "problem_type"),
    *("return_dict", "torch_dtype", "transformers_version", "attn_implementation", "finetuning_task"),
    *("out_features", "out_indices", "stage_names"),
)


class TransformersClassifier(nn.Module):
    """Takes images and gives class scores, as a timm model does. `model` is the model from transformers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images).logits

    def get_classifier(self) -> nn.Module | None:
        return getattr(self.model, "classifier", None)


class _HiddenStates(nn.Module):
    """The outputs of a transformers model's stem and stages, with a ViT's tokens put back on their grid."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        output = self.model(pixel_values=images, output_hidden_states=True)
        states = getattr(output, "reshaped_hidden_states", None) or output.hidden_states
        if states[0].ndim == 3:
            height, width = (side // self.model.config.patch_size for side in images.shape[-2:])
            states = [tokens[:, -height * width :].mT.unflatten(2, (height, width)) for tokens in states]
        return {f"hidden_states.{index}": state for index, state in enumerate(states)}


class TransformersModels(ModelProvider):
    """Owns "transformers/<model type>", and the repositories whose `config.json` has a `model_type`."""

    def owns(self, name: str) -> bool:
        return name.startswith(PREFIX)

    def construct(self, name: str, options: Options) -> TransformersClassifier:
        config_class = _config_class(name)
        from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

        settings = {"num_channels" if key == "in_channels" else key: value for key, value in options.items()}
        count = settings.pop("num_classes", 0)
        if (size := settings.get("image_size")) and not isinstance(size, int):
            settings["image_size"] = size[0] if size[0] == size[1] else tuple(size)
        model_class: Any = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[config_class]
        # DeiT and LeViT also have a class with a second, distilled head.
        model_class = model_class[0] if isinstance(model_class, tuple) else model_class
        return TransformersClassifier(model_class(config_class(**settings, num_labels=count)))

    def describe_repository(self, location: Location) -> Blueprint | None:
        config = location.read_json("config.json")
        if "model_type" not in config or _wraps_timm(config):
            return None
        with reading("config.json", location):
            blueprint = _describe_config(config)
        known, inexact = _read_processor(location)
        return replace(blueprint, preprocessing=known, inexact=inexact)

    def read_preprocessing(self, location: Location) -> dict[str, Any]:
        return {} if _wraps_timm(location.read_json("config.json")) else _read_processor(location)[0]

    def features(self, module: Any, blueprint: Blueprint, out_indices: Sequence[int] | None) -> nn.Module:
        size = getattr(module.model.config, "image_size", blueprint.options.get("image_size") or 224)
        body = _HiddenStates(module.model.base_model).train(module.training)
        return named_features(body, blank_images(blueprint, size), out_indices)


def _read_processor(location: Location) -> tuple[dict[str, Any], str | None]:
    """A model that also reads text has its images' processor inside another."""
    with reading(PROCESSOR_FILE, location):
        if is_first_release():
            return checked_preprocessing(read_preprocessing(location.read_json(PROCESSOR_FILE))), None
        stated = location.read_json("processor_config.json").get("image_processor") or location.read_json(
            PROCESSOR_FILE
        )
        if not stated:
            return {}, None
        known, inexact = read_processor(stated, location.read_json("config.json").get("model_type", ""))
        return checked_preprocessing(known), inexact


def _wraps_timm(config: Mapping[str, Any]) -> bool:
    """transformers saves a timm model with timm's own description, which is the one to go by."""
    return "architecture" in config


def stated_settings(config: Mapping[str, Any], ignored: Sequence[str]) -> dict[str, Any]:
    """An empty mapping states nothing. Older versions of transformers wrote some, such as `pruned_heads`."""
    return {key: value for key, value in config.items() if key not in ignored and key[:1] != "_" and value != {}}


def _describe_config(config: Mapping[str, Any]) -> Blueprint:
    """From the `config.json` that transformers writes. A bare backbone has no classes."""
    name = PREFIX + config["model_type"]
    defaults = _config_class(name)().to_dict()
    options = {key: value for key, value in stated_settings(config, _BOOKKEEPING).items() if value != defaults.get(key)}
    options["in_channels"] = options.pop("num_channels", 3)
    classes = None
    if any("ForImageClassification" in kind for kind in config.get("architectures") or ()):
        # transformers leaves its default, two unnamed labels, out of the file.
        labels = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(2)}
        classes = [str(labels[str(index)]) for index in range(len(labels))]
    blueprint = Blueprint(name, options | {"num_classes": len(classes or ())}, classes=classes)
    return replace(blueprint, task=_TASKS.get(config.get("problem_type") or "", blueprint.task))


def read_preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    """`preprocessor_config.json` as the first release read it, which its stopped runs depend on."""
    if config.get("do_flip_channel_order") or config.get("rescale_offset"):
        raise ValueError("it reorders or shifts the colour channels, which visgraft cannot describe")
    scale = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    known: dict[str, Any] = {}
    for field, neutral in (("mean", 0.0), ("std", 1.0)):
        values = config.get(f"image_{field}") if config.get("do_normalize", True) else neutral
        if values is not None:
            per_channel = values if isinstance(values, list) else [values] * 3
            known[field] = tuple(round(value / scale, 9) for value in per_channel)

    size, crop = config.get("size"), config.get("crop_size")
    # A detector's sizes bound an image of any shape, and say nothing about a classifier's input.
    if size is None or "max_size" in config or (isinstance(size, dict) and size.get("longest_edge")):
        return known
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    resized = _height_and_width(size)
    by_edge = bool(size.get("shortest_edge")) if isinstance(size, dict) else kind.startswith(("CLIP", "MobileNet"))
    final, fraction = resized, 1.0
    if crop and config.get("do_center_crop", True):
        final = _height_and_width(crop)
        fraction = config.get("crop_pct") or min(final[0] / resized[0], 1.0)
    elif config.get("crop_pct") or kind.startswith("ConvNext"):
        # ConvNeXt's processor, which ResNet and RegNet share, crops only below 384 pixels.
        by_edge = resized[0] < 384
        fraction = (config.get("crop_pct") or 0.875) if by_edge else 1.0
    return known | {
        "size": final,
        "crop_fraction": fraction,
        "crop_mode": "center" if by_edge else "squash",
        "interpolation": "bicubic" if config.get("resample") == _BICUBIC_IN_PILLOW else "bilinear",
    }


def _height_and_width(size: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    edge = size.get("shortest_edge")
    return (edge, edge) if edge else (size["height"], size["width"])


def _config_class(name: str) -> Any:
    require_extra("detect", name, "transformers", error=ModelError)
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    model_type = name.removeprefix(PREFIX)
    # A config that holds other configs can name any model to download, and timm_wrapper passes options on unseen.
    known = [kind for kind in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES if kind != "timm_wrapper"]
    if model_type not in known or CONFIG_MAPPING[model_type].sub_configs:
        raise ModelError(
            f"visgraft builds no image classifier of transformers' type {model_type!r}.{suggest(model_type, known)} "
            "To use a backbone inside it, name a timm model of that architecture and give this one as its weights."
        )
    return CONFIG_MAPPING[model_type]
