"""All that can test a plan for one model and source, from the strongest evidence down."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from visgraft.core.errors import WeightsError
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.described import CONFIG, Config, NotItsConfig, described_network, describes
from visgraft.weights.flow import Flow, Flows
from visgraft.weights.folding.fold import fold
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.network import CannotRun, Network
from visgraft.weights.plan import Evidence, WeightPlan
from visgraft.weights.table import summarise
from visgraft.weights.target import tensors_of
from visgraft.weights.tracing.structure import Traced, trace_model
from visgraft.weights.verify import by_config, by_network, by_settings, by_statistics, expected
from visgraft.weights.verify.by_network import Source
from visgraft.weights.verify.trial import Trial, in_single_precision, tolerance_for

# A batch as the model takes it, or a function that gives one when it is needed.
Images = Tensor | Callable[[], Tensor]


@dataclass(frozen=True)
class Checks:
    """What the user gave for testing: `load_weights` explains each. The flags are for `skip` and `rename`."""

    check: expected.Check | bool = True
    tolerance: float | None = None
    images: Images | None = None
    skips: bool = False
    renames: bool = False


class Verdict(NamedTuple):
    """`plan` says what held. `tested` are the model's tensors that a wrong source would have given away."""

    plan: WeightPlan
    tested: Collection[str] = ()


class Witness:
    """Each network is traced once, and only when it is needed."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint, checks: Checks) -> None:
        self._model, self._checkpoint, self._checks = model, checkpoint, checks
        self._check = None if isinstance(checks.check, bool) else checks.check
        if self._check is not None:
            expected.require_pair(self._check, model)
        self._obstacle: CannotRun | None = None

    @cached_property
    def learned(self) -> set[str]:
        """The names of the model's parameters. Counters and the like take no part in any run."""
        return {name for name, tensor in tensors_of(self._model).items() if isinstance(tensor, nn.Parameter)}

    @cached_property
    def flows(self) -> Flows:
        file: Flow = {}
        if self._source is not None:
            try:
                file = self._source.trace()
            except CannotRun as obstacle:
                self._obstacle = obstacle
        return Flows(self._traced.flow, file)

    def test(self, plan: WeightPlan) -> Verdict:
        """Raises `Refusal` if the evidence speaks against the plan."""
        if self._checks.check is False or any(tensor.is_meta for tensor in tensors_of(self._model).values()):
            return self._verdict(plan, "names", "nothing was checked")
        if self._check is not None:
            expected.compare(self._model, plan.entries, self._checkpoint.tensors, self._check, self._checks.tolerance)
            tested: Collection[str] = self._traced.flow or [entry.target for entry in plan.entries]
            return self._verdict(plan, "output", "the output is the one that `check` expects", tested)
        stated = self._by_settings(plan)
        if plan.status == "exact" and not stated and (self._network is None or describes(self._config, self._model)):
            return self._verdict(plan, "names", "the source has the model's own names")
        if self._images is None:
            return self._verdict(plan, "names", "the model does not run on a batch of images alone")
        if self._source and (verdict := self._by_network(plan, self._source, self.flows) or self._by_start(plan)):
            return verdict
        agreeing, tested = self._by_config(plan), self._by_statistics(plan)
        held = [f"{CONFIG} agrees on {', '.join(agreeing)}"] * bool(agreeing)
        held += [f"the file agrees on {', '.join(stated)}"] * bool(stated)
        held += ["BatchNorm's stored statistics fit the images"] * bool(tested)
        reason = "the source does not say how its network runs"
        if self._obstacle and self._network:
            reason = f"the network of {self._network.origin} was not run, as {self._obstacle}"
        return self._verdict(plan, "consistent" if held else "names", "; ".join([*held, reason]), tested)

    def _verdict(self, plan: WeightPlan, evidence: Evidence, grounds: str, tested: Collection[str] = ()) -> Verdict:
        return Verdict(replace(plan, evidence=evidence, grounds=grounds), tested)

    def _by_network(self, plan: WeightPlan, source: Source, flows: Flows) -> Verdict | None:
        if not flows.file:
            return None
        assert self._images is not None
        try:
            tested = by_network.compare(
                self._model,
                plan,
                flows,
                self._images,
                source,
                self._tolerance,
                self._checks.skips,
                self._checks.renames,
            )
        except CannotRun as obstacle:
            self._obstacle = obstacle
            return None
        untested = [each for each in plan.entries if each.target not in tested and each.target in self.learned]
        if not tested:
            self._obstacle = CannotRun("no layer has the same ones before it in both")
            return None
        grounds = f"the model computes what the network of {source.network.origin} does"
        if untested:
            grounds += f"; not tested: {summarise(each.target for each in untested)}"
        running = (each for each in untested if each.target in self.flows.model)
        is_whole = all(by_network.picks_classes(each, plan, self.flows) for each in running)
        return self._verdict(plan, "output" if is_whole else "consistent", grounds, tested)

    def _by_start(self, plan: WeightPlan) -> Verdict | None:
        """The part of a graph that runs. Matching never sees it, since the layers after it would seem idle."""
        assert self._source is not None
        if (start := self._source.network.start) is None:
            return None
        source, obstacle = Source(start, self._tensors, self._source.images), self._obstacle
        with suppress(CannotRun):
            if verdict := self._by_network(plan, source, Flows(self.flows.model, source.trace())):
                grounds = f"{verdict.plan.grounds}; only a part of it was run, as {obstacle}"
                return self._verdict(plan, "consistent", grounds, verdict.tested)
        self._obstacle = obstacle
        return None

    def _by_settings(self, plan: WeightPlan) -> list[str]:
        order, settings = self._checkpoint.order, self._checkpoint.settings
        if order.is_run and not self.flows.file:
            by_settings.require_same_order(plan, self.flows.model, order, self._checkpoint.tensors)
        if not settings or self._images is None:
            return []
        return by_settings.compare(self._model, plan, self._trial(plan), self._images, settings, self._tolerance)

    def _by_config(self, plan: WeightPlan) -> list[str]:
        if not self._config or self._checkpoint.network or isinstance(self._obstacle, NotItsConfig):
            return []
        assert self._images is not None
        return by_config.compare(self._model, self._trial(plan), self._images, self._config, self._tolerance)

    def _by_statistics(self, plan: WeightPlan) -> Collection[str]:
        has_statistics = any(entry.target.endswith("running_mean") for entry in plan.entries)
        if plan.status == "exact" or not has_statistics or self._user_images is None:
            return ()
        fitting = by_statistics.compare(self._trial(plan), self._user_images, frozenset(plan.initialised))
        return self._traced.flow if fitting else ()

    def _trial(self, plan: WeightPlan) -> Trial:
        return Trial(self._model, plan.entries, self._tensors)

    @cached_property
    def _config(self) -> Config:
        """The one beside the weights, if it is timm's or transformers'."""
        with suppress(WeightsError):
            config = self._checkpoint.read_config()
            return {} if described_network(config) is None else config
        return {}

    @cached_property
    def _network(self) -> Network | None:
        return self._checkpoint.network or described_network(self._config)

    @cached_property
    def _traced(self) -> Traced:
        inputs: Any = None if self._check is None else expected.inputs_for(self._model, self._check[0])
        size = self._checkpoint.network.size if self._checkpoint.network else None
        traced = trace_model(self._model, inputs, [size] if size else [])
        if not traced.flow and self._user_images is not None:
            return trace_model(self._model, expected.inputs_for(self._model, self._user_images[:1]))
        return traced

    @cached_property
    def _images(self) -> Tensor | None:
        inputs = self._traced.inputs
        return inputs if isinstance(inputs, Tensor) and not inputs.is_meta else None

    @cached_property
    def _user_images(self) -> Tensor | None:
        images = self._checks.images
        images = images() if callable(images) else images
        if images is not None and not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
            raise WeightsError("`images` must be a float tensor of N x C x H x W, normalised as the model takes them.")
        return images if images is not None and len(images) else None

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: in_single_precision(tensor) for name, tensor in self._checkpoint.tensors.items()}

    @cached_property
    def _source(self) -> Source | None:
        if self._checks.check is False or self._network is None or self._images is None:
            return None
        images = in_single_precision(self._images if self._traced.first_input is None else self._traced.first_input)
        if self._checkpoint.network:
            return Source(self._network, self._tensors, images)
        with suppress(Refusal):
            folded = fold(replace(self._checkpoint, tensors=self._tensors), nn.Module())
            if not folded.problems and not (folded.notes and self._checks.skips):
                return Source(self._network, self._tensors, images, folded)
        self._obstacle = CannotRun("not all the pieces of its weights are folded in")
        return None

    @cached_property
    def _tolerance(self) -> float:
        if self._checks.tolerance is not None:
            return self._checks.tolerance
        # A model in half precision has rounded the constants that it computed.
        return tolerance_for(*{buffer.dtype for buffer in self._model.buffers()})
