"""What a run of a network shows of its structure: when each tensor is used, and which others come before it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple


class Gate(NamedTuple):
    """Rows whose output is activated and then multiplies that of the weight `value`, or of their own other half."""

    value: str | None
    comes_first: bool


class Flattening(NamedTuple):
    """How a map became a vector. `order` is "chw" or "hwc", say, and `sizes` are its channels, height and width."""

    order: str
    sizes: tuple[int, int, int]


UNKNOWN_ORDER = Flattening("", (0, 0, 0))


@dataclass(frozen=True)
class Use:
    """The place of a tensor or a layer in a run.

    Each operation that brings a weight to the input for the first time is a turn. Sets of turns are bit masks.

    Attributes:
        turns: Its own.
        feeders: The turns whose results reach it with no other turn in between.
        upstream: All the turns that its input depends on.
        area: The height times the width of the map that it gives, or 0 if it gives no map.
        route: The weightless operations between its feeders and it, but for those that only move values about.
        gate: If it is the weight of a gate, as in SwiGLU, what that acts on.
        flattening: If its input is a flattened map, how. UNKNOWN_ORDER also stands for a map that was a vector.
    """

    turns: int
    feeders: int
    upstream: int
    area: int = 0
    route: tuple[str, ...] = ()
    gate: Gate | None = None
    flattening: Flattening | None = None

    @property
    def first(self) -> int:
        """The mask of its first turn alone, which also sorts uses into running order."""
        return self.turns & -self.turns

    def precedes(self, other: "Use") -> bool:
        """Whether the input of `other` depends on this."""
        return bool(self.turns & other.upstream)


# By the tensors' names. One that took no part in the run is absent, so a network that cannot run has an empty flow.
Flow = Mapping[str, Use]


class Flows(NamedTuple):
    """Those of the model, and of the network that the file came from."""

    model: Flow
    file: Flow


UNTRACED = Flows({}, {})


def joint_use(flow: Flow, names: Iterable[str]) -> Use | None:
    """The use of a layer that has these tensors."""
    uses = sorted((flow[name] for name in names if name in flow), key=lambda use: use.turns)
    if not uses:
        return None
    turns = union(use.turns for use in uses)
    feeders, upstream = union(use.feeders for use in uses), union(use.upstream for use in uses)
    return Use(turns, feeders & ~turns, upstream & ~turns, uses[0].area, uses[0].route, flattening=uses[0].flattening)


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def each_turn(mask: int) -> Iterator[int]:
    """The masks of single turns that make up `mask`, the earliest first."""
    while mask:
        yield mask & -mask
        mask &= mask - 1
