"""Whether a bias on the keys can change an attention's output.

Under a plain softmax it cannot: it adds the same to all of a query's scores. With rotary positions, or keys that are
normalised, it can. The model is asked which it has.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from visgraft.weights.target import tensors_of
from visgraft.weights.tracing.structure import trace_model
from visgraft.weights.tracing.tracer import tensors_in
from visgraft.weights.tracing.twin import call, quiet_run, twin_of

# Of the change that noise of the same size makes. Rounding stays a hundred times below it.
_NO_CHANGE = 1e-3
_OFFSET = 10


class _Offset(TorchFunctionMode):
    """Adds to some output rows of one weight: the same for every token, or not."""

    def __init__(self, weight: Tensor, rows: tuple[int, int], *, is_bias: bool) -> None:
        super().__init__()
        self._weight, self._rows, self._is_bias = weight, slice(*rows), is_bias

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (nn.functional.linear, torch.conv2d) and any(
            each is self._weight for each in tensors_in((args, kwargs))
        ):
            keys = (result if self._weight.ndim == 2 else result.movedim(1, -1))[..., self._rows]
            shape = keys.shape[-1:] if self._is_bias else keys.shape
            keys += _OFFSET * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return result


def keys_that_count(model: nn.Module, keys: Mapping[str, tuple[int, int]]) -> list[str]:
    """Of the weights whose given rows make keys, those where a bias is not shown to change nothing."""
    inputs, inert = trace_model(model).inputs, dict[str, bool]()

    def compare(name: str, weight: Tensor, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        changes = []
        for is_bias in (True, False):
            with _Offset(weight, keys[name], is_bias=is_bias):
                changed = module.forward(*args, **kwargs)
            changes.append((next(tensors_in(changed)) - next(tensors_in(output))).abs().max())
        inert[name] = inert.get(name, True) and bool(changes[0] < _NO_CHANGE * changes[1])

    if isinstance(inputs, Tensor):
        with suppress(Exception), quiet_run(model):  # The model's own code. What it does not reach stays in doubt.
            twin = twin_of(model, _in_single_precision)
            tensors = tensors_of(twin)
            for name in keys:
                path = name.split(".")
                attention = twin.get_submodule(".".join(path[: -2 if path[-1] == "weight" else -1]))
                attention.register_forward_hook(partial(compare, name, tensors[name]), with_kwargs=True)
            call(twin, inputs.to("cpu", torch.float32))
    return [name for name in keys if not inert.get(name)]


def _in_single_precision(tensor: Tensor) -> Tensor:
    value = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
    return nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value
