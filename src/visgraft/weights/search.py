"""Finding the one plan that the evidence leaves. Where several readings fit, each is planned and tested."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from visgraft.core.errors import WeightsError
from visgraft.weights.flow import UNTRACED, Flows
from visgraft.weights.matching.refusal import Refusal, Tie
from visgraft.weights.matching.reversal import other_directions
from visgraft.weights.plan import WeightPlan
from visgraft.weights.steps import Entry
from visgraft.weights.verify.witness import Verdict, Witness

Rename = Mapping[str, str]
# From further entries of `rename`, and the flows, to a plan.
Planner = Callable[[Rename, Flows], WeightPlan]

# Each tie multiplies the readings, and each reading costs a match and perhaps a run.
_MOST_MATCHES_A_CHOICE = 16


def find_plan(plan_with: Planner, witness: Witness) -> WeightPlan:
    """Raises `Refusal` unless one plan fits, or one of several passes a test that the others would not."""
    plan = None
    # A model's own names need no trace.
    with suppress(Refusal):
        plan = plan_with({}, UNTRACED)
    try:
        if plan is None or plan.status != "exact":
            plan = plan_with({}, witness.flows)
        return _tested(plan, plan_with, witness)
    except Tie as tie:
        return _settle(tie, plan_with, witness)


def _tested(plan: WeightPlan, plan_with: Planner, witness: Witness) -> WeightPlan:
    """The plan or, if it fails, the one in which the file's numbers count the other way, if an output proves that."""
    try:
        return witness.test(plan).plan
    except Tie:
        raise
    except Refusal:
        for rename in other_directions(plan.entries):
            with suppress(Refusal, WeightsError):
                verdict = witness.test(plan_with(rename, witness.flows))
                if _proves(verdict, _disputed([plan, verdict.plan], witness)):
                    return _chosen(verdict, "output")
        raise


def _settle(tie: Tie, plan_with: Planner, witness: Witness) -> WeightPlan:
    readings = [_readings(choice, plan_with, witness.flows) for choice in tie.choices]
    plans = [plan for found in readings for plan in found if plan is not None]
    disputed = _disputed(plans, witness)
    passed: dict[int, Verdict] = {}
    failures = []
    for plan in plans:
        try:
            passed[id(plan)] = verdict = witness.test(plan)
        except Refusal as failure:
            failures.append(failure)
            continue
        if _proves(verdict, disputed):
            return _chosen(verdict, "output")
    is_exhaustive = len(plans) == sum(map(len, readings))
    if failures and is_exhaustive and len(passed) == 1 and (verdict := next(iter(passed.values()))).tested:
        return _chosen(verdict, "statistics")
    if failures and is_exhaustive and not passed:
        raise Refusal(f"{tie.problem}, and no reading passes. In the first, {failures[0].problem}", failures[0].advice)
    offers = [
        f"rename={dict(choice)}"
        for choice, found in zip(tie.choices, readings, strict=True)
        if any(plan is None or id(plan) in passed for plan in found)
    ]
    # One offer alone would read as the answer, and nothing has shown that it is.
    if len(offers) < 2:
        raise tie
    raise Refusal(tie.problem, f"Say which is meant, or pass `check` to have each tried: {' or '.join(offers)}.")


def _readings(choice: Rename, plan_with: Planner, flows: Flows) -> list[WeightPlan | None]:
    """The plans that follow from a choice. None stands for those that were not reached."""
    pending = [dict(choice)]
    plans: list[WeightPlan | None] = []
    for _ in range(_MOST_MATCHES_A_CHOICE):
        rename = pending.pop()
        try:
            plans.append(plan_with(rename, flows))
        except Tie as tie:
            pending += [rename | dict(more) for more in reversed(tie.choices) if not more.keys() <= rename.keys()]
        except (Refusal, WeightsError):
            pass
        if not pending:
            return plans
    return [*plans, None]


def _disputed(plans: Sequence[WeightPlan], witness: Witness) -> set[str]:
    """The model's parameters on whose sources the plans disagree."""
    return {entry.target for plan in plans for entry in _sources(plan) ^ _sources(plans[0])} & witness.learned


def _proves(verdict: Verdict, disputed: set[str]) -> bool:
    return verdict.plan.evidence == "output" and all(name in verdict.tested for name in disputed)


def _sources(plan: WeightPlan) -> set[Entry]:
    return {replace(entry, reason="") for entry in plan.entries}


def _chosen(verdict: Verdict, reason: str) -> WeightPlan:
    entries = (replace(entry, reason=reason) if entry.reason == "rename" else entry for entry in verdict.plan.entries)
    return replace(verdict.plan, entries=tuple(entries))
