"""Find the model's weights among all that a training script saved."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from visgraft.weights.conventions import Conventions
from visgraft.weights.formats.stored import Stored, Unreadable, tensor_from_array

MAX_DEPTH = 32
MAX_ENTRIES = 2_000_000
_LARGEST_HEAD = 32

Tree = dict[str, "Tensor | Tree | None"]
Tensors = dict[str, Tensor]

_CONTAINERS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "module",
    "net",
    "network",
    "params",
    "weights",
    "blobs",
)
_EMA = re.compile(r"(.*_)?ema(_.*)?", re.IGNORECASE)
_TRAINING_STATE = re.compile(
    r"(.*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|amp|rng|random|loops|callbacks|hyper_parameters)(_.*)?",
    re.IGNORECASE,
)
_WRAPPERS = re.compile(r"^((module|model|ema_model|_orig_mod)\.)+")
# MindSpore's optimisers keep a copy of each parameter under one of these.
_SLOTS = re.compile(r"moments?[12]?|adam_[mv]|lamb_[mv]|accum|accu_grads|stat|vhat|mean_(square|grad)|exp_avg(_sq)?")


def choose_weights(stored: Stored, conventions: Conventions, *, ema: bool) -> tuple[Tensors, list[str], Tensors]:
    """Return the plain or the averaged weights, the names of the entries set aside, and those that may be a head."""
    aside: list[str] = []
    beside: Tensors = {}
    plain, averaged = _open_containers(_as_tree(stored.content, 0, iter(range(MAX_ENTRIES))), aside, beside)
    plain = _without_training_state(plain, aside, conventions.counters)
    for prefix, copy in _averaged_copies(plain).items():
        averaged[prefix] = copy
        plain = {name: tensor for name, tensor in plain.items() if not name.startswith(f"{prefix}.")}
    if not plain and not averaged:
        raise Unreadable("it holds no named tensors. Save the model's state_dict().")
    if plain and not ema:
        return plain, [*aside, *averaged], beside
    if not averaged:
        raise Unreadable("it has no averaged (EMA) weights. Leave `ema` off to read the plain ones.")
    if len(averaged) > 1:
        raise Unreadable(f"it has several averaged copies: {', '.join(averaged)}. Load it and pass the one you want.")
    (chosen,) = averaged.values()
    return _without_averager(chosen, aside), [*aside, *(["the plain weights"] if plain else [])], beside


def too_large() -> Unreadable:
    return Unreadable(
        f"it nests deeper than {MAX_DEPTH} levels or has over {MAX_ENTRIES:,} entries. "
        "Save the model's state_dict() alone."
    )


def _as_tree(content: Mapping[Any, Any], depth: int, allowance: Iterator[int]) -> Tree:
    """Keep the tensors and the mappings that lead to some; everything else becomes None."""
    tree: Tree = {}
    for key, value in content.items():
        # A pickle can hold itself, or repeat one mapping at every level.
        if depth >= MAX_DEPTH or next(allowance, None) is None:
            raise too_large()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = tensor_from_array(value)
        if isinstance(value, Mapping):
            branch = _as_tree(value, depth + 1, allowance)
            tree[str(key)] = branch if any(item is not None for item in branch.values()) else None
        else:
            tree[str(key)] = value.detach() if isinstance(value, Tensor) else None
    return tree


def _open_containers(tree: Tree, aside: list[str], beside: Tensors) -> tuple[Tensors, dict[str, Tensors]]:
    """Return the plain weights, and each averaged copy under its key."""
    branches = {key: value for key, value in tree.items() if isinstance(value, dict)}
    averaged = {key: _open_containers(branches.pop(key), [], {})[0] for key in list(branches) if _EMA.fullmatch(key)}
    branches = {key: branch for key, branch in branches.items() if not _TRAINING_STATE.fullmatch(key)}
    loose = {key: value for key, value in tree.items() if isinstance(value, Tensor)}
    # Beside a mapping of weights, a lone tensor is a score or a random state.
    if branches or averaged:
        loose = {key: value for key, value in loose.items() if value.ndim and not _TRAINING_STATE.fullmatch(key)}

    container = next((key for key in _CONTAINERS if key in branches), None)
    # Flax keeps the norms' statistics beside the parameters.
    if {"params", "batch_stats"} <= branches.keys():
        container, loose, branches = None, {}, {key: branches[key] for key in ("params", "batch_stats")}
    if container is None and len(branches) == 1 and not loose:
        (container,) = branches
    if container is not None:
        aside.extend(key for key in tree if key != container and key not in averaged)
        plain, inner = _open_containers(branches.pop(container), aside, beside)
        beside.update({name: tensor for name, tensor in loose.items() if name.endswith((".weight", ".bias"))})
        for key, branch in branches.items():
            if len(branch) <= _LARGEST_HEAD and all(not isinstance(item, dict) for item in branch.values()):
                beside.update({f"{key}.{name}": item for name, item in branch.items() if isinstance(item, Tensor)})
        return plain, averaged | inner
    kept: Tree = {key: value for key, value in tree.items() if key in loose or key in branches}
    aside.extend(key for key in tree if key not in kept and key not in averaged)
    tensors: Tensors = {}
    _flatten(kept, "", tensors)
    return tensors, averaged


def _flatten(tree: Tree, prefix: str, into: Tensors) -> None:
    for key, value in tree.items():
        if isinstance(value, dict):
            _flatten(value, f"{prefix}{key}.", into)
        elif value is not None:
            if prefix + key in into:
                raise Unreadable(f"two of its tensors are both named {prefix + key!r}. Remove one of them.")
            into[prefix + key] = value


def _without_training_state(tensors: Tensors, aside: list[str], counters: str | None) -> Tensors:
    kept = {}
    for name, tensor in tensors.items():
        first, _, rest = name.partition(".")
        is_slot = _SLOTS.fullmatch(first) and rest in tensors
        if is_slot or (rest and first == "optimizer") or (counters and re.fullmatch(counters, name)):
            aside.append(name)
        else:
            kept[name] = tensor
    return kept


def _averaged_copies(tensors: Tensors) -> dict[str, Tensors]:
    """The groups such as `ema.*` that mirror the other weights. A layer that is merely called `ema` does not."""
    groups: dict[str, Tensors] = defaultdict(dict)
    others: Tensors = {}
    for name, tensor in tensors.items():
        first, _, rest = name.partition(".")
        if rest and _EMA.fullmatch(first):
            groups[first][rest] = tensor
        else:
            others[name] = tensor
    if not groups:
        return {}
    # Lightning keeps the plain weights under an attribute of any name.
    originals = {
        (_WRAPPERS.sub("", form), tensor.shape)
        for name, tensor in others.items()
        for form in (name, name.partition(".")[2])
    }
    copies = {}
    for prefix, group in groups.items():
        twins = sum((_WRAPPERS.sub("", name), tensor.shape) in originals for name, tensor in group.items())
        if not others or (2 * twins > len(group) and 3 * twins >= len(others)):
            copies[prefix] = group
    return copies


def _without_averager(tensors: Tensors, aside: list[str]) -> Tensors:
    """Averaging wrappers hold the model as `module`, beside a counter."""
    counters = [name for name in ("n_averaged", "num_updates", "initted", "step", "steps") if name in tensors]
    aside.extend(counters)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in counters}
    if all(name.startswith("module.") for name in tensors):
        return {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return tensors
