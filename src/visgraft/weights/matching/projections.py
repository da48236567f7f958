"""Projections that one codebase stores apart and another stacks. Either way they count as one layer."""

import re
from collections import defaultdict
from collections.abc import Mapping

from visgraft.weights.matching.layers import Layer, Part, signature_of
from visgraft.weights.matching.words import Path, tokens

_PROJECTION_WORDS = frozenset({"proj", "projection", "to", "linear", "lin", "w", "fc", "conv"})
_QKV = re.compile(r"w?(q|k|v|qk|kv|qkv)")


def fuse_projections(layers: list[Layer]) -> list[Layer]:
    """Replace each set of sibling layers that makes up query, key and value by one layer."""
    siblings: dict[tuple[Path, Path], dict[str, Layer]] = defaultdict(dict)
    for layer in layers:
        said = [token for token in tokens(layer.path[-1] if layer.path else "") if token not in _PROJECTION_WORDS]
        letters = [match[1] for token in said if (match := _QKV.fullmatch(token))]
        if len(letters) == 1:
            rest = tuple(token for token in said if not _QKV.fullmatch(token))
            siblings[layer.path[:-1], rest].setdefault(letters[0], layer)
    replaced: dict[Layer, Layer] = {}
    for (parent, rest), members in siblings.items():
        if len(members) > 1 and (parts := _stack_projections(members)):
            fused = Layer((*parent, "_".join((*rest, "qkv"))), parts, signature_of(parts))
            replaced.update(dict.fromkeys(members.values(), fused))
    layers = list(dict.fromkeys(replaced.get(layer, layer) for layer in layers))
    for position, layer in enumerate(layers):
        layer.position = position
    return layers


def _stack_projections(members: Mapping[str, Layer]) -> dict[str, tuple[Part, ...]] | None:
    stacked = {}
    for role in dict.fromkeys(role for layer in members.values() for role in layer.parts):
        having = sorted((key for key in members if role in members[key].parts), key=lambda key: "qkv".index(key[0]))
        parts = [members[key].parts[role][0] for key in having]
        if role == "bias" and having == ["q", "v"]:
            parts.insert(1, Part(None, parts[0].shape))
        elif "".join(having) != "qkv":
            return None
        if len({part.shape[1:] for part in parts}) > 1 or len(parts[0].shape) < (2 if role == "weight" else 1):
            return None
        stacked[role] = tuple(parts)
    return stacked if "weight" in stacked else None
