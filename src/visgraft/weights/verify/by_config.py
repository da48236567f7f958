"""Comparing what a config states with what the model is seen to do, where its network cannot be run."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from visgraft.weights.described import CONFIG, Config
from visgraft.weights.flow import Flow
from visgraft.weights.matching.refusal import LOAD_ANYWAY, Refusal
from visgraft.weights.tracing.tracer import Call, Observer, tensors_in
from visgraft.weights.verify.divergence import Difference, describe, remedy
from visgraft.weights.verify.sightings import ACTIVATIONS, Sighting, Watcher, with_setting
from visgraft.weights.verify.trial import Trial

_ACTIVATION_NAMES = {"swish": "silu", "hardswish": "hard_swish"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"
)

# For each setting that a config states and the model shows: whether the two agree, and both values.
Findings = Iterator[tuple[bool, Difference]]


class _WithEps(Observer):
    def __init__(self, function: str, eps: float) -> None:
        self._function, self._eps = function, eps

    def __call__(self, call: Call, function: Callable[..., Any]) -> Any:
        call = with_setting(call, "eps", self._eps) if call.name == self._function else call
        return function(*call.args, **call.kwargs)


def compare(model: nn.Module, trial: Trial, images: Tensor, config: Config, tolerance: float) -> list[str]:
    """The settings that agree. Raises `Refusal` if one does not."""
    inner = config.get("vision_config") or config.get("backbone_config") or config.get("model_args")
    stated = {**config, **(inner if isinstance(inner, dict) else {})}
    watcher = Watcher()
    output, tracer = trial.run(images, watcher)
    findings = list(_structure(stated, watcher.seen, tracer.flow, trial.tensors))
    for key, function in (("layer_norm_eps", "layer_norm"), ("batch_norm_eps", "batch_norm")):
        own = [each.settings["eps"] for each in watcher.seen if each.call == function and "eps" in each.settings]
        if own and isinstance(eps := stated.get(key), float):
            # Another eps matters only as far as it shows in the output.
            pairs = zip(tensors_in(output), tensors_in(trial.run(images, _WithEps(function, eps))[0]), strict=True)
            agrees = eps in own or all((one - two).abs().max() <= tolerance * two.abs().max() for one, two in pairs)
            findings.append((bool(agrees), Difference("eps", eps, own[0])))
    for agrees, difference in findings:
        if not agrees:
            advice = f"{remedy(model, difference)} {LOAD_ANYWAY}"
            raise Refusal(describe(difference, CONFIG), advice)
    return list(dict.fromkeys(difference.setting for _, difference in findings))


def _structure(stated: Config, seen: list[Sighting], flow: Flow, tensors: Mapping[str, Tensor]) -> Findings:
    heads = list(dict.fromkeys(each.settings["heads"] for each in seen if "heads" in each.settings))
    # A backbone, an encoder and a decoder may each have their own count.
    values = [value for key, value in stated.items() if re.fullmatch(r"(num|.*_attention)_heads", key)]
    counts = list(dict.fromkeys(each for value in values for each in (value if isinstance(value, list) else [value])))
    if heads and counts:
        theirs, ours = (each if each[1:] else each[0] for each in (counts, heads))
        yield all(each in counts for each in heads), Difference("heads", theirs, ours)

    activations = [name for each in seen for name in each.activations]
    activation = _ACTIVATION_NAMES.get(str(stated.get("hidden_act")), str(stated.get("hidden_act")))
    if activations and activation in ACTIVATIONS:
        yield activation in activations, Difference("activation", activation, activations[0])

    strided = [each for each in seen if each.call == "conv2d" and each.settings.get("stride", 1) != 1]
    if strided and isinstance(uneven := stated.get("tf_padding"), bool):
        pads = "pad" in flow[strided[0].weights[0]].route
        yield pads == uneven, Difference("padding", *("same" if each else "even" for each in (uneven, pads)))
    if strided[1:] and stated.get("layer_type") == "bottleneck":
        early = all(tensors[each.weights[0]].shape[-1] == 1 for each in strided[1:])
        places = ("in the 1x1" if each else "in the 3x3" for each in (stated.get("downsample_in_bottleneck"), early))
        yield early == bool(stated.get("downsample_in_bottleneck")), Difference("stride", *places)

    norms = [flow[each.weights[0]] for each in seen if each.call == "layer_norm"]
    if norms and heads and isinstance(by_mean := stated.get("use_mean_pooling"), bool):
        averages = "mean" in norms[-1].route
        ways = ("avg" if each else "token" for each in (by_mean, averages))
        yield averages == by_mean, Difference("pooling", *ways)
