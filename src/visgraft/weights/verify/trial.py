"""The model as a plan would leave it, in single precision on the CPU, so that no device's rounding enters a check."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from visgraft.weights.steps import Entry
from visgraft.weights.target import tensors_of
from visgraft.weights.tracing.tracer import Observer, Tracer
from visgraft.weights.tracing.twin import call_on_images, quiet_run, twin_of

# Of the largest expected value. Sums in another order differ by a hundredth of this; another eps by more.
TOLERANCE = 2e-4
_ROUNDINGS = 16


def tolerance_for(*types: torch.dtype) -> float:
    return max([TOLERANCE, *(_ROUNDINGS * torch.finfo(each).eps for each in types if each.is_floating_point)])


def in_single_precision(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


class Trial:
    """A copy of `model` that reads the file's `tensors` where they lie."""

    def __init__(self, model: nn.Module, entries: Sequence[Entry], tensors: Mapping[str, Tensor]) -> None:
        own = tensors_of(model)
        values = {id(own[entry.target]): entry.value(tensors, own[entry.target]) for entry in entries}

        def planned(tensor: Tensor) -> Tensor:
            value = in_single_precision(values.get(id(tensor), tensor)).contiguous()
            return nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value

        self._original = model
        self._twin = twin_of(model, planned)
        self.tensors = tensors_of(self._twin)

    def run(self, images: Tensor, observer: Observer) -> tuple[Any, Tracer]:
        images = in_single_precision(images).clone()
        # A layer that caches what it computes from its weights would hide them from a second trace.
        self._twin.train().eval()
        with quiet_run(self._original), Tracer(self.tensors, images, observer) as tracer:
            return call_on_images(self._twin, images), tracer
