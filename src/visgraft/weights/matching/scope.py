"""Finding the part of a file that holds the model, and the pairs that names alone settle."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from visgraft.core.errors import first_few
from visgraft.weights.matching.layers import Layer, subtrees
from visgraft.weights.matching.refusal import Refusal, Tie
from visgraft.weights.matching.words import Path, common_depth, counted, dotted, spelling, template, words

_WRAPPERS = frozenset({"module", "model", "net", "network"})


class Prefixes(NamedTuple):
    """What to take off the front of the file's names and of the model's to make them equal."""

    source: Path
    target: Path


def find_prefixes(source: Sequence[Layer], body: Sequence[Layer]) -> Prefixes | None:
    """The prefixes under which most of the model's layers have a namesake in the file, if there are any."""
    wanted = defaultdict(list)
    tree = subtrees(body)
    for prefix, layers in tree.items():
        if 2 * len(layers) > len(body):
            for layer in layers:
                wanted[layer.key(len(prefix))].append((prefix, layer))
    namesakes: dict[Prefixes, list[Layer]] = defaultdict(list)
    fitting: Counter[Prefixes] = Counter()
    for layer in source:
        for depth in range(max(len(layer.path), 1)):
            for prefix, namesake in wanted.get(layer.key(depth), ()):
                # The name of a list is no prefix, unless the list is all there is: its numbers may count either way.
                is_list = depth and layer.path[depth].isdigit() and len(tree[prefix]) < len(body)
                if is_list and spelling(layer.path[depth - 1 : depth]) != spelling(prefix[-1:]):
                    continue
                namesakes[Prefixes(layer.path[:depth], prefix)].append(layer)
                fitting[Prefixes(layer.path[:depth], prefix)] += layer.signature == namesake.signature
    most = max(fitting.values(), default=0)
    if 2 * most <= len(body):
        return None
    # "a.b" and "a" find the same layers when the model's names all start with "b".
    rivals: dict[frozenset[Layer], Prefixes] = {}
    for prefixes in sorted((key for key in fitting if fitting[key] == most), key=lambda key: (len(key.source), key)):
        rivals.setdefault(frozenset(namesakes[prefixes]), prefixes)
    renamed = [prefixes for layers, prefixes in rivals.items() if any(layer.renamed_from for layer in layers)]
    equal = [prefixes for prefixes in rivals.values() if prefixes.source == prefixes.target]
    wrapped = [prefixes for prefixes in rivals.values() if set(prefixes.source) <= _WRAPPERS]
    best = renamed or equal or wrapped or list(rivals.values())
    if len(best) == 1:
        return best[0]
    if most == len(body):
        raise _several_copies([prefixes.source for prefixes in best])
    return None


def namesakes(source: Sequence[Layer], target: Sequence[Layer], prefixes: Prefixes | None) -> dict[Layer, Layer]:
    """For the model's layers, the file's layers of the same name, whatever their shapes."""
    found: dict[Layer, Layer] = {}
    if prefixes:
        in_file = _by_key(source, prefixes.source)
        found = {layer: in_file[key] for key, layer in _by_key(target, prefixes.target).items() if key in in_file}
    # A wrapper's own layers, such as a new head, stand outside the prefix.
    outer = prefixes.source[: max(len(prefixes.source) - 1, 0)] if prefixes else ()
    for prefix in dict.fromkeys([outer, ()]):
        taken, in_file = set(found.values()), _by_key(source, prefix)
        for key, layer in _by_key(target, ()).items():
            if layer not in found and key in in_file and in_file[key] not in taken:
                found[layer] = in_file[key]
    return found


def _by_key(layers: Sequence[Layer], prefix: Path) -> dict[str, Layer]:
    keyed = [(layer.key(len(prefix)), layer) for layer in layers if layer.path[: len(prefix)] == prefix]
    counts = Counter(key for key, _ in keyed)
    return {key: layer for key, layer in keyed if counts[key] == 1}


def trusted_namesakes(pairs: dict[Layer, Layer], body: Sequence[Layer], target: Sequence[Layer]) -> dict[Layer, Layer]:
    """The namesakes that are not so by chance.

    "features.6" is the third convolution of one Sequential and the fourth of another that lacks dropout. So a
    numbered name counts only if the rest of its family agree too.
    """
    fitting = {layer: source for layer, source in pairs.items() if layer.signature == source.signature}
    if body and all(layer in fitting for layer in body):
        trusted_body = set(body)
        target = [layer for layer in target if layer not in trusted_body]
    doubted = {template(layer.path) for layer in target if layer not in fitting}
    return {
        layer: source
        for layer, source in fitting.items()
        if template(layer.path) not in doubted or not any(counted(segment)[1] for segment in layer.path)
    }


def without_rival_copy(source: Sequence[Layer], body: Sequence[Layer]) -> list[Layer]:
    """Where the file has the model twice, once under other names, `rename` must choose: names are no reason to."""
    needed = Counter(layer.signature for layer in body)
    is_twice = len(body) > 2 and needed + needed <= Counter(layer.signature for layer in source)
    if not is_twice or not (prefixes := find_prefixes(source, body)):
        return list(source)
    named = set(namesakes(source, body, prefixes).values())
    if len(named) < len(body) or any(layer.renamed_from for layer in named):
        return list(source)
    module = prefixes.source
    rest = [layer for layer in source if layer not in named and not (module and layer.path[: len(module)] == module)]
    rest = [layer for layer in rest if "ema" not in words(layer.path)]
    # Copies under the same names have been ranked by their prefixes.
    keys = {layer.key(len(module)) for layer in named}
    for path, layers in subtrees(rest).items():
        if len(layers) >= len(keys) and keys <= {layer.key(len(path)) for layer in layers}:
            rest = [layer for layer in rest if layer.path[: len(path)] != path or layer.key(len(path)) not in keys]
    if not needed <= Counter(layer.signature for layer in rest):
        return list(source)
    other, layers = find_scope(rest, body)
    if any(layer.renamed_from for layer in layers):
        return rest
    raise _several_copies([module, other])


def find_scope(source: Sequence[Layer], body: Sequence[Layer]) -> tuple[Path, list[Layer]]:
    """The smallest module of the file that has layers of all the model's shapes, and its layers."""
    needed = Counter(layer.signature for layer in body)

    def covers(layers: Sequence[Layer]) -> bool:
        return len(layers) >= len(body) and needed <= Counter(layer.signature for layer in layers)

    covering = {module: layers for module, layers in subtrees(source).items() if covers(layers)}
    parents = {module[:-1] for module in covering if module}
    copies = {module: layers for module, layers in covering.items() if module not in parents}
    inside = {layer for layers in copies.values() for layer in layers}
    rest = [layer for layer in source if layer not in inside]
    if covers(rest):
        copies[rest[0].path[: common_depth([layer.path for layer in rest])]] = rest
    renamed = {module: layers for module, layers in copies.items() if any(layer.renamed_from for layer in layers)}
    best = renamed or copies or {(): list(source)}
    if len(best) > 1:
        raise _several_copies(list(best))
    return next(iter(best.items()))


def _several_copies(modules: Sequence[Path]) -> Refusal:
    # Down to where they part, so that a copy's head goes with its backbone.
    depth = common_depth(modules) + 1
    shortened = {module[:depth] for module in modules}
    names = sorted(map(dotted, shortened if len(shortened) == len(modules) else modules))
    problem = f"{first_few(name or 'the top level' for name in names)} in the file fit the model equally well"
    if not any(names):
        return Refusal("the file holds the model twice, under different names", "Leave one copy out with `skip`.")
    if not names[0]:
        return Refusal(problem, f"Leave the others out with skip={names[1:]}, or keep just one in a `transform`.")
    return Tie(problem, [{name: ""} for name in names])
