"""Nested state as JSON beside a flat mapping of tensors, so that a checkpoint needs no pickle.

None, booleans, integers, text and lists stand for themselves. Any other value is an object with a "type".
"""

import base64
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from visgraft.core.errors import RunError

MAX_DEPTH = 100

_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"Size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_FROM_TEXT: dict[str, Any] = {"float": float, "complex": complex, "Path": Path, "device": torch.device}


def flatten(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Split named states into a tree that JSON can hold and CPU tensors named by their dotted paths.

    A state whose name begins with a dot refers to the tensors of earlier states, where they are the very same.
    """
    flattener = _Flattener()
    return {name: flattener.node(value, name, 0) for name, value in state.items()}, flattener.tensors


def unflatten(node: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Rebuild one value of the tree. It shares no memory with `tensors`."""
    if isinstance(node, list):
        return [unflatten(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    kind = node["type"]
    if kind == "tensor":
        stored = tensors[node["name"]]
        # Fused optimisers need their state laid out like the parameter, channels-last included.
        return torch.empty_strided(stored.shape, node["strides"], dtype=stored.dtype, device="cpu").copy_(stored)
    if kind in ("ndarray", "numpy scalar"):
        array = np.frombuffer(tensors[node["name"]].numpy(), node["dtype"]).reshape(node["shape"]).copy()
        return array if kind == "ndarray" else array[()]
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](dict(unflatten(node["items"], tensors)))
        if "metadata" in node:
            mapping._metadata = unflatten(node["metadata"], tensors)
        return mapping
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](unflatten(node["items"], tensors))
    if kind == "deque":
        return deque(unflatten(node["items"], tensors), node["maxlen"])
    if kind == "dtype":
        return {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}[node["text"]]
    return base64.b64decode(node["text"]) if kind == "bytes" else _FROM_TEXT[kind](node["text"])


class _Flattener:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._storages: set[int] = set()
        self._nodes: dict[object, dict[str, Any]] = {}

    def node(self, value: Any, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise RunError(f"cannot save {path[:80]}: it is nested over {MAX_DEPTH} levels deep, or contains itself.")
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
            array = np.asarray(value)
            content = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
            kind = "ndarray" if isinstance(value, np.ndarray) else "numpy scalar"
            return {"type": kind, "name": self._keep(content, path), "dtype": array.dtype.str, "shape": array.shape}
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, Mapping):
            return self._mapping(value, path, depth + 1)
        if isinstance(value, list | deque | tuple | set | frozenset):
            items = [self.node(item, f"{path}.{index}", depth + 1) for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"type": "deque", "items": items, "maxlen": value.maxlen}
            return items if isinstance(value, list) else {"type": _kind(value, _COLLECTIONS), "items": items}
        if isinstance(value, bytes):
            return {"type": "bytes", "text": base64.b64encode(value).decode()}
        if isinstance(value, float | complex | Path | torch.device | torch.dtype):
            return {"type": _kind(value, _FROM_TEXT | {"dtype": torch.dtype}), "text": str(value)}
        raise RunError(
            f"cannot save {path}: a checkpoint has no form for a {type(value).__name__}, as it never uses pickle. "
            "Use tensors, arrays, numbers, text, lists and dicts."
        )

    def _mapping(self, mapping: Mapping[Any, Any], path: str, depth: int) -> dict[str, Any]:
        items = [
            [self.node(key, f"{path}.key", depth), self.node(item, f"{path}.{key}", depth)]
            for key, item in mapping.items()
        ]
        node = {"type": _kind(mapping, _MAPPINGS, "dict"), "items": items}
        # A module's state dict carries its layers' versions here, and `load_state_dict` reads them.
        if isinstance(mapping, OrderedDict) and hasattr(mapping, "_metadata"):
            node["metadata"] = self.node(mapping._metadata, f"{path}._metadata", depth)
        return node

    def _tensor(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.dtype == torch.complex128:
            raise RunError(f"cannot save {path}: sparse, meta, quantised and complex128 tensors are not supported.")
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if path.startswith(".") and tensor.data_ptr() and identity in self._nodes:
            return self._nodes[identity]
        strides = torch.empty_like(tensor, device="meta").stride()
        stored = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        if stored.untyped_storage().data_ptr() in self._storages:
            stored = stored.clone()  # safetensors refuses tensors that share memory, as tied weights do.
        self._storages.add(stored.untyped_storage().data_ptr())
        self._nodes[identity] = {"type": "tensor", "name": self._keep(stored, path), "strides": strides}
        return self._nodes[identity]

    def _keep(self, tensor: torch.Tensor, path: str) -> str:
        name = path.encode("utf-8", "replace").decode()
        if name in self.tensors:
            name = f"{name}#{len(self.tensors)}"
        self.tensors[name] = tensor
        return name


def _kind(value: object, kinds: Mapping[str, type], default: str = "") -> str:
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), default)
