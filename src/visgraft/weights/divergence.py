"""Finding the first layer at which a model and a reference part ways.

The two have other names and may lay their values out differently (NCHW or NHWC, batch or tokens first). So layers
are paired by their weights, and values are compared by their quantiles, which no permutation changes.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from visgraft.core.errors import first_few

_QUANTILES = 257


class Summary(NamedTuple):
    size: int
    quantiles: Tensor


@dataclass
class Call:
    """One run of a module that has a weight or no children."""

    name: str
    weight: tuple[float, ...] | None
    input: Summary | None
    output: Summary | None = None


@contextmanager
def watch(model: nn.Module) -> Iterator[list[Call]]:
    """Yield a list that fills with the model's calls, in running order."""
    calls: list[Call] = []
    latest: dict[str, Call] = {}

    def before(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        weight = _fingerprint(module)
        latest[name] = Call(name, weight, _summary(inputs[0]) if weight and inputs else None)
        calls.append(latest[name])

    def after(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        # A layer with children may have its activation fused in, which the other model runs apart.
        if latest[name].weight and not module._modules:
            latest[name].output = _summary(output)

    hooks = []
    for name, module in model.named_modules():
        if _fingerprint(module) or not module._modules:
            hooks.append(module.register_forward_pre_hook(partial(before, name)))
            hooks.append(module.register_forward_hook(partial(after, name)))
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def first_divergence(ours: list[Call], theirs: list[Call], tolerance: float) -> str:
    twins: dict[tuple[float, ...] | None, deque[Call]] = defaultdict(deque)
    for call in theirs:
        twins[call.weight].append(call)
    unchecked: list[str] = []
    for call in ours:
        if call.weight is None or not twins[call.weight]:
            unchecked.append(call.name)
            continue
        twin = twins[call.weight].popleft()
        title = f"The first layer that diverges is {call.name} ({twin.name} in the reference)"
        # One model may pad apart what the other pads inside the layer.
        ends_alike = call.output and twin.output and not _differ(call.output, twin.output, tolerance)
        if not ends_alike and _differ(call.input, twin.input, tolerance):
            causes = f", so look at what runs just before it: {first_few(unchecked, 8)}" if unchecked else ""
            return f"{title}. Its input differs already{causes}"
        if _differ(call.output, twin.output, tolerance):
            return f"{title}. Its input agrees and its output does not"
        unchecked = [] if call.output and twin.output else [call.name]
    return "Every layer that both have agrees" + (f", so look at {first_few(unchecked, 8)}" if unchecked else "")


def _fingerprint(module: nn.Module) -> tuple[float, ...] | None:
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or not weight.numel():
        return None
    flat = weight.detach().flatten()
    return (len(flat), *flat[:: max(len(flat) // 8, 1)].bfloat16().tolist())


def _summary(value: Any) -> Summary | None:
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
        return None
    ordered = value.detach().flatten().float().sort().values
    places = torch.arange(_QUANTILES, device=ordered.device) * (len(ordered) - 1) // (_QUANTILES - 1)
    return Summary(len(ordered), ordered[places].cpu())


def _differ(ours: Summary | None, theirs: Summary | None, tolerance: float) -> bool:
    if ours is None or theirs is None:
        return False
    error = (ours.quantiles - theirs.quantiles).abs().max()
    return ours.size != theirs.size or not error <= tolerance * theirs.quantiles.abs().max()
