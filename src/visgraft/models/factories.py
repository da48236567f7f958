"""Models that a function or class builds: registered ones, torchvision's, and any other import path."""

import inspect
from collections.abc import Callable
from typing import Any

import torchvision
from torch import nn

from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.registry import Registry, import_name
from visgraft.models.blueprint import Blueprint
from visgraft.models.head import find_head, name_of, resized
from visgraft.models.provider import ModelProvider, Options

MODELS = Registry("model")

_TORCHVISION = "torchvision.models:"
_SPELLINGS = {
    "num_classes": ("num_classes", "n_classes", "num_labels"),
    "in_channels": ("in_channels", "in_chans", "num_channels"),
    "image_size": ("image_size", "img_size"),
}


class Factories(ModelProvider):
    """Owns the names in `MODELS`, and every "package.module:factory"."""

    may_load_weights = True

    def owns(self, name: str) -> bool:
        return name in MODELS or ":" in name

    def names(self) -> list[str]:
        return [*MODELS.names(), *_torchvision_classifiers()]

    def imports_code(self, name: str) -> bool:
        return name not in MODELS and name not in _torchvision_classifiers()

    def describe(self, name: str) -> Blueprint:
        if name.startswith(("hf-hub:", "hf_hub:")):
            raise ModelError(f"unknown model {name!r}. Write hf:{name.partition(':')[2]}.")
        if name in MODELS or name not in _torchvision_classifiers():
            return Blueprint(name)
        short_name = name.removeprefix(_TORCHVISION)
        weights = torchvision.models.get_model_weights(short_name).DEFAULT
        transform = weights.transforms()
        side = transform.crop_size[0]
        preprocessing = {
            "size": (side, side),
            "crop_fraction": min(side / transform.resize_size[0], 1.0),
            "interpolation": transform.interpolation.value,
        }
        # torchvision sets these itself when it loads the weights. The side heads would make the output a tuple.
        inception = {"transform_input": True, "aux_logits": False, "init_weights": False}
        options = inception if short_name in ("googlenet", "inception_v3") else {}
        return Blueprint(name, options, weights.url, preprocessing=preprocessing)

    def construct(self, name: str, options: Options) -> nn.Module:
        """A factory that does not take a common option has its first or last layer replaced."""
        factory = _find_factory(name)
        arguments = {key: value for key, value in options.items() if key not in _SPELLINGS}
        common = {key: options[key] for key in _SPELLINGS if options.get(key) is not None}
        if (size := common.get("image_size")) and not isinstance(size, int):
            common["image_size"] = size[0] if size[0] == size[1] else tuple(size)
        for key, keyword in _keywords_taken(name, factory).items():
            # Few factories take 0 classes to mean no head.
            if common.get(key):
                arguments[keyword] = common.pop(key)
        if "input_size" in arguments and name == f"{_TORCHVISION}maxvit_t" and isinstance(arguments["input_size"], int):
            arguments["input_size"] = (arguments["input_size"],) * 2

        checked = Registry("model")
        checked.register(factory, name=name)
        model = checked.build(name, arguments)
        if not isinstance(model, nn.Module):
            raise ModelError(f"{name} returned a {type(model).__name__}. It must return a torch.nn.Module.")
        if "num_classes" in common:
            _fit_head(model, name, common["num_classes"])
        if common.get("in_channels", 3) != 3:
            _fit_first_convolution(model, name, common["in_channels"])
        return model


def _torchvision_classifiers() -> list[str]:
    return [_TORCHVISION + name for name in torchvision.models.list_models(torchvision.models)]


def _find_factory(name: str) -> Callable[..., Any]:
    try:
        factory = MODELS.get(name) if name in MODELS else import_name(name)
    except ConfigError as error:
        raise ModelError(str(error)) from error
    if not callable(factory) or isinstance(factory, nn.Module):
        raise ModelError(f"{name} is a {type(factory).__name__}. Name a function or class that builds the model.")
    return factory


def _keywords_taken(name: str, factory: Callable[..., Any]) -> dict[str, str]:
    """For each common option that the factory takes, its keyword."""
    if name in _torchvision_classifiers():
        sized = {"vit": {"image_size": "image_size"}, "maxvit": {"image_size": "input_size"}}
        return {"num_classes": "num_classes", **sized.get(name.removeprefix(_TORCHVISION).partition("_")[0], {})}
    parameters = inspect.signature(factory).parameters
    taken = {key: keyword for key, keywords in _SPELLINGS.items() for keyword in keywords if keyword in parameters}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        taken.setdefault("num_classes", "num_classes")
    return taken


def _fit_head(model: nn.Module, name: str, count: int) -> None:
    head = find_head(model)
    if head is None and count == 0:
        return
    if head is None or head is model:
        raise ModelError(f"cannot give {name} {count} classes: it has no head. Let its factory take `num_classes`.")
    if head.weight.shape[0] != count:
        model.set_submodule(name_of(model, head), resized(head, outputs=count) if count else nn.Identity())


def _fit_first_convolution(model: nn.Module, name: str, channels: int) -> None:
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is not None and first.in_channels == channels:
        return
    if first is None or type(first) is not nn.Conv2d or (first.in_channels, first.groups) != (3, 1):
        raise ModelError(
            f"cannot give {name} {channels} input channels: it does not start with a plain convolution of RGB. "
            "Let its factory take `in_channels`."
        )
    model.set_submodule(name_of(model, first), resized(first, inputs=channels))
