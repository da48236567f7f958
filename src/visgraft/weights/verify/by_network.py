"""Running the source's network beside the model.

Their outputs need not be comparable: a head may be new, or the model only the backbone. So a tensor counts as
verified when a value that depends on it is one that the source computes too. That is asked only of the last layers,
since their values depend on all the others.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn

from visgraft.core.errors import first_few
from visgraft.weights.flow import Flow, Flows, union
from visgraft.weights.folding.folded import Folded
from visgraft.weights.matching.refusal import LOAD_ANYWAY, Refusal, Tie
from visgraft.weights.network import CannotRun, Network
from visgraft.weights.plan import WeightPlan
from visgraft.weights.steps import Entry
from visgraft.weights.tracing.structure import ShapesOnly
from visgraft.weights.tracing.tracer import Call, Observer, Tracer, tensors_in
from visgraft.weights.tracing.twin import quiet_run
from visgraft.weights.verify.divergence import Run, explain
from visgraft.weights.verify.sightings import MOST_COPIES, Watcher, common_size, layer_of
from visgraft.weights.verify.trial import Trial

_MOST_TWINS_TO_TRY = 3


class Source:
    """A network with its tensors, and the images that stand for the model's input."""

    def __init__(
        self, network: Network, tensors: Mapping[str, Tensor], images: Tensor, folded: Folded | None = None
    ) -> None:
        """A library's network takes the tensors `folded`. Each is then traced under the names of its pieces."""
        self.network, self.tensors, self.images = network, tensors, images
        self._given = self._traced = tensors
        self.output: object = None
        if folded is not None:
            self._given = dict(folded)
            self._traced = {piece: tensor for name, tensor in self._given.items() for piece in folded.origins(name)}

    def trace(self) -> Flow:
        """Raises `CannotRun`. If the model has other channels than the network, it settles which images that takes."""
        try:
            return self.run(ShapesOnly()).flow
        except CannotRun:
            if self.images.ndim != 4 or self.images.shape[1] == 3:
                raise
        self.images = _as_colours(self.images)
        return self.run(ShapesOnly()).flow

    def run(self, observer: Observer) -> Tracer:
        images = self.images.clone()
        try:
            with quiet_run(), Tracer(self._traced, images, observer) as tracer:
                self.output = self.network.run(self._given, images)
        except CannotRun:
            raise
        except Exception as error:  # A library's code, on a stranger's description.
            cause = str(error).partition("\n")[0][:120]
            raise CannotRun(f"it fails with {type(error).__name__}: {cause}") from error
        return tracer


def _as_colours(images: Tensor) -> Tensor:
    """The RGB images on which the file's first kernels give what the adapted ones give on these."""
    count = images.shape[1]
    if count == 1:
        return images.expand(-1, 3, -1, -1).contiguous()
    return torch.stack([images[:, colour::3].sum(1) for colour in range(3)], 1) * 3 / count


class _Keeper(Observer):
    """Keeps the values that come from each group of tensors, until another layer takes them."""

    def __init__(self, groups: Sequence[Collection[str]], shunned: Collection[str] = ()) -> None:
        self.kept: list[list[Tensor]] = [[] for _ in groups]
        self._groups, self._shunned = groups, shunned
        self._turns, self._shunned_turns = [0] * len(groups), 0

    def __call__(self, call: Call, function: Callable[..., Any]) -> Any:
        result = function(*call.args, **call.kwargs)
        if any(name in self._shunned for name in call.weights):
            self._shunned_turns |= call.origin.feeders
        for index, group in enumerate(self._groups):
            if any(name in group for name in call.weights):
                self._turns[index] |= call.origin.feeders
            if call.origin.feeders & self._turns[index] and not call.origin.upstream & self._shunned_turns:
                self.kept[index] += [each.flatten().clone() for each in tensors_in(result) if each.is_floating_point()]
        return result


def compare(
    model: nn.Module,
    plan: WeightPlan,
    flows: Flows,
    images: Tensor,
    source: Source,
    tolerance: float,
    skips: bool,
    renames: bool,
) -> set[str]:
    """The model's tensors that are verified. Raises `Refusal` if the two networks disagree.

    `skips` says that the user has left layers out, after which the two are meant to differ, and `renames` that
    the user has chosen pairs.
    """
    shunned = {*plan.initialised, *(entry.target for entry in plan.entries if picks_classes(entry, plan, flows))}
    # A last layer that starts as zeros, as torchvision's ViT head does, hides all that comes before it.
    read = union(use.upstream for use in flows.model.values())
    shunned |= {
        entry.target
        for entry in plan.entries
        if entry.target in flows.model and not flows.model[entry.target].turns & read
        if any(source.tensors[name].ndim > 1 and not source.tensors[name].any() for name in entry.sources if name)
    }
    entries = _comparable(plan, flows, shunned, skips)
    reached = union(flows.model[entry.target].upstream for entry in entries)
    last: dict[int, list[Entry]] = {}
    for entry in entries:
        if not (turn := flows.model[entry.target].turns) & reached:
            last.setdefault(turn, []).append(entry)
    ours = _Keeper([{entry.target for entry in group} for group in last.values()], shunned)
    theirs = _Keeper([{name for entry in group for name in entry.sources if name} for group in last.values()])
    trial = Trial(model, plan.entries, source.tensors)
    output, tracer = trial.run(images, ours)
    if tracer.flow.keys() != flows.model.keys():
        raise CannotRun("a copy of the model does not run as the model does")
    source.run(theirs)
    if not all(value.isfinite().all() for values in theirs.kept for value in values[:1]):
        raise CannotRun("its values are not finite, or the file lacks some of its tensors")
    error = max(map(_least_error, ours.kept, theirs.kept), default=0.0)
    if error <= tolerance:
        if not renames:
            _require_same_order(list(last.values()), trial.tensors, output, source.output, tolerance)
        covered = reached | union(last)
        return {name for name, use in flows.model.items() if use.turns & covered}
    own, other = Watcher(), Watcher()
    runs = Run(own.seen, trial.run(images, own)[1].flow), Run(other.seen, source.run(other).flow)
    sources = {entry.target: next(filter(None, entry.sources)) for entry in entries}
    where, advice = explain(model, *runs, sources, "the source", tolerance)
    amount = f" (by {error:.2g} of the largest value)" if error < torch.inf else ""
    raise Refusal(
        f"with these weights the model differs from the network of {source.network.origin}{amount}. {where}",
        f"{advice} {LOAD_ANYWAY}",
    )


def _require_same_order(
    last: Sequence[Sequence[Entry]], tensors: Mapping[str, Tensor], ours: object, theirs: object, tolerance: float
) -> None:
    """Twin heads that changed places give the source's values too, each in the other's place."""
    unnamed = [group[0] for group in last if group[0].reason not in ("name", "words")]
    shapes = [tensors[entry.target].shape for entry in unnamed]
    twins = [entry for entry, shape in zip(unnamed, shapes, strict=True) if shapes.count(shape) > 1]
    own, other = ([each[:1].flatten() for each in tensors_in(side) if each.ndim] for side in (ours, theirs))
    if not twins or not own or not other:
        return
    one, two = torch.cat(own), torch.cat(other)
    if one.shape != two.shape or (one - two).abs().max() <= tolerance * two.abs().max():
        return
    if _least_error([one], [two]) <= tolerance:
        names = [(layer_of(next(filter(None, entry.sources))), layer_of(entry.target)) for entry in twins]
        sources, targets = zip(*names, strict=True)
        ways = permutations(targets) if len(twins) <= _MOST_TWINS_TO_TRY else ()
        problem = f"with {first_few(sources)} in {first_few(targets)}, the outputs come in another order"
        raise Tie(problem, [dict(zip(sources, way, strict=True)) for way in ways])


def picks_classes(entry: Entry, plan: WeightPlan, flows: Flows) -> bool:
    """Whether it is a head with some of the file's classes. Rows of a fused layer go on into further layers."""
    if entry.target not in flows.model or not any(step.startswith(("pick", "rows")) for step in entry.steps):
        return False
    return not any(flows.model[entry.target].precedes(use) for use in flows.model.values()) and not any(
        other.sources == entry.sources and other is not entry for other in plan.entries
    )


def _comparable(plan: WeightPlan, flows: Flows, shunned: Collection[str], skips: bool) -> list[Entry]:
    """The entries that both networks run, with nothing before them that only one of the two has."""
    used = [name for entry in plan.entries for name in entry.sources if name]
    new = _turns(flows.model, shunned)
    dropped = _turns(flows.file, plan.unused) & ~_turns(flows.file, used) if skips else 0
    return [
        entry
        for entry in plan.entries
        if (use := flows.model.get(entry.target)) and not (use.upstream | use.turns) & new
        if (names := [name for name in entry.sources if name])
        if all(name in flows.file and not flows.file[name].upstream & dropped for name in names)
    ]


def _turns(flow: Flow, names: Collection[str]) -> int:
    return union(flow[name].turns for name in names if name in flow)


def _least_error(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """Between any two values, in whichever layout, as a share of the largest."""
    own, other = ([value.sort().values for value in side if len(value)] for side in (ours, theirs))
    errors = []
    for one, two in product(own, other):
        if size := common_size(len(one), len(two)):
            one, two = one[:: len(one) // size], two[:: len(two) // size]
            # A constant, such as a mask of ones, agrees whatever the weights.
            if two[0] < two[-1] or (size <= MOST_COPIES and two[0] not in (0, 1)):
                errors.append(((one - two).abs().max() / two.abs().max()).item())
    return min((error for error in errors if error == error), default=torch.inf)
