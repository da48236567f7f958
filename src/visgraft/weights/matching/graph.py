"""Evidence from running both networks: a layer has the same place in each, whatever it is called."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from visgraft.weights.flow import each_turn, union
from visgraft.weights.matching.layers import Layer
from visgraft.weights.matching.partition import Cell, Partition


def split_by_graph(partition: Partition) -> bool:
    """Part layers by how many like ones come before them, and then by what runs just before or after them."""
    if not any(layer.use for layer in partition.source):
        return False
    feeder: dict[Layer, Layer] = {}
    reader: dict[Layer, Layer] = {}
    for side in (partition.source, partition.target):
        links = list(_links(side))
        feeder |= _only((later, earlier) for earlier, later in links)
        reader |= _only(links)

    def depth(layer: Layer, alike: int) -> Hashable:
        return (layer.use.upstream & alike).bit_count() if layer.use else None

    def beside(neighbours: dict[Layer, Layer]) -> Callable[[Layer, int], Hashable]:
        return lambda layer, _: partition.cell_of[neighbours[layer]] if layer in neighbours else None

    def is_pooled(layer: Layer, _: int) -> Hashable:
        return layer.use and any("pool" in name for name in layer.use.route[-1:])

    for key in (depth, beside(feeder), beside(reader), is_pooled):
        if any([_split(partition, cell, key) for cell in partition.open_cells()]):  # noqa: C419
            return True
    return False


def _links(layers: list[Layer]) -> Iterable[tuple[Layer, Layer]]:
    """Each layer that feeds another, with that other."""
    by_turn = {turn: layer for layer in layers if layer.use for turn in each_turn(layer.use.turns)}
    for layer in layers:
        feeders = each_turn(layer.use.feeders) if layer.use else ()
        yield from ((feeder, layer) for feeder in {by_turn[turn] for turn in feeders if turn in by_turn})


def _only(pairs: Iterable[tuple[Layer, Layer]]) -> dict[Layer, Layer]:
    others = defaultdict(list)
    for layer, other in pairs:
        others[layer].append(other)
    return {layer: found[0] for layer, found in others.items() if len(found) == 1}


def _split(partition: Partition, cell: Cell, key: Callable[[Layer, int], Hashable]) -> bool:
    # A layer that did not run could be any of them.
    if not all(layer.use for layer in cell.target) or sum(bool(layer.use) for layer in cell.source) < len(cell.target):
        return False
    groups: dict[Hashable, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((cell.source, cell.target)):
        alike = union(layer.use.first for layer in layers if layer.use)
        for layer in layers:
            groups[key(layer, alike)][side].append(layer)
    if any(len(source) < len(target) for source, target in groups.values()):
        return False
    return any([partition.split(source, target, "graph") for source, target in groups.values() if target])  # noqa: C419
