"""Evidence from order. A file's keys may be sorted or shuffled, so its order is only what its names spell out."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from visgraft.weights.matching.layers import Layer
from visgraft.weights.matching.partition import Cell, Partition
from visgraft.weights.matching.words import Path, common_depth, counted, shared_depth, template, turn


def spelled_order(layers: Collection[Layer]) -> list[list[Layer]]:
    """Sort layers into groups, each of which precedes the next by its names: "layer2" before "layer10"."""
    depth = common_depth([layer.path for layer in layers])
    if len(layers) == 1 or any(len(layer.path) == depth for layer in layers):
        return [list(layers)]
    children = defaultdict(list)
    for layer in layers:
        children[layer.path[depth]].append(layer)
    ordered = _sorted_siblings(children)
    if ordered is None:
        return [list(layers)]
    return [group for segment in ordered for group in spelled_order(children[segment])]


def _sorted_siblings(segments: Collection[str]) -> list[str] | None:
    if len({counted(segment)[0] for segment in segments}) == 1:
        by_number = {counted(segment)[1]: segment for segment in segments}
        return [by_number[number] for number in sorted(by_number)] if len(by_number) == len(segments) else None
    by_turn = {place: segment for segment in segments if (place := turn(segment)) is not None}
    return [by_turn[place] for place in sorted(by_turn)] if len(by_turn) == len(segments) else None


def split_by_spelled_order(partition: Partition) -> bool:
    """Pair first with first where the names on both sides give an order."""
    return any([_split_spelled(partition, cell) for cell in partition.open_cells() if not cell.has_surplus])  # noqa: C419


def split_off_later_layers(partition: Partition) -> bool:
    """The same where the file has more such layers: a model may stop early. The leftovers are examined afterwards."""
    return any([_split_spelled(partition, cell) for cell in partition.open_cells() if cell.has_surplus])  # noqa: C419


def split_off_unused_blocks(partition: Partition) -> bool:
    """A numbered block with one layer left over and none paired is left over as a whole."""
    spans = partition.spans()
    changed = False
    for module, layers in partition.source_tree.items():
        is_apart = module and counted(module[-1])[1] and module not in spans and module[:-1] in spans
        if is_apart and any(not partition.cell_of[layer].target for layer in layers):
            for layer in layers:
                changed |= partition.split([layer], [], "nesting")
    return changed


def _split_spelled(partition: Partition, cell: Cell) -> bool:
    source, source_cuts = _flatten(spelled_order(cell.source))
    target, target_cuts = _flatten(spelled_order(cell.target))
    return _cut(partition, source, target, source_cuts & target_cuts)


def split_by_definition_order(partition: Partition) -> bool:
    """Pair the file's spelled order with the model's order of definition, where that means something."""
    spans = partition.spans()
    changed = False
    for cell in partition.open_cells():
        source, cuts = _flatten(spelled_order(cell.source))
        target = list(cell.target)
        cuts = {cut for cut in cuts if cut <= len(target)}
        inner = [cut for cut in cuts if cut < len(target)]
        if _are_twin_lists(target) or any(
            _interleave(source[cut - 1].path, source[cut].path, spans)
            or side_by_side(partition, target[cut - 1], target[cut])
            for cut in inner
        ):
            continue
        changed |= _cut(partition, source, target, cuts)
    return changed


def split_by_creation_order(partition: Partition) -> bool:
    """For a file that lists layers in the order of their first use, and has so far agreed with the model's order."""
    positions = [partition.origin[layer].position for layer in partition.target if layer in partition.origin]
    if positions != sorted(positions):
        return False
    changed = False
    for cell in partition.open_cells():
        source, target = sorted(cell.source, key=lambda layer: layer.position), list(cell.target)
        if not any(side_by_side(partition, *neighbours) for neighbours in pairwise(target)):
            changed |= _cut(partition, source, target, range(1, len(target) + 1))
    return changed


def _flatten(groups: Iterable[list[Layer]]) -> tuple[list[Layer], set[int]]:
    layers: list[Layer] = []
    cuts = set()
    for group in groups:
        layers += group
        cuts.add(len(layers))
    return layers, cuts


def _cut(partition: Partition, source: Sequence[Layer], target: Sequence[Layer], cuts: Iterable[int]) -> bool:
    changed = False
    for start, stop in pairwise([0, *sorted(cuts)]):
        changed |= partition.split(source[start:stop], target[start:stop], "order")
    return changed


def _interleave(earlier: Path, later: Path, spans: dict[Path, tuple[int, int]]) -> bool:
    """Whether what is already paired shows that the model does not define these two blocks one after the other."""
    depth = shared_depth(earlier, later) + 1
    first, second = spans.get(earlier[:depth]), spans.get(later[:depth])
    return first is not None and second is not None and first[1] > second[0]


def side_by_side(partition: Partition, earlier: Layer, later: Layer) -> bool:
    """Whether `earlier` cannot feed `later`. They are then branches, which an author defines in any order."""
    if len(later.shape) < 2:
        return False
    leading = partition.target[partition.place[earlier] : partition.place[later]]
    return all(layer.shape[0] != later.shape[1] * later.groups for layer in leading)


def _are_twin_lists(layers: Sequence[Layer]) -> bool:
    """Whether the layers stand in lists of one length (a1, a2, b1, b2), which a model tends to run in turns."""
    depth = common_depth([layer.path for layer in layers])
    lists = defaultdict(set)
    for layer in layers:
        rest = layer.path[depth:]
        if rest and counted(rest[0])[1]:
            lists[template(rest[:1])].add(counted(rest[0])[1][0])
        elif len(rest) > 1 and rest[1].isdecimal():
            lists[rest[:1]].add(counted(rest[1])[1][0])
    # A gap means other layers in between: that is a Sequential, which runs as it stands.
    lengths = Counter(len(numbers) for numbers in lists.values() if max(numbers) - min(numbers) == len(numbers) - 1 > 0)
    return any(count > 1 for count in lengths.values())
