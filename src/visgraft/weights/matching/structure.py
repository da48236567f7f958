"""Pairing the layers that names leave open: apply the evidence, strongest first, until all is settled or none helps."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise

from visgraft.core.errors import first_few
from visgraft.weights.matching import clues, graph, nesting, order, recorded
from visgraft.weights.matching.audit import objections
from visgraft.weights.matching.layers import Layer
from visgraft.weights.matching.partition import Cell, Partition
from visgraft.weights.matching.refusal import Refusal, Tie
from visgraft.weights.stated import Order

Evidence = Callable[[Partition], bool]

_MOST_CHOICES = 6


def _evidence(record: Order) -> Sequence[Evidence]:
    return (
        graph.split_by_graph,
        partial(recorded.split_by_record, record),
        clues.split_by_same_segments,
        order.split_by_spelled_order,
        nesting.split_by_nesting,
        clues.split_by_rules,
        clues.split_by_company,
        clues.split_by_words,
        clues.split_by_telling_word,
        clues.split_by_letters,
        order.split_off_later_layers,
        order.split_off_unused_blocks,
        order.split_by_running_order,
        *([order.split_by_creation_order] if record.is_whole else []),
    )


def pair_layers(
    source: Sequence[Layer], target: Sequence[Layer], named: Mapping[Layer, Layer], record: Order
) -> Partition:
    """Give each of the model's layers one of the file's. `named` holds the pairs that names have settled."""
    partition = Partition(source, target)
    for model_layer, file_layer in named.items():
        partition.split([file_layer], [model_layer], "name")
    evidence = _evidence(record)
    while partition.open_cells() and any(split(partition) for split in evidence):
        pass
    if partition.open_cells():
        raise _tie(_first_tie(partition))
    if reading := recorded.other_reading(record, partition, named):
        raise _against_the_record(partition, reading)
    for problem, layers in objections(partition, named):
        if recorded.outweighs_numbers(record, partition, layers):
            continue
        # What both networks' runs have shown outweighs what their names suggest.
        if not all(layer.use and partition.origin[layer].use for layer in layers):
            raise _doubt(problem, [partition.origin[layer] for layer in layers], layers)
    return partition


def _tie(cell: Cell) -> Tie:
    sources, targets = [layer for group in order.spelled_order(cell.source) for layer in group], list(cell.target)
    problem = (
        f"{first_few(layer.name for layer in sources)} in the file fit "
        f"{first_few(layer.name for layer in targets)} in the model equally well"
    )
    by_area = sorted(targets, key=lambda layer: layer.use.area if layer.use else 0)
    if is_pyramid := all(order.on_other_levels(*neighbours) for neighbours in pairwise(by_area)):
        targets = by_area
    if len(sources) == len(targets) == len(order.spelled_order(sources)) > 2 and (is_pyramid or order.climbs(targets)):
        # The stages of a decoder and the levels of a pyramid leave only the direction of their numbers open.
        return Tie(problem, [dict(map(_rename, sources, way)) for way in (targets, targets[::-1])])
    return Tie(problem, [dict([_rename(source, targets[0])]) for source in sources[:_MOST_CHOICES]])


def _against_the_record(partition: Partition, reading: Mapping[Layer, Layer]) -> Tie:
    problem = (
        f"by their names {first_few(partition.origin[layer].name for layer in reading)} in the file go into "
        f"{first_few(layer.name for layer in reading)}, but the file records them in another order"
    )
    return Tie(problem, [dict(_rename(way[layer], layer) for layer in reading) for way in (reading, partition.origin)])


def _doubt(problem: str, sources: Sequence[Layer], targets: Sequence[Layer]) -> Refusal:
    pairs = " and ".join(f"{source.name} into {target.name}" for source, target in zip(sources, targets, strict=True))
    problem = f"shapes and order would put {pairs}, but {problem}"
    if len(targets) == 2 and targets[0].signature == targets[1].signature:
        return Tie(problem, [dict(map(_rename, sources, way)) for way in (targets, targets[::-1])])
    return Refusal(problem, "If that is right after all, say so with `rename`, from the file's names to the model's.")


def _first_tie(partition: Partition) -> Cell:
    # Weights come first because their norms follow them, and small cells because they lie within one block.
    def rank(cell: Cell) -> tuple[bool, int, int]:
        layer = next(iter(cell.target))
        return len(layer.shape) < 2, len(cell.source), layer.position

    return min(partition.open_cells(), key=rank)


def _rename(source: Layer, target: Layer) -> tuple[str, str]:
    """The entry of `rename` that pairs two layers. Query, key and value have no one name, but their module has."""
    if source.path[-1:] == target.path[-1:] == ("qkv",):
        return source.name.removesuffix(".qkv"), target.name.removesuffix(".qkv")
    return source.name, target.name
