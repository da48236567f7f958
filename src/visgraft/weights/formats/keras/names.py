"""Each tensor of a Keras file as "layer/role", whichever way the file lists it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from visgraft.weights.formats.keras.config import Layer
from visgraft.weights.formats.stored import Unreadable

# Keras 1's names, which the weights of keras.applications still have: "block1_conv1_W_1:0".
_OLD_ROLES = {"W": "kernel", "b": "bias", "running_mean": "moving_mean", "running_std": "moving_variance"}
_OLD_NAME = re.compile(r".+_(W|b|gamma|beta|running_mean|running_std)(_\d+)?")
LISTS = frozenset({"layers", "_layer_checkpoint_dependencies", "_self_tracked_trackables"})
_ATTENTION = {"query_dense": "query", "key_dense": "key", "value_dense": "value", "output_dense": "attention_output"}
_STATISTICS = ["moving_mean", "moving_variance"]


def name_by_scope(paths: Sequence[str], model: Layer | None) -> Iterator[tuple[str, str]]:
    """For the `.h5` layout: a group for each of the model's layers, and in it the variables under their scopes."""
    groups = defaultdict(list)
    for path in paths:
        # A layer's name may have slashes, and then stands twice: "conv1/conv/conv1/conv/kernel:0".
        segments = path.split("/")
        depth = next((n for n in range(len(segments) // 2, 1, -1) if segments[:n] == segments[n : 2 * n]), 1)
        groups["/".join(segments[:depth])].append((path, segments[depth:]))
    known = dict(model.leaves()) if model else {}
    nested = defaultdict(list)
    for path, layer in known.items():
        nested[path.partition("/")[0], layer.name].append(path)
    for group, members in groups.items():
        is_one_layer = len({tuple(inner[:-1]) for _, inner in members}) == 1
        for path, inner in members:
            *scopes, leaf = inner or [""]
            if group in known or not known:
                below = [] if is_one_layer else scopes[scopes.index(group) + 1 :] if group in scopes else scopes
                owner, rest = group, below
            else:
                owner, rest = _owner_in_model(group, scopes, nested)
            leaf = re.sub(r":\d+$", "", leaf)
            if old := _OLD_NAME.fullmatch(leaf):
                leaf = _OLD_ROLES.get(old[1], old[1])
            if leaf == "kernel" and owner in known and known[owner].kind.startswith("Depthwise"):
                leaf = "depthwise_kernel"
            yield path, "/".join(filter(None, [owner, *rest, leaf]))


def _owner_in_model(
    group: str, scopes: list[str], nested: Mapping[tuple[str, str], list[str]]
) -> tuple[str, list[str]]:
    """The nested layer that these scopes name, and the scopes within it."""
    for start in range(len(scopes)):
        for stop in range(min(len(scopes), start + 4), start, -1):
            if len(found := nested.get((group, "/".join(scopes[start:stop])), [])) == 1:
                return found[0], scopes[stop:]
    return group, scopes


def name_by_place(
    tensors: Mapping[str, Tensor], model: Layer | None, stated_name: Callable[[str], str | None]
) -> Iterator[tuple[str, str]]:
    """For the layout of `.keras` and `.weights.h5`: "layers/conv2d_1/vars/0" is the second Conv2D's first variable."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for path in tensors:
        group, _, number = path.replace("\\", "/").rpartition("/")
        groups[group.removesuffix("vars").rstrip("/")][int(number)] = path
    places = dict(_places(model, "")) if model else {}
    for group, numbered in groups.items():
        segments, names, layer, key = group.split("/") if group else [], [], None, ""
        for depth, segment in enumerate(segments):
            if segment not in LISTS:
                key += f"/{segment}"
                layer, stated = places.get(key), stated_name("/".join(segments[: depth + 1]))
                is_listed = depth > 0 and segments[depth - 1] in LISTS
                own = _ATTENTION.get(segment.lstrip("_"), segment)
                names.append((layer.name if layer else stated or own) if is_listed else own)
                # An attribute's name says nothing of the layer's class, but the name that Keras gave it does.
                kind = re.sub(r"_\d+$", "", segment if is_listed else stated or segment)
        owner, paths = "/".join(names), [numbered[number] for number in sorted(numbered)]
        roles = _roles(owner, kind if names else "", [tensors[path].shape for path in paths], layer)
        for path, role in zip(paths, roles, strict=True):
            yield path, "/".join(filter(None, [owner, role])) or "0"


def _places(model: Layer, prefix: str) -> Iterator[tuple[str, Layer]]:
    """Keras files a model's layers under their classes' names, counted in the order of the config."""
    counts: Counter[str] = Counter()
    for layer in model.layers:
        kind = re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", layer.kind)).lower()
        place = f"{prefix}/{kind}_{counts[kind]}".removesuffix("_0")
        counts[kind] += 1
        yield place, layer
        yield from _places(layer, place)


def _roles(owner: str, kind: str, shapes: Sequence[Sequence[int]], layer: Layer | None) -> list[str]:
    """What a layer's variables are, by its class or else by their shapes."""
    ranks, count = [len(shape) for shape in shapes], len(shapes)
    if kind == "normalization" and count == 3:
        return ["mean", "variance", "count"]
    if kind.endswith("normalization") or (set(ranks) == {1} and count > 1 and len(set(shapes)) == 1 and not layer):
        statistics = _STATISTICS if count > 2 or kind.endswith("batch_normalization") else []
        affine = ["gamma", "beta"][: max(count - len(statistics), 0)]
        if len(affine) == 1 and layer is None and not kind.startswith("rms"):
            raise Unreadable(
                f"{owner} has a scale or a centre but not both, and a file of weights alone does not say which. "
                "Save the whole model, as .keras."
            )
        roles = (
            ["beta"] if len(affine) == 1 and layer and layer.options.get("scale") is False else affine
        ) + statistics
    elif kind == "embedding":
        roles = ["embeddings"]
    elif ranks in ([4, 4], [4, 4, 1]) and (kind.startswith("separable") or not layer):
        roles = ["depthwise_kernel", "pointwise_kernel", "bias"][:count]
    elif kind.startswith("depthwise"):
        roles = ["depthwise_kernel", "bias"][:count]
    elif re.search(r"dense$|^conv\dd|^(query|key|value|attention_output)$", kind) or ranks in ([4], [4, 1], [2, 1]):
        roles = ["kernel", "bias"][:count]
    else:
        roles = [""]
    return roles if len(roles) == count else [str(number) for number in range(count)]
