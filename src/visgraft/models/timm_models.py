"""Models from timm, by its names or from its repositories on the Hub."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from visgraft.core.errors import ModelError, WeightsError, first_few, suggest
from visgraft.models.blueprint import Blueprint
from visgraft.models.features import checked_indices
from visgraft.models.first_release import is_first_release
from visgraft.models.head import head_names
from visgraft.models.provider import ModelProvider, Options, checked_preprocessing, reading
from visgraft.models.spec import describe_fault
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.load import load_weights
from visgraft.weights.plan import WeightPlan
from visgraft.weights.sources import Location

_TIMM_NAMES = {"in_channels": "in_chans", "image_size": "img_size"}


class TimmModels(ModelProvider):
    """Owns timm's names, with or without a tag, and the repositories whose `config.json` has an `architecture`."""

    def owns(self, name: str) -> bool:
        return has_model(name)

    def names(self) -> list[str]:
        return timm.list_models()

    def construct(self, name: str, options: Options) -> nn.Module:
        return _create(name, options)

    def with_common_names(self, options: Options) -> dict[str, Any]:
        return _with_common_names(options)

    def describe(self, name: str) -> Blueprint:
        config = _pretrained_config(name)
        weights = config.get("url") or None
        if hub_id := config.get("hf_hub_id"):
            # Such repositories hold a safetensors copy of the file that timm names.
            file = config.get("hf_hub_filename") or ""
            file = file.replace("open_clip_pytorch_model.bin", "open_clip_model.safetensors")
            weights = f"hf:{hub_id}/{file}".rstrip("/")
        return Blueprint(name, {}, weights, preprocessing=read_preprocessing(config), license=config.get("license"))

    def describe_repository(self, location: Location) -> Blueprint | None:
        config = location.read_json("config.json")
        if "architecture" not in config:
            return None
        with reading("config.json", location):
            blueprint = _describe_config(config)
            kind = config.get("pretrained_cfg", config).get("interpolation")
        inexact = f"it resamples with the filter {kind}" if kind in ("lanczos", "box", "hamming") else None
        return replace(blueprint, preprocessing=self.read_preprocessing(location), inexact=inexact)

    def read_preprocessing(self, location: Location) -> dict[str, Any]:
        config = location.read_json("config.json")
        if "architecture" not in config:
            return {}
        with reading("config.json", location):
            return checked_preprocessing(read_preprocessing(config.get("pretrained_cfg", config)))

    def load_own(self, module: nn.Module, blueprint: Blueprint, checkpoint: Checkpoint, options: Options) -> WeightPlan:
        # timm knows how its own weights fit, and some lie beside the config of another library.
        checkpoint, refusal = replace(checkpoint, read_config=dict), None
        heads = tuple(f"{name}." for name in head_names(module))
        if all(name in checkpoint.tensors or name.startswith(heads) for name, _ in module.named_parameters()):
            try:
                return load_weights(module, checkpoint, **options)
            except WeightsError as error:
                refusal = error
        try:
            converted = _convert_own_weights(blueprint.name, blueprint.options, checkpoint.tensors)
        except Exception as error:  # Each of timm's models has its own conversion, with its own errors.
            raise refusal or WeightsError(
                f"cannot load {checkpoint.name} into {blueprint.name}: {describe_fault(error)}. "
                "Leave out the options that change its layers."
            ) from error
        return load_weights(module, replace(checkpoint, tensors=converted), **options)

    def features(self, module: Any, blueprint: Blueprint, out_indices: Sequence[int] | None) -> nn.Module:
        choice = {} if out_indices is None else {"out_indices": checked_indices(out_indices, len(module.feature_info))}
        backbone: Any = _create(blueprint.name, blueprint.options, features_only=True, **choice)
        # timm's wrappers put the model under a prefix, or flatten "stages.0" into "stages_0".
        weights = {name.replace(".", "_"): tensor for name, tensor in module.state_dict().items()}
        wanted = {name: name.replace(".", "_") for name in backbone.state_dict()}
        backbone.load_state_dict(
            {name: weights[flat if flat in weights else flat.partition("_")[2]] for name, flat in wanted.items()}
        )
        backbone.channels, backbone.strides = backbone.feature_info.channels(), backbone.feature_info.reduction()
        channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
        made = sorted(backbone.feature_info.out_indices)
        order = [made.index(index) for index in backbone.feature_info.out_indices]
        if channels_last or order != sorted(order):
            backbone.output_fmt = "NCHW"
            backbone.register_forward_hook(partial(_arrange, order, channels_last))
        return backbone


def has_model(name: str) -> bool:
    # timm reads a prefix such as "hf-hub:" or "local-dir:" as a place to load from.
    return not set(name) & set(":/\\") and timm.is_model(name)


def _describe_config(config: Mapping[str, Any]) -> Blueprint:
    """From the `config.json` that timm writes."""
    name, pretrained = config["architecture"], config.get("pretrained_cfg", config)
    if not has_model(name):
        raise ModelError(f"timm {timm.__version__} has no model {name!r}. Upgrade timm.")
    count = config.get("num_classes", pretrained.get("num_classes", 0))
    options = _with_common_names(config.get("model_args") or {}) | {"num_classes": count}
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
    return Blueprint(name, options, classes=classes)


def read_preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    known = {name: tuple(config[name]) for name in ("mean", "std") if name in config}
    fraction, mode = config.get("crop_pct") or 0.875, config.get("crop_mode")
    filters = ["bilinear", "nearest"]
    if is_first_release():
        fraction, mode, filters = min(fraction, 1.0), None if mode == "border" else mode, ["bilinear"]
    return known | {
        "size": tuple(config.get("input_size", (3, 224, 224))[1:]),
        "crop_fraction": fraction,
        "crop_mode": mode if mode in ("squash", "border") else "center",
        "interpolation": config.get("interpolation") if config.get("interpolation") in filters else "bicubic",
    }


def _with_common_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give timm's `in_chans` and `img_size` the names that they have for every model."""
    common = {theirs: ours for ours, theirs in _TIMM_NAMES.items()}
    return {common.get(key, key): value for key, value in options.items()}


def timm_arguments(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {_TIMM_NAMES.get(key, key): value for key, value in options.items()}
    if not _pretrained_config(name).get("fixed_input_size"):
        arguments.pop("img_size", None)
    if (size := arguments.get("img_size")) and not isinstance(size, int):
        # Some models take only a number.
        arguments["img_size"] = size[0] if size[0] == size[1] else tuple(size)
    return arguments


def _create(name: str, options: Mapping[str, Any], **extra: Any) -> nn.Module:
    arguments = timm_arguments(name, options)
    eps = arguments.pop("eps", None)
    model = timm.create_model(name, **arguments, **extra)
    # Most of timm's models take an eps only inside a function, which neither a setting nor a model file can hold.
    for module in model.modules() if eps is not None else ():
        if isinstance(module, nn.LayerNorm | nn.BatchNorm2d | nn.GroupNorm | timm.layers.RmsNorm):
            module.eps = eps
    return model


def _convert_own_weights(name: str, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put a timm model's published weights through timm's own conversion.

    Some are in an older layout or another library's, and Swin's window tables depend on the image size.
    """
    config = _pretrained_config(name)
    native = {"num_classes": config.get("num_classes"), "in_channels": config["input_size"][0]}
    overlay = {"state_dict": dict(tensors)}
    return _create(name, {**options, **native}, pretrained=True, pretrained_cfg_overlay=overlay).state_dict()


def _arrange(order: list[int], channels_last: bool, module: nn.Module, inputs: Any, maps: list[Tensor]) -> list[Tensor]:
    """timm gives the maps in the order that it made them, and Swin's with their channels last."""
    return [maps[index].permute(0, 3, 1, 2) if channels_last else maps[index] for index in order]


def _pretrained_config(name: str) -> dict[str, Any]:
    architecture = name.partition(".")[0]
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(f"{architecture}.*")
        known = f" It has {first_few(tagged)}." if tagged else ""
        raise ModelError(f"timm has no weights called {name!r}.{suggest(name, tagged) or known}") from None
    return config.to_dict() if config else {}
