"""The steps that turn a file's tensors into one of the model's. A plan holds them as text: "rows 0 768"."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from pydantic import ConfigDict
from torch import Tensor


@dataclass(frozen=True)
class Entry:
    """One of the model's tensors, made from `sources` by `steps`. A source of None is zeros.

    `reason` is "name", "rename", or the evidence that paired the layers.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    target: str
    sources: tuple[str | None, ...]
    steps: tuple[str, ...] = ()
    reason: str = "name"

    def value(self, tensors: Mapping[str, Tensor], like: Tensor | None) -> Tensor:
        """Compute it from a file's tensors. `like` gives the shape if all its sources are zeros."""
        like = next((tensors[name] for name in self.sources if name is not None), like)
        assert like is not None
        parts = [torch.zeros_like(like) if name is None else tensors[name] for name in self.sources]
        return run_steps(parts, self.steps)


def _rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor[start:stop]


def _pick(tensor: Tensor, *rows: int) -> Tensor:
    if not rows or max(rows) >= len(tensor):
        raise ValueError(f"it has rows 0 to {len(tensor) - 1}")
    return tensor[list(rows)]


def _channels(tensor: Tensor, count: int) -> Tensor:
    from timm.models import adapt_input_conv

    return adapt_input_conv(count, tensor)


def _resize(tensor: Tensor, leading: int, height: int, width: int, new_height: int, new_width: int) -> Tensor:
    """Resample a grid of position vectors, leaving the `leading` vectors of class tokens as they are."""
    from timm.layers import resample_abs_pos_embed

    table = tensor.reshape(1, leading + height * width, tensor.shape[-1])
    if height * width == new_height * new_width:
        raise ValueError("both grids have the same number of places")
    return resample_abs_pos_embed(table, [new_height, new_width], [height, width], num_prefix_tokens=leading)


_STEPS: dict[str, Callable[..., Tensor]] = {
    "transpose": lambda tensor: tensor.t(),
    "permute": lambda tensor, *axes: tensor.permute(axes),
    "flip": lambda tensor, *axes: tensor.flip(axes),
    "ones": torch.ones_like,
    "reshape": lambda tensor, *shape: tensor.reshape(shape),
    "rows": _rows,
    "pick": _pick,
    "channels": _channels,
    "resize": _resize,
}
STEP_NAMES = ("join", *_STEPS)


def step(name: str, *numbers: int) -> str:
    return " ".join([name, *map(str, numbers)])


def run_steps(tensors: Sequence[Tensor], steps: Sequence[str]) -> Tensor:
    """Apply each step to every tensor; "join" stacks their rows into one. Raises ValueError if one cannot be done."""
    for text in steps:
        name, *numbers = text.split() or [""]
        if name not in STEP_NAMES or not all(number.isdecimal() for number in numbers):
            raise ValueError(f"{text!r} is not a step; the steps are {', '.join(STEP_NAMES)}, with whole numbers")
        try:
            if name == "join":
                tensors = [torch.cat(list(tensors))]
            else:
                tensors = [_STEPS[name](tensor, *map(int, numbers)) for tensor in tensors]
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise ValueError(f"the step {text!r} fails: {error}") from error
    if len(tensors) != 1:
        raise ValueError("several sources need the step 'join'")
    return tensors[0]
