"""Loading any checkpoint into any model of the same architecture, rightly or not at all."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from operator import index as as_integer
from typing import Any

import torch
from torch import nn

from visgraft.core.console import log
from visgraft.core.errors import WeightsError
from visgraft.core.files import PathLike
from visgraft.weights.apply import require_fit, values
from visgraft.weights.check import verify
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.plan import Transform, WeightPlan
from visgraft.weights.planner import make_plan
from visgraft.weights.read import open_checkpoint
from visgraft.weights.table import printable
from visgraft.weights.target import target_of, tensors_of


def match_weights(
    model: nn.Module,
    source: Any,
    *,
    ema: bool = False,
    rename: Mapping[str, str] | None = None,
    skip: str | Iterable[str] = (),
    keep_classes: Iterable[int] | None = None,
    transform: Transform | None = None,
    checksum: str | None = None,
) -> WeightPlan:
    """Work out how `source` goes into `model`, and change nothing. The options are those of `load_weights`."""
    model = target_of(model)
    checkpoint = _open(source, ema, transform, checksum)
    with _explained(model, checkpoint):
        plan = make_plan(model, checkpoint, _renames(rename), _patterns(skip), _classes(keep_classes))
        require_fit(plan, model, checkpoint)
    return replace(plan, ema=ema, transformed=transform is not None, _transform=transform)


def load_weights(
    model: nn.Module,
    source: Any,
    *,
    ema: bool = False,
    rename: Mapping[str, str] | None = None,
    skip: str | Iterable[str] = (),
    keep_classes: Iterable[int] | None = None,
    transform: Transform | None = None,
    checksum: str | None = None,
    check: tuple[Any, Any] | None = None,
    tolerance: float | None = None,
    plan: WeightPlan | PathLike | None = None,
) -> WeightPlan:
    """Load `source` into `model`, whatever either calls its layers, and return the plan that was carried out.

    Args:
        model: Any module, wrapped or not, on any device and of any type. Its tensors are filled in place.
        source: A path, an http(s) URL, "hf:org/name" or a mapping of tensors.
        ema: Take the source's averaged weights.
        rename: From names in the source to names in the model, such as {"blocks.*.a": "layers.*.left"}.
        skip: Patterns for tensors of the model to keep as initialised, and of the source to leave out.
        keep_classes: The rows of the source's head that become the model's classes, in that order.
        transform: A function from the source's tensors, as a dict, to the tensors to match.
        checksum: The source's expected hash.
        check: (inputs, expected output), or (inputs, reference module) to learn the first layer that diverges.
        tolerance: The error that `check` allows, as a share of the largest expected value.
        plan: A plan, or the path of a saved one, to carry out in place of matching.

    Raises:
        WeightsError: The source cannot be read, does not fit, fits in several ways, or fails the check.
            The model is then unchanged.
    """
    model = target_of(model)
    if plan is None:
        checkpoint = _open(source, ema, transform, checksum)
        plan = match_weights(model, checkpoint, rename=rename, skip=skip, keep_classes=keep_classes)
        plan = replace(plan, ema=ema, transformed=transform is not None, _transform=transform)
    else:
        if rename or skip or keep_classes is not None:
            raise WeightsError("a plan already says what goes where. Leave out `rename`, `skip` and `keep_classes`.")
        plan = plan if isinstance(plan, WeightPlan) else WeightPlan.load(plan)
        transform = transform or plan._transform
        if plan.transformed and transform is None:
            raise WeightsError("the plan was made with a `transform`. Pass the same function again.")
        checkpoint = _open(source, ema or plan.ema, transform, checksum)
        plan = replace(plan, source=checkpoint.name, ema=ema or plan.ema, verified=False)
        with _explained(model, checkpoint):
            require_fit(plan, model, checkpoint)

    with _explained(model, checkpoint), torch.no_grad():
        if any(tensor.is_meta for tensor in tensors_of(model).values()):
            raise Refusal("the model is on the meta device, which holds no values", "Build it on a real device.")
        if check is not None:
            verify(model, values(plan, model, checkpoint), check, tolerance)
    broken = 0
    # Inference mode also lets us fill a model that was built in it.
    with torch.inference_mode():
        for tensor, value in values(plan, model, checkpoint):
            tensor.copy_(value)
            broken += tensor.is_floating_point() and tensor.numel() > 0 and bool(tensor.max().isnan())
    if broken:
        log.warning("%d of the tensors loaded from %s hold NaN. Use an earlier checkpoint.", broken, checkpoint.name)
    for note in plan.notes:
        log.info("%s", printable(note))
    return replace(plan, verified=check is not None)


def _open(source: Any, ema: bool, transform: Transform | None, checksum: str | None) -> Checkpoint:
    if isinstance(source, Checkpoint):
        if checksum is not None:
            raise WeightsError(f"{source.name} is open already. Give `checksum` where it is opened.")
        checkpoint = source
    else:
        checkpoint = open_checkpoint(source, ema=ema, checksum=checksum)
    if transform is None:
        return checkpoint
    tensors = transform(dict(checkpoint.tensors))
    if not isinstance(tensors, Mapping) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in tensors.items()
    ):
        raise WeightsError("`transform` must return a dict from names to tensors. Nothing was changed.")
    # The function may have given the tensors PyTorch's layout and another order; their names still tell the format.
    return replace(
        checkpoint, tensors=tensors, ordered=checkpoint.ordered and list(tensors) == list(checkpoint.tensors)
    )


@contextmanager
def _explained(model: nn.Module, checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        problem, advice = printable(refusal.problem), printable(refusal.advice)
        raise WeightsError(
            f"cannot load {checkpoint.name} into {type(model).__name__}: {problem}.\nNothing was changed. {advice}"
        ) from refusal.__cause__


def _renames(rename: Mapping[str, str] | None) -> Mapping[str, str]:
    if rename is not None and not isinstance(rename, Mapping):
        raise WeightsError(
            "`rename` must be a dict from the source's names to the model's. For a function, use `transform`."
        )
    return rename or {}


def _patterns(skip: str | Iterable[str] | None) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip or ())


def _classes(keep_classes: Iterable[int] | None) -> list[int] | None:
    if keep_classes is None:
        return None
    try:
        rows = [as_integer(row) for row in keep_classes if not isinstance(row, bool)]
    except TypeError:
        rows = []
    if not rows or min(rows) < 0:
        raise WeightsError("`keep_classes` must list rows of the source's head, as whole numbers from 0.")
    return rows
