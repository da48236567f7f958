"""Evidence from order. A file's keys may be sorted or shuffled, so its order is only what its names spell out."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from visgraft.weights.matching.layers import Layer, subtrees
from visgraft.weights.matching.partition import Cell, Partition
from visgraft.weights.matching.words import Path, common_depth, counted, shared_depth, spelling, template, turn, words


def as_they_run(layers: Sequence[Layer]) -> list[Layer]:
    """A model's layers as if it defined each module's children in the order in which it first runs them."""
    tree = subtrees(layers)
    keys: dict[Path, tuple[int, int]] = {}
    latest: dict[Path, int] = {}
    for index, (module, inside) in enumerate(tree.items()):
        # A module that does not run stays behind the sibling that is defined before it.
        turn = min((layer.use.first for layer in inside if layer.use), default=latest.get(module[:-1], 0))
        keys[module], latest[module[:-1]] = (turn, index), turn
    return sorted(layers, key=lambda layer: [keys[layer.path[: depth + 1]] for depth in range(len(layer.path))])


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
    # Of two layers, one that is called the output comes second.
    outputs = [segment for segment in segments if "out" in words([segment])]
    if len(segments) == 2 and len(outputs) == 1 and all(turn(segment) is None for segment in segments):
        return sorted(segments, key=outputs.__contains__)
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
    cuts = source_cuts & target_cuts
    inner = [cut for cut in cuts if cut < len(target)]
    # Names that count against the run follow some other custom, which the file may or may not share.
    if any(runs_before(target[cut], target[cut - 1]) for cut in inner) or lacks_direction(partition, source, target):
        return False
    return _cut(partition, source, target, cuts)


def split_by_running_order(partition: Partition) -> bool:
    """Pair the file's spelled order with the order in which the model runs, where each layer leads to the next."""
    spans = partition.spans()
    changed = False
    for cell in partition.open_cells():
        source, cuts = _flatten(spelled_order(cell.source))
        target = _by_turn(cell.target)
        cuts = {cut for cut in cuts if cut <= len(target)}
        inner = [cut for cut in cuts if cut < len(target)]
        spelled = _flatten(spelled_order(target))
        if (
            all(layer.use for layer in target)
            and all(runs_before(target[cut - 1], target[cut]) for cut in inner)
            and all({*spelled[0][:cut]} == {*target[:cut]} for cut in spelled[1])
            and not any(_interleave(source[cut - 1].path, source[cut].path, spans) for cut in inner)
            and not _may_count_levels(partition, source, target)
        ):
            changed |= _cut(partition, source, target, cuts)
    return changed


def split_by_creation_order(partition: Partition) -> bool:
    """For a file that lists layers in the order of their first use, and has so far agreed with the model's order."""
    paired = _by_turn(layer for layer in partition.origin if layer.use)
    if any(
        runs_before(one, other) and partition.origin[one].position > partition.origin[other].position
        for one, other in pairwise(paired)
    ):
        return False
    changed = False
    for cell in partition.open_cells():
        source, target = sorted(cell.source, key=lambda layer: layer.position), _by_turn(cell.target)
        if all(layer.use for layer in target) and all(runs_before(*neighbours) for neighbours in pairwise(target)):
            changed |= _cut(partition, source, target, range(1, len(target) + 1))
    return changed


def _by_turn(layers: Iterable[Layer]) -> list[Layer]:
    return sorted(layers, key=lambda layer: layer.use.first if layer.use else 0)


def runs_before(earlier: Layer, later: Layer) -> bool:
    """Whether one leads to the other. Branches do not, and an author may number them in any order."""
    return earlier.use is not None and later.use is not None and earlier.use.precedes(later.use)


def climbs(layers: Iterable[Layer]) -> bool:
    """Whether the model runs these layers on ever finer maps, as a decoder does."""
    areas = [layer.use.area for layer in _by_turn(layers) if layer.use]
    return bool(areas) and 0 < areas[0] < areas[-1] and areas == sorted(areas)


def on_other_levels(one: Layer, other: Layer) -> bool:
    """Whether they are parallel branches on maps of different sizes, as the outputs of a feature pyramid are."""
    if one.use is None or other.use is None or runs_before(one, other) or runs_before(other, one):
        return False
    return 0 != one.use.area != other.use.area != 0


def lacks_direction(partition: Partition, source: Sequence[Layer], target: Sequence[Layer]) -> bool:
    """Whether the file may number these layers from either end. Both lists are in the order of their names."""
    if all(on_other_levels(*neighbours) for neighbours in pairwise(target)) and has_same_list_name(source, target):
        return False
    return _may_count_levels(partition, source, target) or _may_count_branches(partition, source, target)


def has_same_list_name(source: Sequence[Layer], target: Sequence[Layer]) -> bool:
    """Whether both sides call the list that holds these layers the same, and so share its numbering."""
    theirs, ours = (side[0].path[: common_depth([layer.path for layer in side]) + 1] for side in (source, target))
    return spelling(template(theirs[-2:])) == spelling(template(ours[-2:]))


def _may_count_branches(partition: Partition, source: Sequence[Layer], target: Sequence[Layer]) -> bool:
    depth, model_depth = (common_depth([layer.path for layer in side]) for side in (source, target))
    if any(len(layer.path) == depth for layer in source) or any(len(layer.path) == model_depth for layer in target):
        return False
    branches = list({layer.path[model_depth]: layer for layer in target}.values())
    if len(branches) < 2 or not all(on_other_levels(*neighbours) for neighbours in pairwise(branches)):
        return False
    # Branches of different makes are told apart by that.
    makes = defaultdict(set)
    for layer in source:
        makes[layer.path[depth]].add(layer.path[depth + 1 :])
    if len(set(map(frozenset, makes.values()))) > 1 or has_same_list_name(source, target):
        return False
    # A branch that is paired already shows the direction, unless it is the middle one.
    family = template(source[0].path[: depth + 1])
    members = [
        path for path in partition.source_tree if path[:-1] == source[0].path[:depth] and template(path) == family
    ]
    known = [
        (counted(member[-1])[1], image.path[model_depth])
        for member in members
        for layer in partition.source_tree[member]
        if (image := partition.image.get(layer)) and _is_sibling(image.path, target[0].path, model_depth)
    ]
    theirs = [counted(segment)[1] for segment in makes]
    ours = [counted(layer.path[model_depth])[1] for layer in branches]
    return not any(
        (number <= min(theirs) and counted(place)[1] <= min(ours))
        or (number >= max(theirs) and counted(place)[1] >= max(ours))
        for number, place in known
    )


def _may_count_levels(partition: Partition, source: Sequence[Layer], target: Sequence[Layer]) -> bool:
    """Whether the file's numbers could run either way: a decoder's stages are numbered by turn or by level."""
    depth = common_depth([layer.path for layer in source])
    if not climbs(target) or any(len(layer.path) == depth for layer in source):
        return False
    parent, (family, _) = source[0].path[:depth], counted(source[0].path[depth])
    numbers = sorted({counted(layer.path[depth])[1] for layer in source})
    # Numbers with gaps are those of a Sequential, which runs as it stands.
    if not all(numbers) or any(later[0] - earlier[0] > 1 for earlier, later in pairwise(numbers)):
        return False
    # Stages that are paired already show the direction.
    known = [
        (counted(layer.path[depth])[1], image)
        for layer, image in partition.image.items()
        if len(layer.path) > depth and layer.path[:depth] == parent and counted(layer.path[depth])[0] == family
    ]
    first, *_, last = _by_turn(target)
    return not any(
        (number < numbers[-1] and runs_before(image, first)) or (number > numbers[0] and runs_before(last, image))
        for number, image in known
    )


def _is_sibling(one: Path, other: Path, depth: int) -> bool:
    return one[:depth] == other[:depth] and template(one[depth : depth + 1]) == template(other[depth : depth + 1])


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
