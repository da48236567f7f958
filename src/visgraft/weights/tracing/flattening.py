"""Following a map's axes until it is flattened, which shows the order of the features that the next layer takes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from visgraft.weights.flow import UNKNOWN_ORDER, Flattening

_TURNS = frozenset({"permute", "transpose", "movedim", "moveaxis", "swapaxes"})
_RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})
_MOST_MOVES = 8

Move = Callable[[Tensor], Tensor]


class _Map(NamedTuple):
    """A 4-D value. `axes` are "nchw" in its own order, or empty if it was made from a vector of features."""

    axes: str = "nchw"


class _Flat(NamedTuple):
    """A value that was a map of these `axes` and `shape`, before `moves`. Without axes, it holds a part of one."""

    axes: str = ""
    shape: tuple[int, ...] = ()
    moves: tuple[Move, ...] = ()


class Flattenings:
    """Sees each call on values that depend on the input."""

    def __init__(self) -> None:
        self._known: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def of(self, value: Tensor) -> Flattening | None:
        """None unless the features of `value` are the channels and pixels of a map, in an order that matters."""
        known = self._known.get(value)
        if known is None or not known.axes:
            return known and UNKNOWN_ORDER
        if isinstance(known, _Map) or value.ndim != 2 or len(value) != known.shape[0]:
            return None
        sizes = dict(zip(known.axes, known.shape, strict=True))
        if sizes["c"] in (1, value.shape[1]):
            return None
        places = torch.arange(value.numel()).view([sizes[axis] for axis in "nchw"])
        moved = places.permute(["nchw".index(axis) for axis in known.axes]).contiguous()
        for move in known.moves:
            moved = move(moved).contiguous()
        for order in map("".join, permutations("chw")):
            if torch.equal(places[0].permute(["chw".index(axis) for axis in order]).flatten(), moved[0]):
                return Flattening(order, (sizes["c"], sizes["h"], sizes["w"]))
        return UNKNOWN_ORDER

    def follow(
        self,
        name: str,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        inputs: Sequence[Tensor],
        result: object,
    ) -> None:
        if not isinstance(result, Tensor):
            return
        value = next((each for each in inputs if each in self._known), inputs[0])
        known = self._known.get(value, _Map() if value.ndim == 4 else None)
        rest = tuple(args[1:])

        def move(tensor: Tensor) -> Tensor:
            moved = function(tensor, *rest, **kwargs)
            assert isinstance(moved, Tensor)
            return moved

        moves = name in _TURNS | _RESHAPES and bool(args) and args[0] is value and result.dtype == value.dtype
        if isinstance(known, _Map) and result.ndim == 4:
            if name in _TURNS and moves and known.axes:
                known = _Map("".join(known.axes[size - 2] for size in move(torch.empty(2, 3, 4, 5)).shape))
            self._known[result] = _Map() if name.startswith("conv") else known
        elif isinstance(known, _Map):
            if moves and known.axes and known.axes[0] == "n" and result.ndim < 4:
                self._known[result] = _Flat(known.axes, tuple(value.shape), (move,))
        elif moves and value.ndim == 2 and result.ndim == 4 and len(value) == len(result):
            if result.shape[1] not in (1, prod(result.shape[1:])) and known is None:
                self._known[result] = _Map("")
        elif known is not None and result.ndim < 4:
            if moves and len(known.moves) < _MOST_MOVES:
                self._known[result] = known._replace(moves=(*known.moves, move))
            elif name not in ("linear", "matmul", "addmm", "mm") and result.shape == value.shape and not moves:
                self._known[result] = known
            elif name in ("cat", "concat", "concatenate") and any(map(self.of, inputs)):
                self._known[result] = _Flat()
