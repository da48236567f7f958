"""Saying where a model and its source part ways, and which option of the model would mend it."""

import inspect
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import nn

from visgraft.weights.flow import Flow, union
from visgraft.weights.verify.sightings import Sighting

CAUSES = "Names and shapes cannot show an eps, a stride, a padding, an activation or a head count: compare those."

_OPTION_NAMES = {
    "eps": r"(.*_)?eps(ilon)?",
    "activation": r"hidden_act|act_layer|activation(_function|_layer)?",
    "heads": r"num_(attention_)?heads",
    "padding": r"pad_type|tf_padding",
    "pooling": r"global_pool",
}
_CREEP = 10
_IN_TRANSFORMERS = {"gelu_tanh": "gelu_pytorch_tanh", "hard_swish": "hardswish"}


class Run(NamedTuple):
    seen: Sequence[Sighting]
    flow: Flow


class Difference(NamedTuple):
    setting: str
    theirs: object
    ours: object


def explain(
    model: nn.Module, ours: Run, theirs: Run, sources: Mapping[str, str], title: str, tolerance: float
) -> tuple[str, str]:
    """What differs, and the advice. `sources` names the other network's tensor for each of the model's."""
    by_tensor = {name: each for each in theirs.seen for name in each.weights}
    pairs = [(each, by_tensor[name]) for each in ours.seen if (name := sources.get(each.weights[0])) in by_tensor]
    first = _first_apart(pairs, ours.flow, tolerance) or _first_apart(pairs, ours.flow, tolerance / 10)
    if first is None:
        return "Every layer that both have agrees, so look at what follows the last", CAUSES
    own, other = first
    text = f"The first layer that diverges is {own.layer} ({other.layer} in {title})"
    routes = [_steps(run.flow[each.weights[0]].route) for run, each in ((ours, own), (theirs, other))]
    if not own.input.differs(other.input, tolerance / 10):
        text += ". Its input agrees and its output does not"
    elif routes[0] != routes[1]:
        text += f". Its input differs already: before it the model runs {routes[0]}, and {title} {routes[1]}"
    else:
        text += ". Its input differs already"
    takes_the_same = not own.input.differs(other.input, tolerance)
    found = [each for each in _differences(own, other) if takes_the_same or each.setting != "eps"]
    # Another eps is common, and mostly harmless. It is blamed only for a difference that has crept up.
    if not found and not own.output.differs(other.output, _CREEP * tolerance):
        found = [each for pair in pairs for each in _differences(*pair) if each.setting == "eps"]
    if found and found[0].setting == "padding" and "pad" in theirs.flow[other.weights[0]].route:
        found = [found[0]._replace(theirs="same")]
    if not found:
        return text, CAUSES
    return f"{text}; {describe(found[0], title)}", remedy(model, found[0])


def _steps(route: Sequence[str]) -> str:
    return ", ".join(name for name, _ in groupby(route)) or "nothing"


def describe(difference: Difference, title: str) -> str:
    setting = "the head count" if difference.setting == "heads" else f"the {difference.setting}"
    return f"{setting} is {difference.theirs} in {title} and {difference.ours} in the model"


def remedy(model: nn.Module, difference: Difference) -> str:
    """Names the option of the model's config or constructor that sets this, if it has one."""
    setting, value, _ = difference
    config = next((module.config for module in model.modules() if hasattr(module, "config")), None)
    options = vars(config) if hasattr(config, "to_dict") else inspect.signature(type(model).__init__).parameters
    option = next((name for name in options if re.fullmatch(_OPTION_NAMES.get(setting, ""), name)), None)
    if setting == "padding":
        value = (value == "same") if option == "tf_padding" else "same" * (value == "same")
    if option:
        value = _IN_TRANSFORMERS.get(str(value), value) if option == "hidden_act" else value
        return f"Build the model with {option}={value!r} (--set model.options.{option}={value} in a run)."
    if setting == "eps":
        in_a_run = f" (--set model.options.eps={value} in a run)" * hasattr(model, "pretrained_cfg")
        return f"Give the model's norm_layer eps={value}{in_a_run}."
    return "Use the model that the file was made for."


def _first_apart(
    pairs: Sequence[tuple[Sighting, Sighting]], flow: Flow, tolerance: float
) -> tuple[Sighting, Sighting] | None:
    """Libraries differ in passing, as in where they pad, so only a difference that never heals counts."""
    agreeing = [
        flow[own.weights[0]]
        for own, other in pairs
        if not (own.output.differs(other.output, tolerance) if _are_alike(own, other) else True)
    ]
    healed = union(use.turns | use.upstream for use in agreeing)
    return next(
        (
            (own, other)
            for own, other in pairs
            if not flow[own.weights[0]].turns & healed
            if _are_alike(own, other) or own.input.differs(other.input, tolerance)
        ),
        None,
    )


def _are_alike(own: Sighting, other: Sighting) -> bool:
    """Whether their outputs should agree. One library's fused projection is three layers in another."""
    return own.output.size == other.output.size or own.call == other.call != "linear"


def _differences(own: Sighting, other: Sighting) -> list[Difference]:
    found = [
        Difference(name, other.settings[name], value)
        for name, value in own.settings.items()
        if name in other.settings and _rounded(other.settings[name]) != _rounded(value)
    ]
    if own.activations and other.activations and not set(own.activations) & set(other.activations):
        found.insert(0, Difference("activation", other.activations[0], own.activations[0]))
    return found


def _rounded(value: object) -> object:
    # ONNX keeps an eps in single precision.
    return float(f"{value:.5g}") if isinstance(value, float) else value
