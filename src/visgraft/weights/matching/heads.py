"""The layers that may differ between a file and a model of one architecture: head, first convolution, positions."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from visgraft.core.errors import first_few
from visgraft.weights.flow import union
from visgraft.weights.matching.layers import Layer, Signature, subtrees
from visgraft.weights.matching.order import runs_before
from visgraft.weights.matching.refusal import Refusal, Tie
from visgraft.weights.matching.words import Path, shared_depth, template, words

_MOST_COLOURS = 4
_LARGEST_HEAD = 8
_SIDE_HEADS = frozenset({"aux", "dist"})


class Head(NamedTuple):
    """A model's last layers: those with one row for each class, and the hidden ones that lead to them."""

    outputs: list[Layer]
    hidden: list[Layer]


def is_head_name(path: Path) -> bool:
    return "head" in words(path) or (len(path) < 4 and "fc" in path)


def find_head(target: Sequence[Layer], source: Sequence[Layer]) -> Head:
    """A model without a head, such as a feature extractor, gets an empty one."""
    if not target or not _can_be_output(target[-1], target):
        return Head([], [])
    last = target[-1]
    outputs, hidden = [last], []
    for layer in reversed(target[:-1]):
        if layer.is_linear and is_head_name(layer.path) and _is_twin(layer, outputs[-1]):
            outputs.append(layer)
        elif any(_holds_head(output.path[: shared_depth(layer.path, output.path)]) for output in outputs):
            hidden.append(layer)
        else:
            break
    outputs += [
        layer
        for layer in target
        if layer.is_linear and layer.shape[0] == last.shape[0] and "aux" in words(layer.path) and layer not in outputs
    ]
    # Of a model's further heads, which only a run shows, those that the file has enough of are matched like any layer.
    lacking = Counter(layer.signature for layer in target) - Counter(layer.signature for layer in source)
    outputs += [
        layer
        for layer in _unread(target)
        if layer.signature in lacking and layer not in outputs and layer.is_linear
        if len(layer.parts["weight"][0].shape) == 2 and layer.use and last.use and layer.use.feeders == last.use.feeders
    ]
    hidden = [layer for layer in reversed(hidden) if layer not in outputs]
    # A model that is all head, such as a probe, still has to get its weights from the file.
    return Head(outputs, hidden if len(outputs) + len(hidden) < len(target) else [])


def _unread(target: Sequence[Layer]) -> list[Layer]:
    """The layers that a run has shown to feed no other."""
    read = union(layer.use.upstream for layer in target if layer.use)
    return [layer for layer in target if layer.use and not layer.use.turns & read]


def other_class_layers(source: Sequence[Layer], target: Sequence[Layer], head: Head) -> dict[Layer, list[Layer]]:
    """Further layers with another class count, as detectors have several, each with the file's that it replaces."""
    available, wanted = (Counter(layer.signature for layer in side) for side in (source, target))
    ends = set(_unread(target)) - _in_repeated_blocks(target)
    found = {}
    for layer in target:
        if available[layer.signature] or len(layer.shape) < 2 or "weight" not in layer.signature.roles:
            continue
        if layer not in head.outputs and (layer in ends or words(layer.path) & {"head", "cls"}):
            theirs = [other for other in source if not wanted[other.signature] and other.shape[1:] == layer.shape[1:]]
            if theirs := [other for other in theirs if other.signature.roles == layer.signature.roles]:
                found[layer] = theirs
    # A layer that is wider throughout has a successor that does not fit either.
    widths = {other.shape[1] for other in target if len(other.shape) > 1 and not available[other.signature]}
    return {layer: theirs for layer, theirs in found.items() if layer.shape[0] not in widths - {layer.shape[1]}}


def _holds_head(module: Path) -> bool:
    return bool(module) and is_head_name(module[-1:])


def _is_twin(layer: Layer, output: Layer) -> bool:
    """Whether it reads what `output` reads, and cannot be what feeds it."""
    return layer.shape[1] == output.shape[1] != layer.shape[0]


def _can_be_output(last: Layer, target: Sequence[Layer]) -> bool:
    if is_head_name(last.path):
        return len(last.shape) > 1 and "weight" in last.signature.roles
    is_in_repeated_block = last in _in_repeated_blocks(target)
    is_convolution = len(last.parts["weight"][0].shape) > 2 if "weight" in last.parts else False
    if is_convolution:
        return "bias" in last.parts and not is_in_repeated_block
    return last.is_linear and not is_in_repeated_block


def _in_repeated_blocks(layers: Sequence[Layer]) -> set[Layer]:
    kinds = Counter((template(layer.path), layer.signature) for layer in layers)
    places = Counter((template(layer.path[:-1]), layer.path[-1:]) for layer in layers)
    return {
        layer
        for layer in layers
        if len(layer.path) > 2
        if kinds[template(layer.path), layer.signature] > 1 or places[template(layer.path[:-1]), layer.path[-1:]] > 1
    }


def lacking_on(layers: Sequence[Layer], other_side: Sequence[Layer], *said: str) -> list[Layer]:
    """The layers whose names hold all the words `said`, if none on the other side does."""
    if any(words(layer.path).issuperset(said) for layer in other_side):
        return []
    return [layer for layer in layers if words(layer.path).issuperset(said) and not layer.renamed_from]


def layers_near(scope: Path, source: Sequence[Layer], inside: Collection[Layer], head: Head) -> list[Layer]:
    """The layers outside the module `scope` that may be its head.

    They are all if they are few. Otherwise they are the nearest so named or, failing those, the linear layers right
    beside `scope` that have the shape of one of the model's outputs.
    """
    outside = [layer for layer in source if layer not in inside]
    if len(outside) <= min(_LARGEST_HEAD, len(inside) - 1):
        return outside
    named = [layer for layer in outside if is_head_name(layer.path)]
    nearest = max((shared_depth(scope, layer.path) for layer in named), default=0)
    named = [
        layer
        for layer in named
        if shared_depth(scope, layer.path) == nearest and is_head_name(layer.path[nearest : nearest + 1])
    ]
    shapes = {layer.shape for layer in head.outputs} - {layer.shape for layer in named}
    beside = [layer for layer in outside if layer.is_linear and len(layer.path) <= shared_depth(scope, layer.path) + 2]
    fitting = (layer for layer in beside if layer.shape in shapes and len(layer.parts["weight"][0].shape) == 2)
    # A detector has more heads than one, some of them a level down in a small module of their own.
    lacking = Counter(layer.signature for layer in (*head.outputs, *head.hidden))
    lacking -= Counter(layer.signature for layer in named)
    tree, depth = subtrees(outside), len(scope)
    further = [layer for layer in outside if layer.signature in lacking and is_head_name(layer.path[: depth + 1])]
    further = [layer for layer in further if layer.path[: depth - 1] == scope[:-1]]
    small = (layer for layer in further if len(tree[layer.path[:depth]]) <= _LARGEST_HEAD)
    return list(dict.fromkeys([*named, *fitting, *small]))


def settle_head(
    head: Head, pool: Sequence[Layer], body: Sequence[Layer], namesakes: Mapping[Layer, Layer], *, picks_rows: bool
) -> dict[Layer, str]:
    """Return the head's layers that stay as initialised, with the reason. The others take their source's signature."""
    spare = Counter(layer.signature for layer in pool)
    spare.subtract(layer.signature for layer in body)
    new: dict[Layer, str] = {}
    for layer in head.hidden:
        if earlier := next((other for other in new if runs_before(other, layer)), None):
            new[layer] = f"it reads {earlier.name}, which does too"
        elif spare[layer.signature] > 0:
            spare[layer.signature] -= 1
        else:
            new[layer] = "the file has no such layer in its head"
    in_body = {layer.signature for layer in body}
    for layer in sorted(head.outputs, key=lambda each: (each not in namesakes, bool(words(each.path) & _SIDE_HEADS))):
        candidates = _candidates(layer, pool, spare, is_one_of_several=layer.signature in in_body)
        if namesake := namesakes.get(layer):
            # A network that was fine-tuned inside a wrapper still has its first head, beside the one that was trained.
            trained = [each for each in candidates if each.shape == layer.shape and is_head_name(each.path)]
            trained = [each for each in trained if each not in namesakes.values() and "aux" not in words(each.path)]
            is_it = namesake.renamed_from or picks_rows or _gives_rows(namesake.signature, layer.signature, False)
            candidates = [namesake] if is_it or not trained else trained
        signatures = {candidate.signature for candidate in candidates}
        usable = [signature for signature in signatures if _gives_rows(signature, layer.signature, picks_rows)]
        if layer.signature in signatures and not (picks_rows and len(usable) > 1):
            usable = [layer.signature]
        if len(usable) > 1:
            raise Tie(
                f"{' and '.join(map(str, candidates))} in the file could each give the rows of {layer}",
                [{candidate.name: layer.name} for candidate in candidates],
            )
        if usable and spare[usable[0]] > 0:
            layer.signature = usable[0]
            spare[layer.signature] -= 1
        else:
            new[layer] = f"the file's head is {candidates[0]}" if candidates else "the file has no such head"
    changed = [layer for layer in head.hidden if layer in new]
    if changed and any(layer not in new for layer in head.outputs):
        raise Refusal(
            f"the file has the last layer of the model's head but not {changed[0]} before it",
            "Use the model that the file was made for, or keep the whole head as initialised with `skip`.",
        )
    return new


def require_one_home(new: Collection[Layer], origin: Mapping[Layer, Layer], named: Collection[Layer]) -> None:
    """Raise `Tie` if a head of the file, which no name has placed, also fits one that stays as initialised."""
    ends = set(_unread([*origin, *new]))
    for target, source in origin.items():
        said = words(source.path)
        rivals = [
            layer
            for layer in new
            if layer.signature == target.signature and len(layer.shape) > 1 and target not in named
            if target in ends
            or (target.use is None and layer.path[:-1] == target.path[:-1] and _is_twin(target, layer))
            if len(said & words(layer.path)) >= len(said & words(target.path))
            if not words(layer.path) & _SIDE_HEADS - said
        ]
        if rivals:
            homes = sorted([target, *rivals], key=lambda layer: layer.position)
            raise Tie(
                f"{source} in the file fits {first_few(layer.name for layer in homes)} in the model equally well",
                [{source.name: layer.name} for layer in homes],
            )


def _candidates(
    output: Layer, pool: Sequence[Layer], spare: Mapping[Signature, int], *, is_one_of_several: bool
) -> list[Layer]:
    fitting = [
        layer
        for layer in pool
        if layer.shape[1:] == output.shape[1:] and spare[layer.signature] > 0 and "weight" in layer.signature.roles
    ]
    named = [layer for layer in fitting if is_head_name(layer.path)]
    repeated = _in_repeated_blocks(pool)
    others = [
        layer for layer in fitting if layer not in repeated or (is_one_of_several and layer.shape == output.shape)
    ]
    # One with a head's name and other classes must not hide one that has the model's.
    is_hidden = all(layer.shape != output.shape for layer in named)
    return (
        list(dict.fromkeys(named + [layer for layer in others if is_hidden and layer.shape == output.shape]))
        if named
        else others
    )


def _gives_rows(source: Signature, target: Signature, picks_rows: bool) -> bool:
    if source.roles - {"bias"} != target.roles - {"bias"} or source.shape[1:] != target.shape[1:]:
        return False
    return picks_rows or source.shape[0] == target.shape[0] or (source.shape[0], target.shape[0]) == (1001, 1000)


def overlook_biases(source: Sequence[Layer], target: Sequence[Layer]) -> None:
    """Where the file has enough layers of a shape only if biases do not count, they do not. They are judged later."""
    sides = [
        [layer for layer in side if len(layer.shape) > 1 and "weight" in layer.signature.roles]
        for side in (source, target)
    ]
    available, wanted = (Counter(layer.signature for layer in side) for side in sides)
    too_few = Counter(layer.shape for layer in sides[1]) - Counter(layer.shape for layer in sides[0])
    shapes = {signature.shape for signature in wanted - available} - too_few.keys()
    for layer in (*sides[0], *sides[1]):
        if layer.shape in shapes:
            layer.signature = Signature(layer.signature.roles - {"bias"}, layer.shape)


def adapt_signatures(source: Sequence[Layer], target: Sequence[Layer]) -> None:
    """Where the file lacks a layer's shape but has one that can be made into it, look for that one instead."""
    available = Counter(layer.signature for layer in source)
    wanted = Counter(layer.signature for layer in target)
    kernels = {layer: layer.parts["weight"][0].shape for layer in target if "weight" in layer.signature.roles}
    colours = next((kernel[1] for layer, kernel in kernels.items() if len(kernel) == 4 and len(layer.shape) > 1), 3)
    positions = {layer.signature for layer in source if is_positions(layer)} or {
        layer.signature
        for layer in source
        if layer.signature.roles == {"free"} and len(layer.parts["weight"][0].shape) > 2
    }
    for layer in target:
        roles, shape = layer.signature
        if available[layer.signature] >= wanted[layer.signature]:
            continue
        options: list[Signature] = []
        if colours != 3 and len(kernels.get(layer, ())) == 4 and shape[1:2] == (colours,) and layer.groups == 1:
            options = [Signature(each, (shape[0], 3, *shape[2:])) for each in (roles, roles ^ {"bias"})]
            options = [option for option in options if available[option] > wanted[option]][:1]
        elif is_positions(layer):
            same_width = [other for other in positions if other.shape[-1] == shape[-1] and not wanted[other]]
            options = [other for other in same_width if other.shape == shape] or same_width
        elif available[layer.signature]:
            continue
        elif len(shape) == 4 and shape[1] > _MOST_COLOURS:
            # A linear layer on a flattened map. One on an image's patches may have any order of colours and pixels.
            options = [Signature(roles, (shape[0], prod(shape[1:])))]
        elif layer.is_linear:
            options = [
                other
                for other in available
                if other.roles == roles and len(other.shape) == 4 and other.shape[1] > _MOST_COLOURS
                if (other.shape[0], prod(other.shape[1:])) == shape
            ]
        options = [option for option in options if available[option] > wanted[option]]
        if len(options) == 1:
            wanted.subtract([layer.signature])
            wanted.update(options)
            layer.signature = options[0]


def is_positions(layer: Layer) -> bool:
    """Whether it is a table with one vector for each place in the image."""
    said = words(layer.path[-1:])
    return len(layer.parts) == 1 and len(layer.shape) in (2, 3) and {"pos", "embed"} <= said and "relative" not in said
