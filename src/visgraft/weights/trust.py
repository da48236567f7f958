"""What a description written by a stranger may ask for, unless the user trusts it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from visgraft.core.errors import ModelError

_LARGEST_NUMBER = 2**20
_SPARE_VALUES = 50_000_000
_SPARE_TENSORS = 1000
_DEEPEST_CONFIG = 3

# Even a True or a small number can make a constructor fetch or open something under one of these.
_REACHES_OUT = re.compile(
    r"pretrained(?!_window)|weights|checkpoint_|download|path(?!_rate)|file|dir\b|cache|url|hub|remote|backbone"
    r"|implementation|quantiz|device|config|cfg|use_kernels|^_",
    re.IGNORECASE,
)
# Text is allowed only where it picks one of a library's own layers.
_PICKS_A_LAYER = re.compile(r"(.*_)?(act|activation|layer|layers|pool|pooling|type|types|mode|padding|init|fmt|embed)")
_WORD = re.compile(r"\w{0,40}", re.ASCII)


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


def only_shapes_layers(key: str, value: object) -> bool:
    """Whether an option can do no more than choose layers and their sizes."""
    if value is None or value is False:
        return True
    return not _REACHES_OUT.search(key) and is_plain(value, words=bool(_PICKS_A_LAYER.fullmatch(key)))


def is_plain(value: object, *, words: bool, depth: int = 0) -> bool:
    """Whether it is made of modest numbers and, with `words`, single words."""
    if isinstance(value, list | tuple):
        return depth < 3 and all(is_plain(item, words=words, depth=depth + 1) for item in value)
    if isinstance(value, str):
        return words and bool(_WORD.fullmatch(value))
    return value is None or (isinstance(value, int | float) and abs(value) <= _LARGEST_NUMBER)


def harmless_part(config: Mapping[str, object], depth: int = 0) -> dict[str, object]:
    """A library's config without whatever could do more than shape layers, down through the configs that it holds."""
    kept: dict[str, object] = {}
    for key, value in config.items():
        # Elsewhere a backbone's name makes transformers ask the Hub for it.
        names_timm_model = key == "backbone" and config.get("model_type") == "timm_backbone"
        is_safe = names_timm_model or not _REACHES_OUT.search(key.removeprefix("backbone_"))
        if isinstance(value, dict):
            if key.endswith(("_config", "_parameters")) and "quantiz" not in key and depth < _DEEPEST_CONFIG:
                kept[key] = harmless_part(value, depth + 1)
        elif is_safe and is_plain(value, words=True):
            kept[key] = value
    return kept
