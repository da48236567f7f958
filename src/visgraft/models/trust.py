"""What a description written by a stranger may ask for, unless the user trusts it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from visgraft.core.errors import ModelError
from visgraft.models import detectors, factories, timm_models

_ADVICE = "If you trust whoever made it, pass --trust-code (trust_code=True in Python)."
_LARGEST_NUMBER = 2**20
_SPARE_VALUES = 50_000_000
_SPARE_TENSORS = 1000

# Even a True or a small number can make a constructor fetch or open something under one of these.
_REACHES_OUT = re.compile(
    r"pretrained(?!_window)|weights|checkpoint_|download|path(?!_rate)|file|dir\b|cache|url|hub|remote|backbone"
    r"|implementation|quantiz|device|config|cfg|use_kernels|^_",
    re.IGNORECASE,
)
# Text is allowed only where it picks one of a library's own layers.
_PICKS_A_LAYER = re.compile(r"(.*_)?(act|activation|layer|layers|pool|pooling|type|types|mode|padding|init|fmt|embed)")
_NAMES_A_PART = re.compile(r"out_features|stage_names|\w*activation_function|decoder_method")
_BACKBONE_TYPES = ("timm_backbone", "resnet", "rt_detr_resnet", "hgnet_v2", "swin", "convnext", "convnextv2")
_WORD = re.compile(r"\w{0,40}", re.ASCII)


def check_trusted(name: str, options: Mapping[str, Any], origin: str) -> None:
    """Raise unless building `name` with `options` only makes layers: no import, no file, no download."""
    if ":" in name and name not in factories.MODELS and not factories.is_torchvision_classifier(name):
        raise ModelError(f"{origin} asks to import and call {name!r}, which could run any code. {_ADVICE}")
    is_harmless = _suits_a_detector if detectors.is_detector(name) else _suits_a_classifier
    for key, value in options.items():
        if not is_harmless(key, value):
            raise ModelError(
                f"{origin} sets the option {key!r}, which could make the model read, download or run something. "
                + _ADVICE
            )


@contextmanager
def size_limited(tensors: Mapping[str, Tensor], origin: str) -> Iterator[None]:
    """Stop building a model as soon as it is far larger than the weights that are to fill it."""
    values_left = 2 * sum(tensor.numel() for tensor in tensors.values()) + _SPARE_VALUES
    tensors_left = 4 * len(tensors) + _SPARE_TENSORS
    builder = get_ident()

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal values_left, tensors_left
        if parameter is None or get_ident() != builder or nn.parameter.is_lazy(parameter):
            return
        values_left, tensors_left = values_left - parameter.numel(), tensors_left - 1
        if values_left < 0 or tensors_left < 0:
            raise ModelError(f"{origin} describes a model far larger than its weights. Download or copy it again.")

    with register_module_parameter_registration_hook(count):
        yield


def _suits_a_classifier(key: str, value: object) -> bool:
    if value is None or value is False:
        return True
    return not _REACHES_OUT.search(key) and _is_plain(value, words=bool(_PICKS_A_LAYER.fullmatch(key)))


def _suits_a_detector(key: str, value: object, *, nested: bool = False) -> bool:
    """A detector describes its backbone too: by timm's name for it, or by a config of its own."""
    if key == "backbone" and isinstance(value, str):
        return timm_models.has_model(value)
    if key == "backbone_config" and isinstance(value, Mapping) and not nested:
        settings_are_plain = all(_suits_a_detector(*item, nested=True) for item in value.items())
        return settings_are_plain and value.get("model_type") in _BACKBONE_TYPES
    if key == "freeze_backbone_batch_norms" or _NAMES_A_PART.fullmatch(key):
        return _is_plain(value, words=True)
    return _suits_a_classifier(key, value)


def _is_plain(value: object, *, words: bool, depth: int = 0) -> bool:
    if isinstance(value, list | tuple):
        return depth < 3 and all(_is_plain(item, words=words, depth=depth + 1) for item in value)
    if isinstance(value, str):
        return words and bool(_WORD.fullmatch(value))
    return value is None or (isinstance(value, int | float) and abs(value) <= _LARGEST_NUMBER)
