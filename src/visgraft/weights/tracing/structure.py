"""Finding an input that a model takes, and the flow of its tensors on it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from visgraft.weights.flow import Flow
from visgraft.weights.target import tensors_of
from visgraft.weights.tracing.tracer import Call, Observer, Tracer
from visgraft.weights.tracing.twin import call, call_on_images, quiet_run, twin_of

_SIDES = (64, 224, 32, 256, 28, 384)
_MOST_TRIALS = 24
_LARGEST_SIDE = 640
_LARGEST_SIDE_IN_PAIRS = 128


class Traced(NamedTuple):
    """A model's flow, which is empty if it cannot run.

    Attributes:
        inputs: What it ran on.
        first_input: What its first convolution was given, which differs if the model normalises or resizes.
    """

    flow: Flow
    inputs: Any = None
    first_input: Tensor | None = None


class ShapesOnly(Observer):
    """Leaves out the largest products, for a run whose values do not matter.

    Attributes:
        shortfall: How many times more features a linear layer wanted than it got.
    """

    first_input: Tensor | None = None
    shortfall: float | None = None

    def __call__(self, call: Call, function: Callable[..., Any]) -> Any:
        if call.name == "conv2d" and call.origin.upstream == 1 and call.weights and "pad" not in call.route:
            self.first_input = call.input.clone()
        if call.name == "linear" and len(call.args) > 1 and call.args[1].ndim == 2:
            (*leading, width), (rows, wanted) = call.args[0].shape, call.args[1].shape
            if width == wanted:
                return call.input.new_zeros(*leading, rows)
            self.shortfall = wanted / width
        return function(*call.args, **call.kwargs)


def trace_model(model: nn.Module, inputs: Any = None, sizes: Sequence[tuple[int, int]] = ()) -> Traced:
    """Run `model` on `inputs`, or else on noise of the first size that it takes; `sizes` are tried early."""
    tensors = tensors_of(model)
    weights = [tensor for tensor in tensors.values() if tensor.is_floating_point() and tensor.ndim > 1]
    # A sharded tensor would make every process wait for the others.
    if not weights or any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors.values()):
        return Traced({})
    pending: list[tuple[int, ...]] = [()] if inputs is not None else list(_shapes(model, weights[0], sizes))
    tried: set[tuple[int, ...]] = set()
    with quiet_run(model):
        while pending and len(tried) < _MOST_TRIALS:
            tried.add(shape := pending[0])
            trial, observer = _noise(shape).to(weights[0].device, weights[0].dtype) if shape else inputs, ShapesOnly()
            try:
                twin, given = twin_of(model), trial.clone() if shape else trial
                with Tracer(tensors_of(twin), given, observer) as tracer:
                    call_on_images(twin, given) if shape else call(twin, given)
                return Traced(tracer.flow, trial, observer.first_input)
            except Exception:  # It is the model's own code, on an input that may not suit it.
                # A model that ends in a flattened map takes one size only, and shows how far off this one is.
                if observer.shortfall and len(shape) == 4:
                    side = min(round(shape[2] * observer.shortfall**0.5), _LARGEST_SIDE)
                    pending.insert(0, _batch(shape[1], side, side))
            pending = [shape for shape in pending if shape not in tried]
    return Traced({})


def _noise(shape: tuple[int, ...]) -> Tensor:
    """One sample, repeated: a network made for another batch size then gives the same values, only more often."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape[1:], generator=generator, device="cpu", dtype=torch.float32).expand(shape).clone()


def _batch(channels: int, height: int, width: int) -> tuple[int, ...]:
    return (2 if max(height, width) <= _LARGEST_SIDE_IN_PAIRS else 1, channels, height, width)


def _shapes(model: nn.Module, weight: Tensor, sizes: Sequence[tuple[int, int]]) -> Iterator[tuple[int, ...]]:
    widths = [module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not widths:
        yield 2, weight.shape[-1]
    for channels in dict.fromkeys([3] * (3 in widths or not widths) + widths[:1] + sorted(widths)[:1]):
        for size in [*_stated_sizes(model), *sizes, *((side, side) for side in _SIDES)]:
            yield _batch(channels, *size)


def _stated_sizes(model: nn.Module) -> Iterator[tuple[int, int]]:
    """The input sizes that the model's own attributes give, as timm, torchvision and transformers keep them."""
    config = getattr(model, "pretrained_cfg", None)
    stated = [getattr(owner, name, None) for owner in model.modules() for name in ("img_size", "image_size")]
    stated += [getattr(getattr(owner, "config", None), "image_size", None) for owner in model.modules()]
    stated += [config["input_size"][1:]] if isinstance(config, dict) and config.get("fixed_input_size") else []
    for size in stated:
        if isinstance(size, int):
            yield size, size
        elif isinstance(size, tuple | list) and len(size) == 2:
            yield size[0], size[1]
