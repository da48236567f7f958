"""Evidence from how layers are named: the same words, the renaming seen in other blocks, a norm named for its layer."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from itertools import product

from visgraft.weights.matching.layers import Layer
from visgraft.weights.matching.order import has_same_list_name, lacks_direction
from visgraft.weights.matching.partition import Cell, Partition
from visgraft.weights.matching.words import Path, common_depth, shared_depth, spelling, template, tokens, words

# Comparing each layer with each is quadratic. A larger cell spans many blocks, which order and nesting part first.
_LARGEST_CELL = 32

Score = Callable[[Layer, Layer], int]
# The block that holds a layer, with its numbers blanked, and the layer's name within it.
Name = tuple[Path, Path]


def split_by_same_segments(partition: Partition) -> bool:
    """Pair layers whose names, where they differ within the cell, are the same numbered words in another order."""
    changed = False
    for cell in partition.open_cells():
        source_depth, target_depth = _depths(cell)
        source = {_labels(layer.path[source_depth:]): layer for layer in cell.source}
        target = {_labels(layer.path[target_depth:]): layer for layer in cell.target}
        if len(source) == len(cell.source) == len(cell.target) and source.keys() == target.keys():
            theirs, ours = [source[labels] for labels in target], list(target.values())
            # Bare numbers are no shared words: two lists with different names may count from different ends.
            is_list = all(layer.path[source_depth:][:1] and layer.path[source_depth].isdigit() for layer in theirs)
            if is_list and not has_same_list_name(theirs, ours) and lacks_direction(partition, theirs, ours):
                continue
            for labels, layer in source.items():
                changed |= partition.split([layer], [target[labels]], "words")
    return changed


def _labels(path: Path) -> Path:
    named = sorted(spelling([segment]) for segment in path if not segment.isdigit())
    return (*named, *filter(str.isdigit, path))


def split_by_rules(partition: Partition) -> bool:
    """Pair layers as the same names were paired in other blocks, if those blocks all agree."""
    examples: dict[tuple[Name, Name], list[tuple[Path, Path]]] = defaultdict(list)
    depths = {_depths(cell) for cell in partition.open_cells()}
    for source, target in partition.image.items():
        for source_depth, target_depth in depths:
            if source_depth < len(source.path) and target_depth < len(target.path):
                names = _in_any_block(source.path, source_depth), _in_any_block(target.path, target_depth)
                examples[names].append((source.path[:source_depth], target.path[:target_depth]))
    in_file, in_model = {layer.path for layer in partition.source}, {layer.path for layer in partition.target}

    @cache
    def rules(sources: tuple[Name, ...], targets: tuple[Name, ...]) -> set[tuple[Name, Name]]:
        # In a block that lacks its first layer, "bn1" is the second norm. Such a block shows by having more of the
        # rival names on one side than on the other, and teaches nothing.
        return {
            names
            for names in product(sources, targets)
            for theirs, ours in examples.get(names, ())
            if sum(theirs + rest in in_file for _, rest in sources)
            == sum(ours + rest in in_model for _, rest in targets)
        }

    changed = False
    for cell in partition.open_cells():
        if len(cell.source) <= _LARGEST_CELL:
            source_depth, target_depth = _depths(cell)
            sources = {layer: _in_any_block(layer.path, source_depth) for layer in cell.source}
            targets = {layer: _in_any_block(layer.path, target_depth) for layer in cell.target}
            known = rules(tuple(sources.values()), tuple(targets.values()))
            seen = {pair for pair in product(sources, targets) if (sources[pair[0]], targets[pair[1]]) in known}
            changed |= _pair_clear_winners(partition, cell, partial(_is_among, seen), "other blocks")
    return changed


def _is_among(pairs: set[tuple[Layer, Layer]], source: Layer, target: Layer) -> int:
    return (source, target) in pairs


def _in_any_block(path: Path, depth: int) -> Name:
    return template(path[:depth]), path[depth:]


def split_by_words(partition: Partition) -> bool:
    changed = False
    for cell in partition.open_cells():

        def shared(source: Layer, target: Layer, depths: tuple[int, int] = _depths(cell)) -> int:
            return len(words(source.path[depths[0] :]) & words(target.path[depths[1] :]))

        changed |= _pair_clear_winners(partition, cell, shared, "words")
    return changed


def split_by_letters(partition: Partition) -> bool:
    """A lone letter means nothing, but "proj_w" is still "projection_w" and not "projection_l"."""

    def letters(layer: Layer) -> set[str]:
        return {token for segment in layer.path[-1:] for token in tokens(segment)[1:] if len(token) == 1}

    def shared(source: Layer, target: Layer) -> int:
        return sum(letter.isalpha() for letter in letters(source) & letters(target))

    return any([_pair_clear_winners(partition, cell, shared, "words") for cell in partition.open_cells()])  # noqa: C419


def split_by_telling_word(partition: Partition) -> bool:
    """Part the layers that bear a word, such as "decoder", from the rest, where as many do on both sides."""
    changed = False
    for cell in partition.open_cells():
        bearers: dict[str, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
        for side, (layers, depth) in enumerate(zip((cell.source, cell.target), _depths(cell), strict=True)):
            for layer in layers:
                for word in words(layer.path[depth:]):
                    bearers[word][side].append(layer)
        for _, (source, target) in sorted(bearers.items()):
            if len(source) == len(target) > 1:
                changed |= partition.split(source, target, "words")
    return changed


def split_by_company(partition: Partition) -> bool:
    """Pair a norm with the file's norm that is named for the same layer, as "bn3" is for "conv3"."""
    changed = False
    for cell in partition.open_cells():
        changed |= _pair_clear_winners(partition, cell, lambda *pair: company(partition, *pair), "neighbour")
    return changed


def company(partition: Partition, source: Layer, target: Layer) -> int:
    """How near `source` is by name to the file's form of the layer that the norm `target` is named for."""
    place = partition.place[target]
    neighbours = [
        layer
        for layer in partition.target[max(place - 1, 0) : place + 2]
        if len(target.shape) == 1 and len(layer.shape) > 1
    ]
    nearness = [_nearness(target.path, layer.path) for layer in neighbours]
    if not neighbours or nearness.count(max(nearness)) > 1:
        return 0
    companion = neighbours[nearness.index(max(nearness))]
    depth = shared_depth(target.path, companion.path)
    is_named_for_it = max(nearness) % 2 or all(
        shared_depth(target.path, layer.path) < depth
        for layer in partition.target[max(place - 2, 0) : place + 3]
        if layer not in (target, companion)
    )
    if not is_named_for_it or companion not in partition.origin:
        return 0
    return _nearness(source.path, partition.origin[companion].path)


def _nearness(one: Path, other: Path) -> int:
    """Twice the depth of the module that holds both, plus one if their names there differ in just one word."""
    depth = shared_depth(one, other)
    if depth in (len(one), len(other)):
        return 2 * depth
    first, second = Counter(tokens(one[depth])), Counter(tokens(other[depth]))
    own = [list((first - second).elements()), list((second - first).elements())]
    are_alike = bool(first & second) and all(len(rest) <= 1 and not "".join(rest).isdigit() for rest in own)
    return 2 * depth + are_alike


def _depths(cell: Cell) -> tuple[int, int]:
    """Where the names of a cell's layers start to differ, in the file and in the model."""
    source, target = [layer.path for layer in cell.source], [layer.path for layer in cell.target]
    return common_depth(source), common_depth(target) if len(target) > 1 else max(len(target[0]) - 1, 0)


def _pair_clear_winners(partition: Partition, cell: Cell, score: Score, reason: str) -> bool:
    """Pair two layers where each scores higher with the other than with any else."""
    if len(cell.source) > _LARGEST_CELL:
        return False
    sources, targets = list(cell.source), list(cell.target)
    scores = [[score(source, target) for target in targets] for source in sources]
    changed = False
    for source, row in zip(sources, scores, strict=True):
        best = max(row)
        column = [other[row.index(best)] for other in scores]
        if best > 0 and row.count(best) == 1 and sum(value >= best for value in column) == 1:
            changed |= partition.split([source], [targets[row.index(best)]], reason)
    return changed
