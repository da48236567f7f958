"""Comparing the model's run with what a file states of its layers: their settings and their order."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from visgraft.weights.flow import Flow
from visgraft.weights.matching.refusal import LOAD_ANYWAY, Refusal
from visgraft.weights.plan import WeightPlan
from visgraft.weights.stated import Order, Place, Settings, comes_before
from visgraft.weights.tracing.tracer import Call, Observer, tensors_in
from visgraft.weights.verify.divergence import Difference, describe, remedy
from visgraft.weights.verify.sightings import settings_of, with_setting
from visgraft.weights.verify.trial import Trial


class _Comparer(Observer):
    """Fills `compared` and `differences`, by the model's tensor. With `mends`, each norm runs with the file's eps."""

    def __init__(self, stated: Mapping[str, Settings], *, mends: bool) -> None:
        self.compared: dict[str, None] = {}
        self.differences: list[tuple[str, Difference]] = []
        self._stated, self._mends = stated, mends

    def __call__(self, call: Call, function: Callable[..., Any]) -> Any:
        for name in filter(self._stated.__contains__, call.weights):
            own = settings_of(call)
            for setting, value in self._stated[name].items():
                if setting in own and _shows(setting, value, own[setting], call):
                    self.compared[setting] = None
                    if value != own[setting]:
                        self.differences.append((name, Difference(setting, value, own[setting])))
            if self._mends and "eps" in self._stated[name]:
                call = with_setting(call, "eps", self._stated[name]["eps"])
        return function(*call.args, **call.kwargs)


def _shows(setting: str, theirs: object, ours: object, call: Call) -> bool:
    if setting == "padding":
        # Either network may pad before the layer instead.
        return theirs != 0 and not isinstance(ours, str) and "pad" not in call.route
    return setting != "dilation" or call.args[1].shape[2:] != (1, 1)


def compare(
    model: nn.Module, plan: WeightPlan, trial: Trial, images: Tensor, settings: Mapping[str, Settings], tolerance: float
) -> list[str]:
    """The settings that agree. Raises `Refusal` if one does not."""
    stated = {
        entry.target: settings[name]
        for entry in plan.entries
        for name in filter(None, entry.sources)
        if name in settings
    }
    output, _ = trial.run(images, comparer := _Comparer(stated, mends=False))
    differences = sorted(comparer.differences, key=lambda found: found[1].setting == "eps")
    if differences and differences[0][1].setting == "eps":
        # Another eps matters only as far as it shows in the output.
        mended, _ = trial.run(images, _Comparer(stated, mends=True))
        pairs = zip(tensors_in(output), tensors_in(mended), strict=False)
        if all(_agree(one, two, tolerance) for one, two in pairs):
            differences = []
    if differences:
        name, difference = differences[0]
        raise Refusal(
            f"at {_layer(name)}, {describe(difference, 'the file')}",
            f"{remedy(model, difference)} {LOAD_ANYWAY}",
        )
    return list(comparer.compared)


def require_same_order(plan: WeightPlan, flow: Flow, order: Order, tensors: Mapping[str, Tensor]) -> None:
    """Equal names pair layers without a run, though the model may run them in another order than the file did."""
    latest: dict[tuple[int, ...], tuple[str, Place]] = {}
    named = (entry for entry in plan.entries if entry.reason == "name" and entry.target in flow)
    for entry in sorted(named, key=lambda entry: flow[entry.target].first):
        if order.is_run and (source := entry.sources[0] or "") in order.places and entry.target.endswith(".weight"):
            shape, place = tuple(tensors[source].shape), order.places[source]
            earlier, its_place = latest.get(shape, (entry.target, place))
            if comes_before(place, its_place) and flow[earlier].precedes(flow[entry.target]):
                raise Refusal(
                    f"the model runs {_layer(earlier)} before {_layer(entry.target)}, and the file the other way round",
                    f"Use the model that the file was made for, or pair them with `rename`. {LOAD_ANYWAY}",
                )
            latest[shape] = entry.target, place


def _layer(weight: str) -> str:
    return weight.removesuffix(".weight")


def _agree(one: Tensor, two: Tensor, tolerance: float) -> bool:
    if one.shape != two.shape or not one.numel():
        return one.shape == two.shape
    return bool((one.float() - two.float()).abs().max() <= tolerance * two.float().abs().max())
