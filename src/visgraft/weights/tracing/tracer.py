"""Following weights and inputs through a run. It watches torch's functions, so it needs no modules and no graph."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from visgraft.weights.flow import Use, union
from visgraft.weights.tracing.flattening import Flattenings
from visgraft.weights.tracing.gates import GateFinder

_MOVES = re.compile(
    r"view|reshape|permute|transpose|contiguous|(un)?flatten|(un)?squeeze|expand|to|float|type_as|clone|detach|"
    r"dropout.*|get(item)?|unbind|chunk|split|movedim"
)
_ON_MAPS = frozenset({"conv2d", "conv_transpose2d", "batch_norm", "group_norm"})
_LONGEST_ROUTE = 8


class Origin(NamedTuple):
    """What a value depends on. `weights` are those of a value that has not met the input yet."""

    is_data: bool
    weights: tuple[str, ...] = ()
    feeders: int = 0
    upstream: int = 0
    route: tuple[str, ...] = ()


class Call(NamedTuple):
    """An operation on values that depend on the input.

    Attributes:
        input: The first such value.
        weights: The tensors that it brings in for the first time.
        route: The operations on `input` since the last layer.
        origin: That of its results.
    """

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    input: Tensor
    weights: tuple[str, ...]
    route: tuple[str, ...]
    origin: Origin


class Observer:
    """Sees each call of a run. This one only carries it out."""

    def __call__(self, call: Call, function: Callable[..., Any]) -> Any:
        return function(*call.args, **call.kwargs)


class Tracer(TorchFunctionMode):
    """While it is active, `flow` fills with the uses of `weights` on `inputs`."""

    def __init__(self, weights: Mapping[str, Tensor], inputs: object, observer: Observer) -> None:
        super().__init__()
        self.flow: dict[str, Use] = {}
        self._observer = observer
        self._turns = 0
        self._gates = GateFinder()
        self._flattenings = Flattenings()
        self._origins = WeakIdKeyDictionary()
        names = defaultdict(list)
        for name, tensor in weights.items():
            names[id(tensor)].append(name)
            self._origins[tensor] = Origin(False, tuple(names[id(tensor)]))
        # A library wraps and slices the tensors that it is given, which leaves them where they are in memory.
        self._by_address = sorted(
            (tensor.data_ptr(), tensor.nbytes, tuple(names[id(tensor)]))
            for tensor in weights.values()
            if _has_address(tensor)
        )
        for tensor in tensors_in(inputs):
            self._origins[tensor] = Origin(True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name in ("get", "size", "dim") and not isinstance(plain := func(*args, **kwargs), Tensor):
            return plain
        given = [(tensor, self._origin_of(tensor)) for tensor in tensors_in((args, kwargs))]
        data = [(tensor, origin) for tensor, origin in given if origin.is_data]
        weights = tuple(dict.fromkeys(weight for _, origin in given for weight in origin.weights))
        if not data:
            result, origin = func(*args, **kwargs), Origin(False, weights)
        else:
            result, origin = self._meet(func, name, args, kwargs, data, weights)
        for tensor in tensors_in(args[0] if name == "setitem" else result):
            self._origins[tensor] = origin
        return result

    def _meet(
        self, func: Any, name: str, args: Any, kwargs: Any, data: list[tuple[Tensor, Origin]], weights: tuple[str, ...]
    ) -> tuple[Any, Origin]:
        feeders, upstream = union(each.feeders for _, each in data), union(each.upstream for _, each in data)
        route = max((each.route for _, each in data), key=len)
        new = tuple(weight for weight in weights if weight not in self.flow)
        turn = 1 << self._turns if new else 0
        self._turns += bool(new)
        if used := turn | union(self.flow[weight].turns for weight in weights if weight in self.flow):
            origin = Origin(True, (), used, upstream | used)
        else:
            longer = route if _MOVES.fullmatch(name) else (*route, name)
            origin = Origin(True, (), feeders, upstream, longer[-_LONGEST_ROUTE:])
        result = self._observer(Call(name, args, kwargs, data[0][0], new, route, origin), func)
        area = result.shape[2] * result.shape[3] if name in _ON_MAPS and result.ndim == 4 else 0
        flattening = self._flattenings.of(data[0][0]) if new else None
        self._flattenings.follow(name, func, args, kwargs, [tensor for tensor, _ in data], result)
        self.flow.update(dict.fromkeys(new, Use(turn, feeders, upstream, area, route, flattening=flattening)))
        if weights:
            self._gates.start(name, weights[0], feeders, result)
        else:
            found = self._gates.follow(name, [tensor for tensor, _ in data], list(tensors_in(result)))
            self.flow.update({weight: replace(self.flow[weight], gate=gate) for weight, gate in found.items()})
        return result, origin

    def _origin_of(self, tensor: Tensor) -> Origin:
        if (known := self._origins.get(tensor)) is not None:
            return known
        if _has_address(tensor) and (place := bisect_right(self._by_address, (tensor.data_ptr(), torch.inf))):
            start, size, names = self._by_address[place - 1]
            if tensor.data_ptr() < start + size:
                return Origin(False, names)
        return Origin(False)


def tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def _has_address(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_cpu and tensor.is_contiguous()
