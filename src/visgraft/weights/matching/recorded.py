"""Evidence from the order that a file records. If that is the run, it outweighs the numbers in the file's names."""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from operator import and_, or_

from visgraft.weights.matching.layers import Layer, by_signature
from visgraft.weights.matching.order import runs_before, spelled_order
from visgraft.weights.matching.partition import Cell, Partition
from visgraft.weights.stated import Order, Place, comes_before

# How many like layers further on a contradiction is looked for. Those in between may be on parallel branches.
_REACH = 8


def split_by_record(order: Order, partition: Partition) -> bool:
    """Part like layers wherever all the earlier ones lead to all the later ones, as they then do in any run."""
    return any([_split(order, partition, cell) for cell in partition.open_cells() if not cell.has_surplus])  # noqa: C419


def _split(order: Order, partition: Partition, cell: Cell) -> bool:
    source = sorted(cell.source, key=lambda layer: _place(order, layer))
    uses = {layer: layer.use for layer in cell.target if layer.use}
    if not order.is_run or len(uses) < len(cell.target) or not all(_before(order, *two) for two in pairwise(source)):
        return False
    target = sorted(uses, key=lambda layer: uses[layer].first)
    earlier = list(accumulate((uses[layer].first for layer in target), or_))
    above_later = list(accumulate((uses[layer].upstream for layer in reversed(target)), and_))[::-1]
    cuts = [cut for cut in range(1, len(target)) if not earlier[cut - 1] & ~above_later[cut]]
    spans = pairwise([0, *cuts, len(target)])
    return any([partition.split(source[start:stop], target[start:stop], "order") for start, stop in spans])  # noqa: C419


def outweighs_numbers(order: Order, partition: Partition, layers: Sequence[Layer]) -> bool:
    """Whether both runs show that two of the model's layers are rightly paired, though one side counts down."""
    origins = [partition.origin[layer] for layer in layers]
    if not order.is_run or len(layers) != 2 or not (runs_before(*layers) and _before(order, *origins)):
        return False
    return any(spelled_order(two) == [[two[1]], [two[0]]] for two in (layers, origins))


def other_reading(order: Order, partition: Partition, named: Collection[Layer]) -> dict[Layer, Layer]:
    """Where the record speaks against the match: for those of the model's layers, the file's that it would give."""
    reading: dict[Layer, Layer] = {}
    open_to_doubt = (layer for layer in partition.target if layer not in named and not partition.origin[layer].use)
    for alike in by_signature(open_to_doubt).values():
        if all(layer.use for layer in alike):
            alike.sort(key=lambda layer: layer.use.first if layer.use else 0)
        else:
            alike = [layer for group in spelled_order(alike) for layer in group]
        disputed = {
            layer
            for index, one in enumerate(alike)
            for other in alike[index + 1 : index + _REACH]
            if _before(order, partition.origin[other], partition.origin[one]) and _leads(one, other)
            for layer in (one, other)
        }
        origins = sorted((partition.origin[layer] for layer in disputed), key=lambda layer: _place(order, layer))
        reading |= zip((layer for layer in alike if layer in disputed), origins, strict=True)
    return reading


def _leads(one: Layer, other: Layer) -> bool:
    """Of a model that did not run, only the numbers are known."""
    return runs_before(one, other) if one.use and other.use else spelled_order([one, other]) == [[one], [other]]


def _before(order: Order, one: Layer, other: Layer) -> bool:
    return comes_before(_place(order, one), _place(order, other))


def _place(order: Order, layer: Layer) -> Place:
    return order.places.get(layer.tensor_names[0], ())
