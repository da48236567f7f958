"""What a detector from transformers needs under half precision, and where only repeatable kernels may run."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# The layers whose outputs are coordinates. bf16 would put a corner up to 4 pixels off in an image of 1,333.
_BOX_LAYERS = (
    "bbox_predictor", "bbox_embed", "enc_bbox_head", "pre_bbox_head", "integral", "ref_point_head", "reference_points",
)  # fmt: skip


def keep_boxes_in_float32(model: Any) -> None:
    """Take the box heads, the matcher and the loss out of autocast. Outside it, nothing changes."""
    heads = [module for name, module in model.named_modules() if name.rpartition(".")[2] in _BOX_LAYERS]
    for layer in (layer for head in heads for layer in (head if isinstance(head, nn.ModuleList) else [head])):
        # Unlike a closure, a partial follows its layer into a copy of the model.
        layer.forward = partial(_in_float32, type(layer).forward, layer)
    model.loss_function = partial(_in_float32, model.loss_function)


def _in_float32(function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch._C._is_any_autocast_enabled():
        return function(*inputs, **options)
    device = next(each.device.type for each in (*inputs, *options.values()) if isinstance(each, Tensor))
    with torch.autocast(device, enabled=False):
        return function(*map(_widened, inputs), **{name: _widened(value) for name, value in options.items()})


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def repeatable_kernels(images: Tensor) -> Any:
    """A context for a detector's forward pass, which does something only in deterministic mode off the CPU."""
    return _Repeatable() if torch.are_deterministic_algorithms_enabled() and not images.is_cpu else nullcontext()


class _Repeatable(TorchFunctionMode):
    """Gives the results of two calls whose own CUDA kernels add in no fixed order."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if function is nn.functional.cross_entropy and args[0].ndim == 3:
            logits, classes, *more = args
            return function(logits.mT.flatten(0, 1), classes.flatten(), *more, **options)
        # YOLOS fits its table of positions to each batch.
        if function is nn.functional.interpolate and options.get("mode") == "bicubic" and args[0].requires_grad:
            return _in_float32(_bicubic_by_products, *args, **options)
        return function(*args, **options)


def _bicubic_by_products(table: Tensor, size: tuple[int, int], **options: Any) -> Tensor:
    """Resampling is linear along each axis, so resampling an identity matrix gives its weights."""
    rows, columns = (
        nn.functional.interpolate(torch.eye(old).to(table)[None, None], (new, old), **options)[0, 0]
        for old, new in zip(table.shape[2:], size, strict=True)
    )
    return rows @ table @ columns.T
