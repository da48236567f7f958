"""SwiGLU and its kin. A gate and its value count as one layer, whether they are stored apart or stacked.

A run shows which is the gate. Where the file's network cannot be run, only its names can.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from visgraft.weights.flow import Flow, Flows, joint_use
from visgraft.weights.matching.layers import Layer, Shape, signature_of
from visgraft.weights.matching.refusal import Refusal, Tie
from visgraft.weights.matching.words import Path, dotted, spelling, tokens

_GATE = frozenset({"gate", "gating", "g"})
_VALUE = frozenset({"up", "v", "x"})
# The names that xFormers, LLaMA, T5 and transformers' DINOv2 have published for a gate, or a stack that starts with it.
_GATE_FIRST = frozenset({"w1", "w12", "wi0", "weightsin"})
_STACKED = "gate_up"


def stack_gates(source: Sequence[Layer], target: Sequence[Layer], flows: Flows) -> tuple[list[Layer], list[Layer]]:
    """Both sides' layers, with gates and values as one where the file has enough of them for the model."""
    ours = _seen(target, flows.model)
    if not ours:
        return list(source), list(target)
    wanted = Counter(_stacked_shape(members) for members, _ in ours)
    theirs = _seen(source, flows.file) or _by_shape(source, wanted, ours)
    available = Counter(_stacked_shape(members) for members, _ in theirs)
    shapes = {shape for shape in wanted if available[shape] >= wanted[shape]}
    return _stacked(source, theirs, shapes, flows.file), _stacked(target, ours, shapes, flows.model)


def is_reversed(source: Layer, target: Layer) -> bool:
    """Whether the file has gate and value the other way round. Raises `Tie` if nothing says."""
    if target.gate_first is None:
        return False
    if source.gate_first is not None:
        return source.gate_first != target.gate_first
    parent = dotted(_in_any_block((source.renamed_from or source.path)[:-1]))
    prefix = f"{parent}." * bool(parent)
    if len(source.members) == 2:
        first, second = (prefix + member for member in source.members)
        problem = f"nothing says whether {first} or {second} in the file is the gate of {target.name}"
        raise Tie(problem, [{name: f"{prefix}gate"} for name in (first, second)])
    if len(source.parts["weight"]) > 1:
        raise Refusal(f"{source} in the file is no gate and value, as {target.name} is", "Use the file's own model.")
    name = prefix + (source.renamed_from or source.path)[-1]
    problem = f"nothing says which half of {name} in the file is the gate of {target.name}"
    raise Tie(problem, [{name: prefix + order} for order in (_STACKED, "up_gate")])


# The one or two layers, and whether the gate comes first in them.
Gated = tuple[list[Layer], bool | None]


def _seen(layers: Sequence[Layer], flow: Flow) -> list[Gated]:
    by_weight = {layer.parts["weight"][0].name: layer for layer in layers if _is_plain(layer)}
    found: list[Gated] = []
    for name, layer in by_weight.items():
        if name and name in flow and (gate := flow[name].gate):
            if gate.value is None:
                found.append(([layer], gate.comes_first))
            elif gate.value in by_weight and _are_twins(layer, by_weight[gate.value]):
                found.append(([layer, by_weight[gate.value]], True))
    return found


def _by_shape(source: Sequence[Layer], wanted: Counter[Shape], ours: Sequence[Gated]) -> list[Gated]:
    """The file's layers that may be gated: those of the stacked shape, and twins of half of it."""
    # The model's own names for them mean the same in the file.
    own = {tuple(spelling(layer.path[-1:]) for layer in members): first for members, first in ours}
    siblings: dict[tuple[Path, Shape], list[Layer]] = defaultdict(list)
    for layer in filter(_is_plain, source):
        siblings[layer.path[:-1], layer.shape].append(layer)
    found: list[Gated] = []
    for (_, shape), layers in siblings.items():
        if shape in wanted:
            found += [([layer], _order([layer], own)) for layer in layers]
        if (2 * shape[0], shape[1]) in wanted:
            if len(layers) > 2:
                layers = [layer for layer in layers if (_GATE | _VALUE) & set(tokens(layer.path[-1]))]
            if len(layers) == 2 and _are_twins(*layers):
                layers.sort(key=lambda layer: layer.path)
                order = _order(layers, own)
                found.append((layers[::-1], True) if order is False else (layers, order))
    # Where twins are the gated layers, a single one of their joint shape is something else.
    twins = Counter(_stacked_shape(members) for members, _ in found if len(members) == 2)
    return [each for each in found if len(each[0]) == 2 or twins[each[0][0].shape] < wanted[each[0][0].shape]]


def _order(layers: Sequence[Layer], own: dict[tuple[str, ...], bool | None]) -> bool | None:
    """Whether the names say that the gate comes first."""
    names = tuple(spelling(layer.path[-1:]) for layer in layers)
    said = [tokens(layer.path[-1]) if layer.path else () for layer in layers]
    if len(layers) == 1:
        roles = [token in _GATE for token in said[0] if token in _GATE | _VALUE]
        if len(set(roles)) == 2:
            return roles[0]
        return own.get(names, names[0] in _GATE_FIRST or None)
    if names in own or names[::-1] in own:
        return names in own
    gates = [bool(_GATE.intersection(each)) for each in said]
    for clue in (gates, [name in _GATE_FIRST for name in names], ["up" in each for each in said[::-1]]):
        if clue[0] != clue[1]:
            return clue[0]
    return None


def _stacked(layers: Sequence[Layer], gated: Sequence[Gated], shapes: set[Shape], flow: Flow) -> list[Layer]:
    replaced: dict[Layer, Layer] = {}
    for members, gate_first in gated:
        first = members[0]
        if _stacked_shape(members) not in shapes:
            continue
        if len(members) == 1:
            replaced[first] = replace(first, gate_first=gate_first)
            continue
        parts = {role: tuple(layer.parts[role][0] for layer in members) for role in first.parts}
        renamed_from = next((layer.renamed_from for layer in members if layer.renamed_from), None)
        stack = replace(
            first,
            path=(*first.path[:-1], _STACKED),
            parts=parts,
            signature=signature_of(parts),
            renamed_from=renamed_from and (*renamed_from[:-1], _STACKED),
            use=joint_use(flow, (name for layer in members for name in layer.tensor_names)),
            gate_first=gate_first,
            members=tuple((layer.renamed_from or layer.path)[-1] for layer in members),
        )
        replaced.update(dict.fromkeys(members, stack))
    return list(dict.fromkeys(replaced.get(layer, layer) for layer in layers))


def _is_plain(layer: Layer) -> bool:
    return layer.is_linear and all(len(parts) == 1 for parts in layer.parts.values())


def _are_twins(one: Layer, other: Layer) -> bool:
    return one.signature == other.signature and one.path[:-1] == other.path[:-1]


def _stacked_shape(members: Sequence[Layer]) -> Shape:
    return len(members) * members[0].shape[0], members[0].shape[1]


def _in_any_block(path: Path) -> Path:
    return tuple("*" if segment.isdigit() else segment for segment in path)
