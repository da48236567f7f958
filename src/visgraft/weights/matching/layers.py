"""Grouping tensors into layers, in one form whichever framework named and shaped them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from visgraft.weights.conventions import Conventions
from visgraft.weights.flow import Use
from visgraft.weights.matching.layouts import foreign_role, layout_of
from visgraft.weights.matching.words import Path, dotted, spelling, unfolded

Shape = tuple[int, ...]

_ROLES = {
    **dict.fromkeys(("weight", "W", "embedding_table"), "weight"),
    **dict.fromkeys(("bias", "b"), "bias"),
    **dict.fromkeys(("running_mean", "moving_mean"), "mean"),
    **dict.fromkeys(("running_var", "moving_variance"), "variance"),
}
# Alone these are ordinary parameters, such as a layer scale. In pairs they are a norm's.
_PAIRED_ROLES = {
    "gamma": ("beta", "weight"),
    "beta": ("gamma", "bias"),
    "mean": ("var", "mean"),
    "var": ("mean", "variance"),
}
_PROJECTION = re.compile(r"(in_proj|[qkv]_proj|[qkv]|qkv)_(weight|bias)")


class Part(NamedTuple):
    """A tensor, its shape in PyTorch's layout, and the steps to that. No name stands for zeros that a file omits."""

    name: str | None
    shape: Shape
    steps: tuple[str, ...] = ()


class Signature(NamedTuple):
    """What two layers must have in common to be the same layer."""

    roles: frozenset[str]
    shape: Shape


@dataclass(eq=False)
class Layer:
    """The tensors of one layer. Separate query, key and value layers count as one.

    Attributes:
        path: The segments of its name, which place it in the tree of modules.
        parts: For each role ("weight", "bias", "mean", "variance"), the tensors whose rows make it up.
        signature: Adapting sets it to the signature of the layer to look for.
        position: Its place in the order in which the layers were listed.
        renamed_from: Its path in the file, if the user renamed it.
        groups: A convolution's groups. Only a model tells them.
        use: Its place in a run of its network, if it took part in one.
        members: If it stands for several layers, what each is called.
        gate_first: If its rows are known to be a gate and its value, whether in that order.
        is_bare: Whether it is a lone matrix that is used as a linear layer.
    """

    path: Path
    parts: dict[str, tuple[Part, ...]]
    signature: Signature
    position: int = 0
    renamed_from: Path | None = None
    groups: int = 1
    use: Use | None = None
    members: tuple[str, ...] = ()
    gate_first: bool | None = None
    is_bare: bool = False

    @property
    def name(self) -> str:
        return dotted(self.renamed_from or self.path) or self.tensor_names[0]

    @property
    def tensor_names(self) -> list[str]:
        return [part.name for parts in self.parts.values() for part in parts if part.name is not None]

    @property
    def shape(self) -> Shape:
        return self.signature.shape

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear layer or a 1x1 convolution."""
        return len(self.shape) == 2 and "weight" in self.signature.roles

    def key(self, depth: int = 0) -> str:
        """Its name below `depth`, for comparing."""
        return spelling(self.path[depth:])

    def __str__(self) -> str:
        parts = self.parts.get("weight") or next(iter(self.parts.values()))
        return f"{self.name} {_stacked(parts)}"


def group_layers(shapes: Mapping[str, Shape], paths: Mapping[str, Path], conventions: Conventions) -> list[Layer]:
    """Group the tensors that `paths` names, keeping their order."""
    present = set(paths.values())
    grouped: dict[tuple[Path, bool], dict[str, tuple[Part, ...]]] = defaultdict(dict)
    for name, path in paths.items():
        owner, role = _role(path, present)
        if role is None and (role := foreign_role(path, shapes[name], present, conventions)):
            owner = path[:-1]
        part = Part(name, *layout_of(name, shapes[name], conventions))
        if len(owner) > 1 and owner[-1] in conventions.scopes:
            owner = owner[:-1]
        if role is None or role in grouped.get((owner, False), ()):
            grouped[path, True]["weight"] = (part,)
        else:
            grouped[owner, False][role] = (part,)
    layers = [Layer(path, parts, signature_of(parts, free=free)) for (path, free), parts in grouped.items()]
    for position, layer in enumerate(layers):
        layer.position, layer.path = position, unfolded(layer.path)
    return layers


def subtrees(layers: Iterable[Layer]) -> dict[Path, list[Layer]]:
    """The layers at or below each module."""
    below = defaultdict(list)
    for layer in layers:
        for depth in range(len(layer.path) + 1):
            below[layer.path[:depth]].append(layer)
    return dict(below)


def by_signature(layers: Iterable[Layer]) -> dict[Signature, list[Layer]]:
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.signature].append(layer)
    return dict(alike)


def _role(path: Path, present: set[Path]) -> tuple[Path, str | None]:
    """The layer that owns a tensor and its role there. A free parameter, such as a class token, has no role."""
    owner, leaf = path[:-1], path[-1]
    if leaf in _ROLES and (leaf != "b" or (*owner, "W") in present):
        return owner, _ROLES[leaf]
    if leaf in _PAIRED_ROLES and (*owner, _PAIRED_ROLES[leaf][0]) in present:
        return owner, _PAIRED_ROLES[leaf][1]
    if match := _PROJECTION.fullmatch(leaf):
        return (*owner, "qkv" if match[1] == "in_proj" else match[1]), match[2]
    return path, None


def _stacked(parts: tuple[Part, ...]) -> Shape:
    if len(parts) == 1:
        return parts[0].shape
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def signature_of(parts: Mapping[str, tuple[Part, ...]], *, free: bool = False) -> Signature:
    shapes = {role: _stacked(members) for role, members in parts.items()}
    shape = shapes.get("weight", next(iter(shapes.values())))
    squeezed = tuple(size for size in shape if size != 1) or (1,)
    if free:
        # A bare matrix may be (in, out) or (out, in), so it never stands for a linear layer.
        return Signature(frozenset({"weight" if len(squeezed) == 1 else "free"}), squeezed)
    if len(shape) < 2 or "mean" in parts or ("weight" in shapes and shapes.get("bias") == shape):
        return Signature(frozenset(parts), squeezed)
    return Signature(frozenset(parts), shape[:2] if set(shape[2:]) <= {1} else shape)
