"""Find the layers at a model's two ends, and give a model ends of another size."""

from typing import Any

from torch import Tensor, nn

from visgraft.core.modules import unwrap
from visgraft.models.first_release import is_first_release
from visgraft.models.trial import run_without_effect

Layer = nn.Linear | nn.Conv2d

HEAD_NAMES = ("head", "heads", "classifier")


def find_head(module: nn.Module, *, example: Tensor | None = None) -> Layer | None:
    """The last layer, which gives the class scores. None if the model has no head, or averages two.

    Where the model does not say which it is, names and the order of definition decide. With `example`, a batch
    of inputs, it is the layer that runs last instead.
    """
    module = unwrap(module)
    if hasattr(module, "get_classifier"):
        declared = module.get_classifier()  # type: ignore[operator]
        return _last_layer(declared) if isinstance(declared, nn.Module) else None
    if hasattr(module, "feature_info"):
        return None
    *_, (last_name, last) = module.named_modules()
    if isinstance(last, nn.Identity) and {"fc", *HEAD_NAMES} & set(last_name.split(".")):
        return None
    if example is not None:
        return _last_to_run(module, example)
    named = [child for name, child in module.named_children() if name in HEAD_NAMES]
    return _last_layer(named[-1] if named else module)


def head_names(model: Any) -> list[str]:
    """The names of the layers that give class scores. A distilled model has two, and one of several branches more."""
    listed = getattr(model, "pretrained_cfg", {}).get("classifier")
    if isinstance(listed, tuple | list) and not is_first_release():
        layers = dict(model.named_modules())
        if names := [name for name in listed if isinstance(layers.get(name), Layer)]:
            return names
    declared = model.get_classifier() if hasattr(model, "get_classifier") else None
    heads = [_last_layer(head) for head in declared] if isinstance(declared, tuple) else [find_head(model)]
    return [name_of(model, head) for head in heads if head is not None]


def name_of(model: nn.Module, layer: nn.Module) -> str:
    """The dotted name of `layer` in `model`."""
    return next(name for name, module in model.named_modules() if module is layer)


def resized(layer: Layer, *, inputs: int | None = None, outputs: int | None = None) -> Layer:
    """A newly initialised layer like `layer`, with another number of inputs or outputs."""
    outputs, bias = outputs or layer.weight.shape[0], layer.bias is not None
    if isinstance(layer, nn.Linear):
        return nn.Linear(inputs or layer.in_features, outputs, bias)
    geometry = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation", "padding_mode")}
    return nn.Conv2d(inputs or layer.in_channels, outputs, bias=bias, **geometry)


def _last_layer(module: nn.Module) -> Layer | None:
    return next((layer for layer in reversed(list(module.modules())) if isinstance(layer, Layer)), None)


def _last_to_run(module: nn.Module, example: Tensor) -> Layer | None:
    ran: list[Layer] = []
    layers = [layer for layer in module.modules() if isinstance(layer, Layer)]
    hooks = [layer.register_forward_hook(lambda layer, *_: ran.append(layer)) for layer in layers]
    try:
        run_without_effect(module, example)
    finally:
        for hook in hooks:
            hook.remove()
    return ran[-1] if ran else None
