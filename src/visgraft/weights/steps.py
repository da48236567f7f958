"""The steps that turn a file's tensors into one of the model's. A plan holds them as text: "rows 0 768"."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from pydantic import ConfigDict
from torch import Tensor

_MOVING = ("join", "transpose", "permute", "flip", "reshape", "rows", "pick", "pad", "zeros", "fill")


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

    @property
    def is_computed(self) -> bool:
        """Whether its values come from arithmetic, which may round otherwise on another machine."""
        return any(_parsed(text)[0] not in _MOVING for text in self.steps)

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
    table = tensor.reshape(1, leading + height * width, tensor.shape[-1])
    # As timm does it, but some of its versions leave a table alone that keeps its number of places.
    grid = table[:, leading:].float().unflatten(1, (height, width)).permute(0, 3, 1, 2)
    grid = torch.nn.functional.interpolate(grid, (new_height, new_width), mode="bicubic", antialias=True)
    return torch.cat([table[:, :leading], grid.flatten(2).mT.to(table.dtype)], dim=1)


def _weight_norm(direction: Tensor, length: Tensor) -> Tensor:
    """The norm is taken over the axes that `length` lacks."""
    return direction * (length / direction.square().sum_to_size(length.shape).sqrt())


def _spectral_norm(weight: Tensor, left: Tensor, right: Tensor, axis: int) -> Tensor:
    return weight / (left @ weight.movedim(axis, 0).flatten(1) @ right)


_STEPS: dict[str, Callable[..., Tensor]] = {
    "transpose": lambda tensor: tensor.t(),
    "permute": lambda tensor, *axes: tensor.permute(axes),
    "flip": lambda tensor, *axes: tensor.flip(axes),
    "fill": torch.full_like,
    "reshape": lambda tensor, *shape: tensor.reshape(shape),
    "rows": _rows,
    "zeros": lambda tensor, *shape: tensor.new_zeros(shape),
    "pad": lambda tensor, count: torch.cat([tensor.new_zeros(count, *tensor.shape[1:]), tensor]),
    "pick": _pick,
    "channels": _channels,
    "resize": _resize,
}
# These make one tensor out of so many neighbours.
_MERGES: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "add": (2, lambda one, other, factor=1: one + factor * other),
    "multiply": (2, torch.mul),
    "lora": (3, lambda base, down, up, scale: base + scale * (up.flatten(1) @ down.flatten(1)).reshape(base.shape)),
    "weightnorm": (2, _weight_norm),
    "spectralnorm": (3, _spectral_norm),
}
STEP_NAMES = ("join", *_STEPS, *_MERGES)
_STEP = re.compile(r"(\w+)((?: -?\d+(?:\.\d+)?(?:e[-+]?\d+)?)*)(?: at (\d+))?")


def step(name: str, *numbers: float, at: int | None = None) -> str:
    return " ".join([name, *map(str, numbers), *([] if at is None else ["at", str(at)])])


def run_steps(tensors: Sequence[Tensor], steps: Sequence[str]) -> Tensor:
    """Raises ValueError if a step cannot be done.

    A step changes every tensor, or merges the first few; "join" stacks the rows of all, or of so many. With "at N"
    it starts from tensor N, counted from 0, and changes only that one.
    """
    tensors = list(tensors)
    for text in steps:
        name, numbers, at = _parsed(text)
        start = at or 0
        try:
            if name in _STEPS:
                for index in range(len(tensors)) if at is None else [at]:
                    tensors[index] = _STEPS[name](tensors[index], *numbers)
                continue
            count = _operand_count(name, numbers, len(tensors) - start)
            operands = [tensors[index] for index in range(start, start + count)]
            if name == "join":
                merged = torch.cat(operands)
            else:
                precise = [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in operands]
                dtype = reduce(torch.promote_types, (tensor.dtype for tensor in precise))
                merged = _MERGES[name][1](*(tensor.to(precise[0].device, dtype) for tensor in precise), *numbers)
            tensors[start : start + count] = [merged]
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise ValueError(f"the step {text!r} fails: {error}") from error
    if len(tensors) != 1:
        raise ValueError("several sources need the step 'join'")
    return tensors[0]


def combined(target: str, operands: Sequence[Entry], steps: Sequence[str], reason: str = "name") -> Entry:
    """The entry that makes each of `operands`, and then takes them through `steps`."""
    sources = tuple(name for operand in operands for name in operand.sources)
    if len(operands) == 1 or (len(sources) == len(operands) and len({operand.steps for operand in operands}) == 1):
        return Entry(target, sources, (*operands[0].steps, *steps), reason)
    own = []
    for place, operand in enumerate(operands):
        left = len(operand.sources)
        for name, numbers, at in map(_parsed, operand.steps):
            if name in _STEPS:
                own += [step(name, *numbers, at=place + index) for index in (range(left) if at is None else [at])]
            else:
                count = _operand_count(name, numbers, left - (at or 0))
                own.append(step(name, *([count] if name == "join" else numbers), at=place + (at or 0)))
                left -= count - 1
    return Entry(target, sources, (*own, *steps), reason)


def _parsed(text: str) -> tuple[str, list[float], int | None]:
    match = _STEP.fullmatch(" ".join(text.split()))
    if not match or match[1] not in STEP_NAMES or not (match[1] in _MERGES or re.fullmatch(r"[\d ]*", match[2])):
        raise ValueError(f"{text!r} is not a step; the steps are {', '.join(STEP_NAMES)}, with whole numbers")
    numbers = [int(number) if number.isdecimal() else float(number) for number in match[2].split()]
    return match[1], numbers, int(match[3]) if match[3] else None


def _operand_count(name: str, numbers: Sequence[float], available: int) -> int:
    return _MERGES[name][0] if name in _MERGES else int(numbers[0]) if numbers else available


def grid_of(cells: int, aspect: float) -> tuple[int, int]:
    """The grid of positions, `aspect` times as wide as high, that comes nearest to so many cells."""
    return round((cells / aspect) ** 0.5), round((cells * aspect) ** 0.5)
