"""Carrying out a plan. All that can fail is tried first, so that copying, once begun, runs to its end."""

from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from visgraft.core.errors import first_few, suggest
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.plan import Entry, WeightPlan
from visgraft.weights.target import tensors_of

_ADVICE = "Correct the plan, or make a new one for this model and file."


def require_fit(plan: WeightPlan, model: nn.Module, checkpoint: Checkpoint) -> None:
    """Refuse unless every entry can be carried out, and every tensor of the model is accounted for."""
    targets = tensors_of(model)
    listed = Counter([*(entry.target for entry in plan.entries), *plan.initialised, *plan.kept])
    if unknown := [name for name in listed if name not in targets]:
        raise Refusal(f"the plan names {first_few(unknown)}, which the model lacks", _ADVICE)
    if repeated := [name for name, count in listed.items() if count > 1]:
        raise Refusal(f"the plan names {first_few(repeated)} twice", _ADVICE)
    if missing := [name for name in targets if name not in listed]:
        raise Refusal(f'the plan has {first_few(missing)} neither in "entries" nor in "initialised"', _ADVICE)
    if not plan.entries:
        raise Refusal("the plan loads nothing", _ADVICE)
    for entry in plan.entries:
        _try_entry(entry, targets[entry.target], checkpoint.tensors)


def _try_entry(entry: Entry, target: Tensor, tensors: Mapping[str, Tensor]) -> None:
    if not entry.sources:
        raise Refusal(f"the plan has no source for {entry.target}", _ADVICE)
    sources = {}
    for name in (name for name in entry.sources if name is not None):
        if name not in tensors:
            raise Refusal(f"the file has no tensor {name!r}", _ADVICE + suggest(name, tensors))
        tensor = tensors[name]
        if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
            raise Refusal(f"{name} is not a dense tensor with values", "Convert it in a `transform`.")
        kinds = {(side.is_floating_point(), side.is_complex()) for side in (tensor, target)}
        # Counters come in any type, but whole numbers in place of weights are quantised ones without their scale.
        if len(kinds) > 1 and (isinstance(target, nn.Parameter) or entry.target.endswith("weight")):
            raise Refusal(f"{name} is {tensor.dtype} and {entry.target} {target.dtype}", "Convert it in a `transform`.")
        sources[name] = tensor
    try:
        shape = entry.value(sources, target).shape
    except ValueError as error:
        raise Refusal(f"for {entry.target}, {error}", _ADVICE) from error
    if shape != target.shape:
        raise Refusal(f"{entry.target} is {tuple(target.shape)}, and its source gives {tuple(shape)}", _ADVICE)


def values(plan: WeightPlan, model: nn.Module, checkpoint: Checkpoint) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each of the model's tensors with its new value, made only when asked for."""
    targets = tensors_of(model)
    own = {tensor.untyped_storage().data_ptr() for tensor in targets.values()}
    # A source that is the model's own state would change under the copying.
    used = {name: checkpoint.tensors[name] for entry in plan.entries for name in filter(None, entry.sources)}
    sources = {
        name: tensor.detach().clone() if tensor.untyped_storage().data_ptr() in own else tensor.detach()
        for name, tensor in used.items()
    }
    for entry in plan.entries:
        yield targets[entry.target], entry.value(sources, targets[entry.target])
