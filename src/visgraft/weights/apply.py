"""Carrying out a plan's entries. All that can fail is tried first, so that copying, once begun, runs to its end."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from visgraft.core.console import log
from visgraft.core.errors import WeightsError, first_few, suggest
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.read import open_checkpoint
from visgraft.weights.stated import Order
from visgraft.weights.steps import Entry
from visgraft.weights.table import printable
from visgraft.weights.target import tensors_of
from visgraft.weights.uninterrupted import Unfinished, run_to_the_end

Transform = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

_ADVICE = "Correct the plan, or make a new one for this model and file."


def open_source(source: Any, ema: bool, transform: Transform | None, checksum: str | None) -> Checkpoint:
    """The tensors that entries name: those of `source`, after the user's `transform`."""
    if isinstance(source, Checkpoint):
        if checksum is not None:
            raise WeightsError(f"{source.name} is open already. Give `checksum` where it is opened.")
        checkpoint = source
    else:
        checkpoint = open_checkpoint(source, ema=ema, checksum=checksum)
    if transform is not None:
        checkpoint = _transformed(checkpoint, transform)
    beside = {
        name: tensor for name, tensor in checkpoint.beside.items() if checkpoint.tensors.get(name, tensor) is tensor
    }
    return (
        replace(checkpoint, tensors={**checkpoint.tensors, **beside}, beside=beside)
        if checkpoint.beside
        else checkpoint
    )


def _transformed(checkpoint: Checkpoint, transform: Transform) -> Checkpoint:
    tensors = transform(dict(checkpoint.tensors))
    if not isinstance(tensors, Mapping) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in tensors.items()
    ):
        raise WeightsError("`transform` must return a dict from names to tensors. Nothing was changed.")
    # The function may have given the tensors PyTorch's layout and another order; their names still tell the format.
    order = checkpoint.order if list(tensors) == list(checkpoint.tensors) else Order()
    # They are no longer the tensors of the network that the source describes.
    return replace(checkpoint, tensors=tensors, order=order, network=None, settings={}, read_config=dict)


@contextmanager
def explained(model: nn.Module, checkpoint: Checkpoint) -> Iterator[None]:
    """Turns a `Refusal` into the error that the user sees."""
    try:
        yield
    except Refusal as refusal:
        problem, advice = printable(refusal.problem), printable(refusal.advice)
        raise WeightsError(
            f"cannot load {checkpoint.name} into {type(model).__name__}: {problem}.\nNothing was changed. {advice}"
        ) from refusal.__cause__


def require_fit(entries: Sequence[Entry], untouched: Sequence[str], model: nn.Module, checkpoint: Checkpoint) -> None:
    """Refuse unless every entry can be carried out, and every tensor of the model is in one or is `untouched`."""
    targets = tensors_of(model)
    listed = Counter([*(entry.target for entry in entries), *untouched])
    if unknown := [name for name in listed if name not in targets]:
        raise Refusal(f"the plan names {first_few(unknown)}, which the model lacks", _ADVICE)
    if repeated := [name for name, count in listed.items() if count > 1]:
        raise Refusal(f"the plan names {first_few(repeated)} twice", _ADVICE)
    if missing := [name for name in targets if name not in listed]:
        raise Refusal(f'the plan has {first_few(missing)} neither in "entries" nor in "initialised"', _ADVICE)
    if not entries:
        raise Refusal("the plan loads nothing", _ADVICE)
    for entry in entries:
        _try_entry(entry, targets[entry.target], checkpoint.tensors)


def copy_in(entries: Sequence[Entry], model: nn.Module, checkpoint: Checkpoint, notes: Sequence[str]) -> None:
    """Fill the model from entries that `require_fit` has passed."""
    with explained(model, checkpoint):
        if any(tensor.is_meta for tensor in tensors_of(model).values()):
            raise Refusal("the model is on the meta device, which holds no values", "Build it on a real device.")
    targets, sources = tensors_of(model), _sources(entries, model, checkpoint)
    broken = set()

    def fill(entry: Entry) -> None:
        tensor = targets[entry.target]
        tensor.copy_(entry.value(sources, tensor))
        if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() and tensor.max().isnan():
            broken.add(entry.target)

    # Inference mode also lets us fill a model that was built in it.
    with torch.inference_mode():
        with explained(model, checkpoint):
            for entry in entries:
                _try_writing(entry, targets[entry.target], sources)
        try:
            # Going back would need a copy of the model, so the only way out is forward.
            run_to_the_end([partial(fill, entry) for entry in entries])
        except Unfinished as error:
            raise RuntimeError(
                f"{entries[error.done].target} could be written a moment ago and now cannot, so only {error.done} of "
                f"{len(entries)} tensors are from {checkpoint.name}. Do not use the model before loading it again."
            ) from error.__cause__
    if broken:
        log.warning(
            "%d of the tensors loaded from %s hold NaN. Use an earlier checkpoint.", len(broken), checkpoint.name
        )
    for note in notes:
        log.info("%s", printable(note))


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
        is_mask = name.endswith("_mask") and len(entry.sources) > 1
        if len(kinds) > 1 and not is_mask and (isinstance(target, nn.Parameter) or entry.target.endswith("weight")):
            raise Refusal(f"{name} is {tensor.dtype} and {entry.target} {target.dtype}", "Convert it in a `transform`.")
        sources[name] = tensor
    try:
        shape = entry.value(sources, target).shape
    except ValueError as error:
        raise Refusal(f"for {entry.target}, {error}", _ADVICE) from error
    if shape != target.shape:
        raise Refusal(f"{entry.target} is {tuple(target.shape)}, and its source gives {tuple(shape)}", _ADVICE)


def _try_writing(entry: Entry, target: Tensor, sources: Mapping[str, Tensor]) -> None:
    """Do all that a copy does but change a value."""
    try:
        if any(stride == 0 and size > 1 for stride, size in zip(target.stride(), target.shape, strict=True)):
            raise RuntimeError("its elements share their memory")
        target.copy_(target)
        for name in filter(None, entry.sources):
            if sources[name].dtype != target.dtype:
                sources[name].new_empty(1).to(target.dtype)
    except Exception as error:
        raise Refusal(f"{entry.target} cannot be written: {error}", "Leave it out with `skip`.") from error


def _sources(entries: Sequence[Entry], model: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(model).values()}
    # A source that is the model's own state would change under the copying.
    used = {name: checkpoint.tensors[name] for entry in entries for name in filter(None, entry.sources)}
    return {
        name: tensor.detach().clone() if tensor.untyped_storage().data_ptr() in own else tensor.detach()
        for name, tensor in used.items()
    }
