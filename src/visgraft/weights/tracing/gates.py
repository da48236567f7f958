"""Seeing which rows of a linear layer go through an activation and then multiply which others."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from visgraft.weights.flow import Gate

_ACTIVATIONS = frozenset({"silu", "gelu", "relu", "sigmoid", "mish", "hardswish"})
_SPLITS = frozenset({"chunk", "split", "tensor_split", "getitem", "narrow"})
_KEEPS = frozenset({"dropout", "contiguous", "to", "float"})


class _Output(NamedTuple):
    """A layer's output, or one half of it. `axis` runs over the layer's rows."""

    weight: str
    feeders: int
    axis: int
    half: int | None = None
    is_activated: bool = False


class GateFinder:
    def __init__(self) -> None:
        self._outputs = WeakIdKeyDictionary()

    def start(self, function: str, weight: str, feeders: int, result: Tensor) -> None:
        """Note the output of a layer."""
        if function in ("linear", "conv2d"):
            self._outputs[result] = _Output(weight, feeders, -1 if function == "linear" else 1)

    def follow(self, function: str, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> dict[str, Gate]:
        """Note an operation without weights, and give the gate that it completes, by the name of its weight."""
        known = [output for tensor in inputs if (output := self._outputs.get(tensor))]
        if len(known) != len(inputs):
            return {}
        first = known[0]
        if function in ("mul", "imul") and len(known) == 2 and inputs[0].shape == inputs[1].shape:
            value, gate = sorted(known, key=lambda output: output.is_activated)
            if gate.is_activated and not value.is_activated and gate.feeders == value.feeders:
                if gate.weight == value.weight and {gate.half, value.half} == {0, 1}:
                    return {gate.weight: Gate(None, gate.half == 0)}
                if gate.weight != value.weight and gate.half is value.half is None:
                    return {gate.weight: Gate(value.weight, True)}
        is_whole = first.half is None and not first.is_activated
        for result in results:
            if function in _ACTIVATIONS or function in _KEEPS:
                self._outputs[result] = first._replace(is_activated=first.is_activated or function in _ACTIVATIONS)
            elif is_whole and _is_half(result, inputs[0], first.axis):
                if function == "glu":
                    return {first.weight: Gate(None, False)}
                if function in _SPLITS and result.stride() == inputs[0].stride():
                    half = int(result.storage_offset() != inputs[0].storage_offset())
                    self._outputs[result] = first._replace(half=half)
        return {}


def _is_half(part: Tensor, whole: Tensor, axis: int) -> bool:
    return part.ndim == whole.ndim and 2 * part.numel() == whole.numel() and 2 * part.shape[axis] == whole.shape[axis]
