"""Checking a plan by the model's outputs, before anything is overwritten."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from visgraft.core.modules import unwrap
from visgraft.weights.divergence import first_divergence, watch
from visgraft.weights.matching.refusal import Refusal

# Of the largest expected value. Sums in another order differ by a hundredth of this; another eps by more.
_TOLERANCE = 2e-4
_ROUNDINGS = 16
_CAUSES = "Names and shapes cannot show an eps, a stride, a padding, an activation or a head count: compare those."


def verify(model: nn.Module, values: Iterable[tuple[Tensor, Tensor]], check: Any, tolerance: float | None) -> None:
    """Raise `Refusal` unless the model, with `values` in place of its tensors, gives the expected outputs."""
    if not isinstance(check, tuple | list) or len(check) != 2:
        raise Refusal("`check` is not a pair", "Pass check=(inputs, expected_output) or (inputs, reference_module).")
    inputs, expected = check
    reference = unwrap(expected) if isinstance(expected, nn.Module) else None
    if reference is model:
        raise Refusal("the reference in `check` is the model itself", "Pass the module that the weights came from.")
    if reference is not None:
        expected = _run(reference, inputs, "the reference")
    with _borrowed(values):
        actual = _run(model, inputs, "the model")
        if tolerance is None:
            types = [tensor.dtype for tensor in (*_tensors(actual), *_tensors(expected)) if tensor.is_floating_point()]
            tolerance = max([_TOLERANCE, *(_ROUNDINGS * torch.finfo(dtype).eps for dtype in types)])
        problem = _difference(actual, expected, tolerance)
        if problem is None:
            return
        if reference is None:
            raise Refusal(problem, f"{_CAUSES} Give a reference module in place of the output to find the layer.")
        with watch(model) as ours, watch(reference) as theirs:
            _run(model, inputs, "the model")
            _run(reference, inputs, "the reference")
        raise Refusal(f"{problem}. {first_divergence(ours, theirs, tolerance / 10)}", _CAUSES)


@contextmanager
def _borrowed(values: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Point the model's tensors at the new values for a while. The old ones stay where they are, uncopied."""
    originals = []
    try:
        for tensor, value in values:
            originals.append((tensor, tensor.data))
            tensor.data = value.to(tensor.device, tensor.dtype).contiguous()
        yield
    finally:
        for tensor, data in reversed(originals):
            tensor.data = data


def _run(model: nn.Module, inputs: Any, title: str) -> Any:
    like = next((tensor for tensor in model.parameters() if tensor.is_floating_point()), torch.zeros(()))

    def moved(value: Any) -> Any:
        value = torch.tensor(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, Tensor):
            return value
        # A copy, since a model may work in place.
        return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype, copy=True)

    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            if isinstance(inputs, Mapping):
                return model(**{name: moved(value) for name, value in inputs.items()})
            return model(*map(moved, inputs if isinstance(inputs, tuple) else (inputs,)))
    except Exception as error:
        raise Refusal(f"{title} fails on the inputs of `check`: {error}", "Pass inputs that it can take.") from error
    finally:
        for module, training in modes.items():
            module.training = training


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
