"""Faster matrix products on AMD's processors, where torch's MKL leaves AVX-512 unused and its oneDNN does not."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

# Multiplications: below this, setting up oneDNN costs more than it saves.
_LEAST_WORK = 1 << 23
# Attention weights: past this they outgrow the caches, and a training step would keep too many.
_MOST_WEIGHTS = 1 << 24


def quick_products(device: torch.device) -> AbstractContextManager[Any]:
    """A context for running a model. It changes results by rounding alone."""
    return _ThroughOneDnn() if device.type == "cpu" and _is_slighted() else nullcontext()


@cache
def _is_slighted() -> bool:
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if function is F.linear and len(args) == 3 and _suits_linear(*args[:2]):
            # What torch.compile turns a linear layer into. The public way, `to_mkldnn`, copies every result.
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        if (
            function is F.scaled_dot_product_attention
            and len(args) == 3
            and _suits_attention(args[0], args[1], options)
        ):
            query, key, value = (each.bfloat16() for each in args)
            return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(dim=-1) @ value
        return function(*args, **options)


def _suits_linear(values: Tensor, weight: Tensor) -> bool:
    """bf16 goes through oneDNN anyway."""
    is_plain = all(
        type(each) in (Tensor, Parameter) and each.dtype == torch.float32 and each.is_cpu for each in (values, weight)
    )
    is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    is_large = values.ndim >= weight.ndim == 2 and values.numel() * len(weight) >= _LEAST_WORK
    return is_plain and is_inference and is_large


def _suits_attention(query: Tensor, key: Tensor, options: Mapping[str, Any]) -> bool:
    """The fused kernel calls MKL even in bf16."""
    is_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    is_plain = query.is_cpu and not any(isinstance(each, Tensor) or each for each in options.values())
    return is_bf16 and is_plain and query.shape[:-1].numel() * key.shape[-2] <= _MOST_WEIGHTS
