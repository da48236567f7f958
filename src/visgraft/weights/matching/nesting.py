"""Evidence from nesting: the layers of one module of the file stand together in the model.

Once one layer of a module is paired, the module must be a run of the model's layers around that one, with the same
cells. If there is just one such run, the module's other layers belong in it.
"""

from collections import defaultdict
from itertools import accumulate, pairwise

from visgraft.weights.matching.layers import Layer
from visgraft.weights.matching.partition import Cell, Partition
from visgraft.weights.matching.words import Path, shared_depth


def split_by_nesting(partition: Partition) -> bool:
    sums = [0, *accumulate(partition.cell_of[layer].tag for layer in partition.target)]
    claims: dict[Path, list[tuple[range, list[Layer]]]] = defaultdict(list)
    scattered = set()
    for module, (first, last) in partition.spans().items():
        layers = [layer for layer in partition.source_tree[module] if partition.cell_of[layer].target]
        size, tags = len(layers), sum(partition.cell_of[layer].tag for layer in layers)
        starts = range(max(last - size + 1, 0), min(first, len(partition.target) - size) + 1)
        runs = [range(start, start + size) for start in starts if sums[start + size] - sums[start] == tags]
        if not runs and not any(partition.cell_of[layer].has_surplus for layer in layers):
            scattered.add(module[:-1])
        runs = [run for run in runs if _joints(partition.target, run) <= 0]
        if module and len(runs) == 1:
            claims[module[:-1]].append((runs[0], layers))

    changed = False
    for parent, siblings in claims.items():
        siblings.sort(key=lambda claim: claim[0].start)
        if any(one.stop > other.start for (one, _), (other, _) in pairwise(siblings)):
            continue
        for run, layers in siblings:
            # Where one module lies scattered over the model, its sibling's run may be chance.
            if parent not in scattered or _joints(partition.target, run) < 0:
                changed |= _bind(partition, layers, partition.target[run.start : run.stop])
    return changed


def _joints(target: list[Layer], run: range) -> int:
    """Below 0 if the run is one module of the model, 0 if it is some whole children of one, above 0 if it cuts one."""
    first, last = target[run.start].path, target[run.stop - 1].path
    before = shared_depth(target[run.start - 1].path, first) if run.start else -1
    after = shared_depth(last, target[run.stop].path) if run.stop < len(target) else -1
    return max(before, after) - shared_depth(first, last)


def _bind(partition: Partition, source: list[Layer], target: list[Layer]) -> bool:
    sides: dict[Cell, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((source, target)):
        for layer in layers:
            sides[partition.cell_of[layer]][side].append(layer)
    changed = False
    for inside_source, inside_target in sides.values():
        if len(inside_source) == len(inside_target):
            changed |= partition.split(inside_source, inside_target, "nesting")
    return changed
