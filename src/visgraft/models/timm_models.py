"""Models from timm, by its names or from its repositories on the Hub."""

from collections.abc import Mapping
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from visgraft.core.errors import ModelError, first_few, suggest
from visgraft.models.blueprint import Blueprint

_TIMM_NAMES = {"in_channels": "in_chans", "image_size": "img_size"}


def has_model(name: str) -> bool:
    # timm reads a prefix such as "hf-hub:" or "local-dir:" as a place to load from.
    return not set(name) & set(":/\\") and timm.is_model(name)


def describe(name: str) -> Blueprint:
    config = _pretrained_config(name)
    weights = config.get("url") or None
    if hub_id := config.get("hf_hub_id"):
        # Such repositories hold a safetensors copy of the file that timm names.
        file = config.get("hf_hub_filename") or ""
        file = file.replace("open_clip_pytorch_model.bin", "open_clip_model.safetensors")
        weights = f"hf:{hub_id}/{file}".rstrip("/")
    return Blueprint(name, {}, weights, preprocessing=read_preprocessing(config))


def describe_repository(config: Mapping[str, Any]) -> Blueprint:
    """From the `config.json` that timm writes."""
    name, pretrained = config["architecture"], config.get("pretrained_cfg", config)
    if not has_model(name):
        raise ModelError(f"timm {timm.__version__} has no model {name!r}. Upgrade timm.")
    count = config.get("num_classes", pretrained.get("num_classes", 0))
    options = with_common_names(config.get("model_args") or {}) | {"num_classes": count}
    channels, *size = pretrained.get("input_size", (3, 224, 224))
    options.setdefault("in_channels", channels)
    if pretrained.get("fixed_input_size"):
        options.setdefault("image_size", size)
    classes = config.get("label_names") or pretrained.get("label_names")
    if isinstance(classes, dict):
        classes = [classes.get(str(index), str(index)) for index in range(count)]
    if not classes and (subset := infer_imagenet_subset({"num_classes": count})):
        classes = ImageNetInfo(subset).label_descriptions()
    classes = [str(label) for label in classes] if classes else None
    return Blueprint(name, options, preprocessing=read_preprocessing(pretrained), classes=classes)


def read_preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    known = {name: tuple(config[name]) for name in ("mean", "std") if name in config}
    return known | {
        "size": tuple(config.get("input_size", (3, 224, 224))[1:]),
        "crop_fraction": min(config.get("crop_pct") or 0.875, 1.0),
        "crop_mode": "squash" if config.get("crop_mode") == "squash" else "center",
        "interpolation": "bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
    }


def with_common_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give timm's `in_chans` and `img_size` the names that they have for every model."""
    common = {theirs: ours for ours, theirs in _TIMM_NAMES.items()}
    return {common.get(key, key): value for key, value in options.items()}


def construct(name: str, options: Mapping[str, Any], **extra: Any) -> nn.Module:
    arguments = {_TIMM_NAMES.get(key, key): value for key, value in options.items()}
    if not _pretrained_config(name).get("fixed_input_size"):
        arguments.pop("img_size", None)
    if (size := arguments.get("img_size")) and not isinstance(size, int):
        # Some models take only a number.
        arguments["img_size"] = size[0] if size[0] == size[1] else tuple(size)
    return timm.create_model(name, **arguments, **extra)


def convert_own_weights(name: str, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put a timm model's published weights through timm's own conversion.

    Some are in an older layout or another library's, and Swin's window tables depend on the image size.
    """
    config = _pretrained_config(name)
    native = {"num_classes": config.get("num_classes"), "in_channels": config["input_size"][0]}
    overlay = {"state_dict": dict(tensors)}
    return construct(name, {**options, **native}, pretrained=True, pretrained_cfg_overlay=overlay).state_dict()


def _pretrained_config(name: str) -> dict[str, Any]:
    architecture = name.partition(".")[0]
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(f"{architecture}.*")
        known = f" It has {first_few(tagged)}." if tagged else ""
        raise ModelError(f"timm has no weights called {name!r}.{suggest(name, tagged) or known}") from None
    return config.to_dict() if config else {}
