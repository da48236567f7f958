"""A bare matrix, such as CLIP's `proj`, where the other side has a linear layer. It may be stored either way round."""

from collections import Counter
from collections.abc import Sequence

from visgraft.weights.matching.layers import Layer, Part, signature_of
from visgraft.weights.matching.refusal import Tie
from visgraft.weights.matching.words import words

# A `rename` that puts one of these after a square matrix's name says how it is stored.
_IS_TRANSPOSED = {"outputs_by_inputs": False, "inputs_by_outputs": True}
_TABLES = frozenset({"pos", "token", "embed", "table", "cls", "reg", "q", "mask", "bias", "index"})


def read_bare_matrices(source: Sequence[Layer], target: Sequence[Layer]) -> None:
    """Make a linear layer of each bare matrix that is left over on its side and lacking on the other."""
    stated = {}
    for layer in source:
        if layer.renamed_from and layer.path and layer.path[-1] in _IS_TRANSPOSED:
            stated[layer], layer.path = _IS_TRANSPOSED[layer.path[-1]], layer.path[:-1]
    for side, other in ((source, target), (target, source)):
        spare = Counter(layer.signature for layer in side) - Counter(layer.signature for layer in other)
        lacking = _linear_shapes(other) - _linear_shapes(side)
        for layer in side:
            if not _is_bare(layer) or not spare[layer.signature]:
                continue
            turns = [turn for turn in (False, True) if lacking[layer.shape[:: -1 if turn else 1]]]
            if len(turns) == 2:
                in_file = [layer] if side is source else [each for each in source if each.is_linear]
                in_file = [each for each in in_file if sorted(each.shape) == sorted(layer.shape)]
                turns = [stated[each] for each in in_file if each in stated][:1]
                if not turns:
                    name = in_file[-1].name
                    raise Tie(
                        f"{layer} is a bare matrix, and nothing says which of its axes is the input",
                        [{name: f"{name}.{layout}"} for layout in _IS_TRANSPOSED],
                    )
            if turns:
                _make_linear(layer, is_transposed=turns[0])


def _is_bare(layer: Layer) -> bool:
    if layer.signature.roles != {"free"} or len(layer.parts["weight"][0].shape) != 2:
        return False
    return not words(layer.path[-1:]) & _TABLES


def _linear_shapes(layers: Sequence[Layer]) -> Counter[tuple[int, ...]]:
    return Counter(layer.shape for layer in layers if layer.is_linear)


def _make_linear(layer: Layer, *, is_transposed: bool) -> None:
    ((name, shape, steps),) = layer.parts["weight"]
    layer.parts = {
        "weight": (Part(name, shape[::-1], (*steps, "transpose")) if is_transposed else Part(name, shape, steps),)
    }
    layer.signature, layer.is_bare = signature_of(layer.parts), True
