"""What each layer of a network is seen to do in a run: its settings, and a summary of what it takes and gives."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from visgraft.weights.tracing.tracer import Call, Observer, tensors_in

MOST_COPIES = 2

_QUANTILES = 257
_SAMPLE = 4096
# Where each function takes the settings that a weight's shape cannot show.
_SETTINGS = {
    "conv2d": {"stride": 3, "padding": 4, "dilation": 5},
    "batch_norm": {"eps": 7},
    "layer_norm": {"eps": 4},
    "group_norm": {"eps": 4},
    "rms_norm": {"eps": 3},
}
# Under timm's names, as are the activations.
_POOLING = (("mean", "avg"), ("avg_pool", "avg"), ("max", "max"))
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda values: functional.gelu(values, approximate="tanh"),
    "quick_gelu": lambda values: values * torch.sigmoid(1.702 * values),
    "silu": functional.silu,
    "hard_swish": functional.hardswish,
    "mish": functional.mish,
    "elu": functional.elu,
    "tanh": torch.tanh,
}


class Summary(NamedTuple):
    """Two networks may lay a value out differently (NCHW or NHWC), and no such permutation changes its quantiles."""

    size: int
    quantiles: Tensor

    def differs(self, other: "Summary", tolerance: float) -> bool:
        error = (self.quantiles - other.quantiles).abs().max()
        return not common_size(self.size, other.size) or not error <= tolerance * other.quantiles.abs().max()


def common_size(one: int, other: int) -> int:
    """What two values may both be copies of, or 0. A graph with a fixed batch runs the one image more often."""
    size = math.gcd(one, other)
    return size if MOST_COPIES * size >= min(one, other) else 0


@dataclass(frozen=True)
class Sighting:
    """One turn of a run.

    Attributes:
        settings: Those of its function, and "heads" of the attention just before it.
        activations: The names of all that could have made its input from its feeder's output.
    """

    call: str
    weights: tuple[str, ...]
    settings: dict[str, object]
    activations: tuple[str, ...]
    input: Summary
    output: Summary

    @property
    def layer(self) -> str:
        return layer_of(self.weights[0])


def layer_of(tensor: str) -> str:
    return re.sub(r"[./](weight|bias|kernel|running_mean|moving_mean)(:0)?$", "", tensor)


class Watcher(Observer):
    """Fills `seen`, in running order."""

    def __init__(self) -> None:
        self.seen: list[Sighting] = []
        self._heads: dict[str, object] = {}
        self._latest = torch.zeros(0)

    def __call__(self, call: Call, function: Callable[..., Any]) -> Any:
        if call.name in ("scaled_dot_product_attention", "softmax") and call.input.ndim == 4:
            self._heads = {"heads": call.input.shape[1]}
        if call.name == "multi_head_attention_forward":
            self._heads = {"heads": call.args[4]}
        if not call.weights:
            return function(*call.args, **call.kwargs)
        taken, activations = _summary(call.input), _activations(self._latest, _sample(call.input))
        # After pooling or a sum the values no longer show the activation, but its function's name may.
        activations = activations or tuple(name for name in call.route if name in ACTIVATIONS and name != "gelu")
        result = function(*call.args, **call.kwargs)
        given = next(tensors_in(result), call.input)
        settings = settings_of(call) | self._heads
        if call.input.ndim == 2:
            settings["pooling"] = next((kind for name, kind in _POOLING if name in " ".join(call.route)), "token")
        self.seen.append(Sighting(call.name, call.weights, settings, activations, taken, _summary(given)))
        self._heads, self._latest = {}, _sample(given)
        return result


def with_setting(call: Call, name: str, value: object) -> Call:
    """The call with another value for a setting, if it has that one."""
    place = _SETTINGS.get(call.name, {}).get(name)
    if place is None:
        return call
    if place < len(call.args):
        return call._replace(args=(*call.args[:place], value, *call.args[place + 1 :]))
    return call._replace(kwargs={**call.kwargs, name: value})


def settings_of(call: Call) -> dict[str, object]:
    found = {}
    for name, place in _SETTINGS.get(call.name, {}).items():
        value = call.args[place] if place < len(call.args) else call.kwargs.get(name)
        if value is not None:
            found[name] = value[0] if isinstance(value, tuple | list) and len(set(value)) == 1 else value
    return found


def _sample(value: Tensor) -> Tensor:
    return value.flatten()[:_SAMPLE].float().cpu().clone()


def _activations(before: Tensor, after: Tensor) -> tuple[str, ...]:
    if before.shape != after.shape or torch.equal(before, after):
        return ()
    return tuple(name for name, act in ACTIVATIONS.items() if torch.allclose(act(before), after, 1e-5, 2e-6))


def _summary(value: Tensor) -> Summary:
    ordered = value.detach().flatten().float().sort().values.cpu() if value.numel() else torch.zeros(1)
    places = (torch.arange(_QUANTILES) * len(ordered) // (_QUANTILES - 1)).clamp(max=len(ordered) - 1)
    return Summary(value.numel(), ordered[places])
