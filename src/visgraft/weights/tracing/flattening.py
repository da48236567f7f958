"""Following a map's axes until it is flattened, which shows the order of the features that the next layer takes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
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
    """A 4-D value. `axes` are "nchw" in its own order, or empty if a reshape has lost them."""

    axes: str = "nchw"
    was_vector: bool = False


class _Flat(NamedTuple):
    """A value that was a map of these `axes` and `shape`, before `moves`. Without axes, its order is lost."""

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
        if not isinstance(known, _Flat):
            return UNKNOWN_ORDER if known is not None and known.was_vector else None
        if not known.axes:
            return UNKNOWN_ORDER
        if value.ndim != 2 or len(value) != known.shape[0]:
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
        is_spread = sum(size > 1 for size in (result if result.ndim == 4 else value).shape[1:]) > 1
        if result.ndim == 4 and name.startswith("conv"):
            self._known[result] = _Map()
        elif result.ndim == 4 and (value.ndim != 4 or (name in _RESHAPES and result.shape != value.shape)):
            is_vector = moves and value.ndim == 2 and len(value) == len(result) and known is None
            self._known[result] = _Map("", is_vector and is_spread)
        elif isinstance(known, _Map) and result.ndim == 4:
            if name in _TURNS and moves and known.axes:
                known = _Map("".join(known.axes[size - 2] for size in move(torch.empty(2, 3, 4, 5)).shape))
            # A pool takes channels first, so it shows the axes again.
            self._known[result] = _Map() if name.endswith("pool2d") and not known.was_vector else known
        elif isinstance(known, _Map):
            if moves and known.axes.startswith("n") and result.ndim < 4:
                self._known[result] = _Flat(known.axes, tuple(value.shape), (move,))
            elif moves and is_spread and result.ndim == 2 and len(result) == len(value) > 0:
                self._known[result] = _Flat()
        elif known is not None and result.ndim < 4:
            if moves and len(known.moves) < _MOST_MOVES:
                self._known[result] = known._replace(moves=(*known.moves, move))
            elif name not in ("linear", "matmul", "addmm", "mm") and result.shape == value.shape and not moves:
                self._known[result] = known
            elif name in ("cat", "concat", "concatenate") and any(map(self.of, inputs)):
                self._known[result] = _Flat()
