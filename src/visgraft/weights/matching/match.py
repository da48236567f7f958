"""From two lists of layers to pairs: renames, then names, then structure."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from visgraft.weights.matching import heads, leftovers, order, scope
from visgraft.weights.matching.bare import read_bare_matrices
from visgraft.weights.matching.layers import Layer
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.matching.structure import pair_layers
from visgraft.weights.stated import Order


class Pair(NamedTuple):
    source: Layer
    target: Layer
    reason: str
    is_output: bool


class Match(NamedTuple):
    """`new` holds the model's layers that stay as initialised, each with the reason."""

    pairs: list[Pair]
    new: dict[Layer, str]


def match_layers(
    source: Sequence[Layer], target: Sequence[Layer], *, picks_rows: bool, record: Order, pruned: bool
) -> Match:
    """Pair the file's layers with the model's, or raise `Refusal`."""
    target = order.as_they_run(target)
    # A mask token serves pretraining only, and a pooler has the shape of many another layer.
    idle = dict.fromkeys(heads.lacking_on(target, source, "mask", "token"), "the file has no mask token")
    target = [layer for layer in target if layer not in idle]
    poolers = [layer for layer in heads.lacking_on(source, target, "pooler") if layer.is_linear]
    source = [layer for layer in source if layer not in poolers]
    read_bare_matrices(source, target)
    heads.overlook_biases(source, target)
    heads.adapt_signatures(source, target)
    head = heads.find_head(target, source)
    resized = {} if picks_rows else heads.other_class_layers(source, target, head)
    idle |= {layer: f"the file's is {theirs[0]}" for layer, theirs in resized.items()}
    target = [layer for layer in target if layer not in resized]
    head = head._replace(hidden=[layer for layer in head.hidden if layer not in resized])
    in_head = {*head.outputs, *head.hidden}
    body = [layer for layer in target if layer not in in_head]

    source = scope.without_rival_copy(source, body)
    prefixes = scope.find_prefixes(source, body or target)
    namesakes = scope.namesakes(source, target, prefixes)
    in_file = {layer.key(): layer for layer in source if layer.renamed_from}
    renamed = {layer: in_file[layer.key()] for layer in target if layer.key() in in_file}
    taken = set(renamed.values())
    namesakes = {layer: other for layer, other in namesakes.items() if other not in taken} | renamed
    if prefixes and all(layer in namesakes and namesakes[layer].signature == layer.signature for layer in body):
        module = prefixes.source
        pool = [layer for layer in source if layer.path[: len(module)] == module]
    else:
        module, pool = scope.find_scope(source, body or target)
    inside = set(pool)
    near = heads.layers_near(module, source, inside, head)
    # A namesake outside the scope belongs to another network, unless it is a head or the user's choice.
    is_complete = all(layer in namesakes for layer in body)
    namesakes = {
        layer: other
        for layer, other in namesakes.items()
        if other in inside or layer in renamed or layer in in_head or (is_complete and prefixes)
    }
    pool = list(dict.fromkeys([*pool, *near, *namesakes.values()]))

    leftovers.require_enough(pool, body, namesakes)
    new = heads.settle_head(head, pool, body, _head_namesakes(namesakes, renamed), picks_rows=picks_rows)
    wanted = [layer for layer in target if layer not in new]
    if not wanted:
        raise Refusal("none of its tensors fits the model", "Use the model that the file was made for.")
    for layer, other in renamed.items():
        if layer not in new and layer.signature != other.signature:
            raise Refusal(f"`rename` puts {other} into {layer}, which does not fit", "Correct `rename`.")
    named = scope.trusted_namesakes({k: v for k, v in namesakes.items() if k not in new}, body, wanted)
    for layer in renamed.keys() - new.keys():
        named[layer] = renamed[layer]
        # Its place among its siblings in the file still tells where they belong.
        renamed[layer].path = renamed[layer].renamed_from or renamed[layer].path

    partition = pair_layers(pool, wanted, named, record)
    heads.require_one_home(new, partition.origin, named)
    pairs = []
    for layer in wanted:
        other = partition.origin[layer]
        by_name = "rename" if other.renamed_from else "name"
        reason = by_name if namesakes.get(layer) is other else partition.reason[layer]
        pairs.append(Pair(other, layer, reason, layer in head.outputs))
    head_loaded = bool(body) and any(_ends_the_network(pair, source, partition.image) for pair in pairs)
    replaced = {other for theirs in resized.values() for other in theirs} - partition.image.keys()
    source = [layer for layer in source if layer not in replaced]
    leftovers.require_harmless(source, partition.origin, head_loaded=head_loaded, pruned=pruned)
    return Match(pairs, idle | new)


def may_feed_loaded_layers(found: Match) -> bool:
    """Whether, by its width, a layer that stays as initialised could lie before a loaded one. Only a run can tell."""
    taken = {pair.target.shape[:2][-1] for pair in found.pairs}
    return any(layer.shape[0] in taken and len(layer.shape) > 1 for layer in found.new)


def _ends_the_network(pair: Pair, source: Sequence[Layer], used: Collection[Layer]) -> bool:
    """Whether the pair is a head. The last layer of a model that stops early is not: the file's next one reads it."""
    if not pair.is_output:
        return False
    if heads.is_head_name(pair.target.path) or heads.is_head_name(pair.source.path):
        return True
    is_read = any(layer not in used and layer.shape[1:2] == pair.source.shape[:1] for layer in source)
    return not is_read and len(pair.target.path) < 3


def _head_namesakes(namesakes: dict[Layer, Layer], renamed: dict[Layer, Layer]) -> dict[Layer, Layer]:
    """A bare index, as in "classifier.1", is no sign that the file's layer is an output."""
    return {
        layer: other
        for layer, other in namesakes.items()
        if layer in renamed or not layer.path or not layer.path[-1].isdigit() or other.shape[1:] == layer.shape[1:]
    }
