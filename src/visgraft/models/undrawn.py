"""Building a model whose parameters are all about to be replaced."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

# The last makes a truncated normal of a uniform draw, and leaves zero as it is.
_DRAWS = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_")


class Undrawn(TorchFunctionMode):
    """Under it, a parameter gets zeros in place of random values, which are most of the time that building takes."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:  # fmt: skip
        tensor = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(tensor, nn.Parameter) and getattr(func, "__name__", "") in _DRAWS:
            with torch.no_grad():
                return tensor.zero_()
        return func(*args, **(kwargs or {}))
