"""Projections that one codebase stores apart and another stacks. Either way they count as one layer."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from visgraft.weights.matching.layers import Layer, Part, signature_of
from visgraft.weights.matching.words import Path, tokens

_PROJECTION_WORDS = frozenset({"proj", "projection", "to", "linear", "lin", "w", "fc", "conv"})
_QKV = re.compile(r"w?(q|k|v|qk|kv|qkv)")


def _fuse(layers: list[Layer]) -> list[Layer]:
    """Replace each set of sibling layers that makes up query, key and value, or else key and value, by one layer."""
    siblings: dict[tuple[Path, Path], dict[str, Layer]] = defaultdict(dict)
    for layer in layers:
        if letters := _letters(layer):
            said = tokens(layer.path[-1])
            rest = tuple(token for token in said if token not in _PROJECTION_WORDS and not _QKV.fullmatch(token))
            siblings[layer.path[:-1], rest].setdefault(letters, layer)
    replaced: dict[Layer, Layer] = {}
    for (parent, rest), members in siblings.items():
        for whole in ("qkv", "kv"):
            chosen = {letters: members[letters] for letters in sorted(members, key=_place) if letters in whole}
            if len(chosen) > 1 and (parts := _stack(chosen, whole)):
                weighted = tuple(letters for letters, layer in chosen.items() if "weight" in layer.parts)
                fused = Layer((*parent, "_".join((*rest, whole))), parts, signature_of(parts), members=weighted)
                replaced.update(dict.fromkeys(chosen.values(), fused))
                break
    return list(dict.fromkeys(replaced.get(layer, layer) for layer in layers))


def fused_alike(source: list[Layer], target: list[Layer]) -> tuple[list[Layer], list[Layer]]:
    """Fuse both sides, unless one calls its separate projections something else, such as theta, phi and g."""

    def lacking(theirs: list[Layer], ours: list[Layer]) -> int:
        return (Counter(layer.shape for layer in ours) - Counter(layer.shape for layer in theirs)).total()

    theirs, ours = _fuse(source), _fuse(target)
    stacks = {layer.shape for layer in (*theirs, *ours) if layer.members}
    is_shared = bool(stacks & {layer.shape for layer in theirs} & {layer.shape for layer in ours})
    if not is_shared and lacking(source, target) < lacking(theirs, ours):
        theirs, ours = source, target
    for side in (theirs, ours):
        for position, layer in enumerate(side):
            layer.position = position
    return theirs, ours


def key_rows(layer: Layer) -> range | None:
    """The rows that make keys, if it is such a layer."""
    start = 0
    for letters, part in zip(layer.members or [_letters(layer)], layer.parts["weight"], strict=False):
        if _QKV.fullmatch(letters) and "k" in letters:
            each = part.shape[0] // len(letters)
            return range(start + each * letters.index("k"), start + each * (letters.index("k") + 1))
        start += part.shape[0]
    return None


def _letters(layer: Layer) -> str:
    found = [match[1] for token in tokens(layer.path[-1] if layer.path else "") if (match := _QKV.fullmatch(token))]
    return found[0] if len(found) == 1 else ""


def _place(letters: str) -> int:
    return "qkv".index(letters[0])


def _stack(members: Mapping[str, Layer], whole: str) -> dict[str, tuple[Part, ...]] | None:
    weights, biases = (
        {letters: layer.parts[role][0] for letters, layer in members.items() if role in layer.parts}
        for role in ("weight", "bias")
    )
    if "".join(weights) != whole or any(layer.parts.keys() - {"weight", "bias"} for layer in members.values()):
        return None
    if len({part.shape[1:] for part in weights.values()}) > 1 or any(len(part.shape) < 2 for part in weights.values()):
        return None
    if not biases:
        return {"weight": tuple(weights.values())}
    if len(set("".join(biases))) < len("".join(biases)) or any(len(part.shape) != 1 for part in biases.values()):
        return None
    for letters, part in weights.items():
        for letter in set(letters) - set("".join(biases)):
            biases[letter] = Part(None, (part.shape[0] // len(letters),))
    return {"weight": tuple(weights.values()), "bias": tuple(biases[key] for key in sorted(biases, key=_place))}
