"""Loading any checkpoint into any model of the same architecture, rightly or not at all."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import index as as_integer
from typing import Any

from torch import nn

from visgraft.core.errors import WeightsError
from visgraft.core.files import PathLike
from visgraft.weights.apply import Transform, copy_in, explained, open_source, require_fit
from visgraft.weights.flow import Flows
from visgraft.weights.plan import WeightPlan
from visgraft.weights.planner import make_plan
from visgraft.weights.search import Rename, find_plan
from visgraft.weights.target import target_of
from visgraft.weights.verify.expected import Check
from visgraft.weights.verify.witness import Checks, Images, Witness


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
    check: Check | bool | None = None,
    tolerance: float | None = None,
    images: Images | None = None,
) -> WeightPlan:
    """Work out how `source` goes into `model`, and change nothing. The options are those of `load_weights`."""
    model = target_of(model)
    checkpoint = open_source(source, ema, transform, checksum)
    renames, patterns, classes = _renames(rename), _patterns(skip), _classes(keep_classes)

    def plan_with(more: Rename, flows: Flows) -> WeightPlan:
        plan = make_plan(model, checkpoint, {**renames, **more}, patterns, classes, flows)
        require_fit(plan.entries, [*plan.initialised, *plan.kept], model, checkpoint)
        return plan

    with explained(model, checkpoint):
        checks = Checks(True if check is None else check, tolerance, images, bool(patterns), bool(renames))
        plan = find_plan(plan_with, Witness(model, checkpoint, checks))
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
    check: Check | bool | None = None,
    tolerance: float | None = None,
    images: Images | None = None,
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
            By default the source's own network is the reference, if it can be run. False checks nothing.
        tolerance: The error that a check allows, as a share of the largest expected value.
        images: A few real images as the model takes them, to test BatchNorm's stored statistics on.
        plan: A plan, or the path of a saved one, to carry out in place of matching.

    Raises:
        WeightsError: The source cannot be read, does not fit, fits in several ways, or fails the check.
            The model is then unchanged.
    """
    model = target_of(model)
    if plan is not None:
        if rename or skip or keep_classes is not None:
            raise WeightsError("a plan already says what goes where. Leave out `rename`, `skip` and `keep_classes`.")
        plan = plan if isinstance(plan, WeightPlan) else WeightPlan.load(plan)
        plan = replace(plan, ema=ema or plan.ema)
        checkpoint = plan._open_for(model, source, transform, checksum)
        plan = replace(plan, source=checkpoint.name, evidence="names", grounds="the given plan was carried out")
        if not isinstance(check, bool | None):
            with explained(model, checkpoint):
                plan = Witness(model, checkpoint, Checks(check, tolerance)).test(plan).plan
    else:
        checkpoint = open_source(source, ema, transform, checksum)
        plan = match_weights(
            model, checkpoint, rename=rename, skip=skip, keep_classes=keep_classes, check=check, tolerance=tolerance,
            images=images,
        )  # fmt: skip
        plan = replace(plan, ema=ema, transformed=transform is not None, _transform=transform)
    copy_in(plan.entries, model, checkpoint, plan.notes)
    return plan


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
