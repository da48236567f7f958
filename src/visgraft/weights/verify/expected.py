"""Checking a plan against the outputs that the user expects."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from visgraft.core.modules import unwrap
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.steps import Entry
from visgraft.weights.target import tensors_of
from visgraft.weights.tracing.tracer import Observer, Tracer
from visgraft.weights.tracing.twin import call, quiet_run, twin_of
from visgraft.weights.uninterrupted import run_to_the_end
from visgraft.weights.verify.divergence import CAUSES, Run, explain
from visgraft.weights.verify.sightings import Watcher
from visgraft.weights.verify.trial import tolerance_for

# Inputs, and the output that they should give or a module that gives it.
Check = tuple[Any, Any]


def require_pair(check: object, model: nn.Module) -> None:
    if not isinstance(check, tuple | list) or len(check) != 2:
        raise Refusal("`check` is not a pair", "Pass check=(inputs, expected_output) or (inputs, reference_module).")
    if isinstance(check[1], nn.Module) and unwrap(check[1]) is model:
        raise Refusal("the reference in `check` is the model itself", "Pass the module that the weights came from.")


def compare(
    model: nn.Module, entries: Sequence[Entry], tensors: Mapping[str, Tensor], check: Check, tolerance: float | None
) -> None:
    """Raise `Refusal` unless the model, loaded by `entries`, gives the expected outputs."""
    inputs, expected = check
    reference = unwrap(expected) if isinstance(expected, nn.Module) else None
    if reference is not None:
        expected = _run(reference, inputs, "the reference")[0]
    own = tensors_of(model)
    # All are made first, since the source may be the model's own state.
    values = [(own[entry.target], entry.value(tensors, own[entry.target]).detach()) for entry in entries]
    with _borrowed(values):
        actual = _run(model, inputs, "the model")[0]
        if tolerance is None:
            tolerance = tolerance_for(*(tensor.dtype for tensor in (*_tensors(actual), *_tensors(expected))))
        problem = _difference(actual, expected, tolerance)
        if problem is None:
            return
        if reference is None:
            raise Refusal(problem, f"{CAUSES} Give a reference module in place of the output to find the layer.")
        theirs = {_fingerprint(tensor): name for name, tensor in tensors_of(reference).items()}
        sources = {name: theirs[mark] for name, tensor in own.items() if (mark := _fingerprint(tensor)) in theirs}
        runs = _watched(model, inputs, "the model"), _watched(reference, inputs, "the reference")
    where, advice = explain(model, *runs, sources, "the reference", tolerance)
    raise Refusal(f"{problem}. {where}", advice)


def inputs_for(model: nn.Module, inputs: Any) -> Any:
    """Copies, since a model may work in place, on the model's device and of its type."""
    like = next((tensor for tensor in model.parameters() if tensor.is_floating_point()), torch.zeros(()))

    def moved(value: Any) -> Any:
        value = torch.tensor(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, Tensor):
            return value
        return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype, copy=True)

    if isinstance(inputs, Mapping):
        return {name: moved(value) for name, value in inputs.items()}
    return tuple(map(moved, inputs)) if isinstance(inputs, tuple) else moved(inputs)


@contextmanager
def _borrowed(values: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Point the model's tensors at the new values for a while. The old ones stay where they are, uncopied."""
    originals = []
    try:
        for tensor, value in values:
            originals.append(partial(setattr, tensor, "data", tensor.data))
            tensor.data = value.to(tensor.device, tensor.dtype).contiguous()
        yield
    finally:
        run_to_the_end(originals[::-1])


def _run(model: nn.Module, inputs: Any, title: str, observer: Observer | None = None) -> tuple[Any, Tracer]:
    inputs = inputs_for(model, inputs)
    try:
        twin = twin_of(model)
    except Exception:  # It holds something that cannot be copied, such as a lock.
        twin = model
    try:
        with quiet_run(model), Tracer(tensors_of(twin), inputs, observer or Observer()) as tracer:
            return call(twin, inputs), tracer
    except Exception as error:
        raise Refusal(f"{title} fails on the inputs of `check`: {error}", "Pass inputs that it can take.") from error


def _watched(model: nn.Module, inputs: Any, title: str) -> Run:
    watcher = Watcher()
    return Run(watcher.seen, _run(model, inputs, title, watcher)[1].flow)


def _fingerprint(tensor: Tensor) -> tuple[float, ...]:
    """The reference has other names than the file, so its layers are known by their values."""
    flat = tensor.detach().flatten()
    return (len(flat), *flat[:: max(len(flat) // 8, 1)].bfloat16().tolist())


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output.detach().cpu()]
    if isinstance(output, np.ndarray):
        return [torch.tensor(output)]
    if isinstance(output, Mapping):
        output = list(output.values())
    return [tensor for item in output for tensor in _tensors(item)] if isinstance(output, tuple | list) else []


def _difference(actual: Any, expected: Any, tolerance: float) -> str | None:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping) and expected.keys() <= actual.keys():
        actual = [actual[key] for key in expected]
    ours, theirs = _tensors(actual), _tensors(expected)
    # transformers' models return their main output first, and extras after it.
    if isinstance(actual, Mapping) and len(theirs) == 1:
        ours = ours[:1]
    elif isinstance(expected, Mapping) and len(ours) == 1:
        theirs = theirs[:1]
    if not any(tensor.numel() for tensor in theirs):
        raise Refusal("the expected output of `check` holds no numbers", "Pass a tensor, an array or a module.")
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        shapes = [" and ".join(str(tuple(tensor.shape)) for tensor in side) for side in (ours, theirs)]
        return f"the check failed: the output is {shapes[0] or 'no tensor'} and should be {shapes[1]}"
    for have, want in zip(ours, theirs, strict=True):
        if want.numel():
            error = (have.double() - want.double()).abs().max().item()
            allowed = tolerance * want.double().abs().max().item()
            if not error <= allowed < float("inf"):
                return f"the check failed: the output is off by {error:.3g}, and {allowed:.3g} is allowed"
    return None
