"""A second look at a finished match. Each pair rests on one kind of evidence; here every kind may object."""

from collections.abc import Collection, Iterator
from itertools import pairwise

from visgraft.weights.matching.clues import company
from visgraft.weights.matching.layers import Layer, by_signature
from visgraft.weights.matching.order import climbs, on_other_levels, runs_before, spelled_order
from visgraft.weights.matching.partition import Partition
from visgraft.weights.matching.words import Path, contradict, counted, shared_depth, words

# Layers that could be mistaken for each other stand near each other.
_REACH = 4


def objections(partition: Partition, named: Collection[Layer]) -> Iterator[tuple[str, list[Layer]]]:
    """Yield what is wrong, with the model's layers that it concerns. Those in `named` were paired by name."""
    if len(named) == len(partition.target):
        return
    for objection in (_contradictions, _better_swaps, _against_the_run, _broken_order):
        for problem, layers in objection(partition):
            if any(layer not in named for layer in layers):
                yield problem, layers


def _contradictions(partition: Partition) -> Iterator[tuple[str, list[Layer]]]:
    for target, source in partition.origin.items():
        if contradict(source.path, target.path):
            yield "the names mean different things", [target]


def _better_swaps(partition: Partition) -> Iterator[tuple[str, list[Layer]]]:
    for alike in by_signature(partition.target).values():
        for index, one in enumerate(alike):
            for other in alike[index + 1 : index + _REACH]:
                first, second = partition.origin[one], partition.origin[other]
                file_words, model_words = _telling_words(first, second), _telling_words(one, other)
                kept = len(file_words[0] & model_words[0]) + len(file_words[1] & model_words[1])
                swapped = len(file_words[0] & model_words[1]) + len(file_words[1] & model_words[0])
                if swapped > kept:
                    yield "the names would fit better the other way round", [one, other]
                gains = (
                    company(partition, second, one) - company(partition, first, one),
                    company(partition, first, other) - company(partition, second, other),
                )
                if sum(gains) > 0 and min(gains) >= 0:
                    yield "that parts a norm from the layer that it is named for", [one, other]


def _telling_words(one: Layer, other: Layer) -> tuple[frozenset[str], frozenset[str]]:
    first, second = words(one.path), words(other.path)
    return first - second, second - first


def _against_the_run(partition: Partition) -> Iterator[tuple[str, list[Layer]]]:
    for alike in by_signature(partition.target).values():
        for one, other in pairwise(alike):
            first, second = partition.origin[one], partition.origin[other]
            is_reversed = spelled_order([first, second]) == [[second], [first]]
            if is_reversed and len(spelled_order([one, other])) == 1 and runs_before(one, other):
                yield "the model runs them in the other order", [one, other]


def _broken_order(partition: Partition) -> Iterator[tuple[str, list[Layer]]]:
    """Numbered blocks must come in the same order on both sides, and be grouped into the same stages."""
    previous: tuple[int, int] | None = None
    for one, other in pairwise(partition.target):
        model_depth, model_step = _step(one.path, other.path)
        file_depth, file_step = _step(partition.origin[one].path, partition.origin[other].path)
        # The name of a gate and its value may hold both their numbers, as "w12" does.
        is_stack = one.gate_first is not None and model_depth == len(one.path) - 1
        if model_step * file_step < 0 and not (is_stack or climbs([one, other]) or on_other_levels(one, other)):
            yield "that reverses their numbers", [one, other]
        if model_step and file_step:
            if previous and (model_depth - previous[0]) * (file_depth - previous[1]) < 0:
                yield "the file and the model divide their blocks into different stages", [one, other]
            previous = (model_depth, file_depth)
        elif previous and (model_depth < previous[0] or file_depth < previous[1]):
            previous = None


def _step(one: Path, other: Path) -> tuple[int, int]:
    """The depth at which two names part, and whether they count up there (1), down (-1) or not at all (0)."""
    depth = shared_depth(one, other)
    if depth in (len(one), len(other)):
        return depth, 0
    (family, numbers), (other_family, other_numbers) = counted(one[depth]), counted(other[depth])
    return depth, (family == other_family) * ((other_numbers > numbers) - (other_numbers < numbers))
