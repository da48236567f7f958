"""Which of a graph's constants are weights, and their names.

Exporters lose a weight's name when they transpose it, so the operation that uses it tells its layer and its role.
A matrix that is stored as (inputs, outputs) is called `kernel`, whatever the file calls it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, pairwise

from torch import Tensor

from visgraft.weights.formats.graphs.graph import MOST_COLOURS
from visgraft.weights.formats.onnx.operation import Operation

_AFFINE = ("weight", "bias")
_ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), _AFFINE),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), _AFFINE),
    **dict.fromkeys(("MatMul", "PRelu", "RMSNormalization"), ("weight",)),
    "BatchNormalization": (*_AFFINE, "running_mean", "running_var"),
}
_PARAMETER = re.compile(r"(.+)[._](weight|bias|running_mean|running_var)")
_MADE_UP = re.compile(r".*[:/].*|\d+|_v_\d+|val_\d+.*|.*_default(_\d+)?")

# An operation's input.
_Slot = tuple[Operation, int]


class _Namer:
    """Fills `weights`, from a constant's key to its name. A constant that layers share gets a key for each."""

    def __init__(self, operations: Sequence[Operation], constants: dict[str, Tensor], *, is_torch: bool) -> None:
        self.weights: dict[str, str] = {}
        self._operations, self._constants, self._is_torch = operations, constants, is_torch
        self._makers = {key: each for each in operations for key in each.outputs}
        self._readers = defaultdict(list)
        for each in operations:
            for key in each.inputs:
                self._readers[key].append(each)
        self._owners: dict[object, str] = {}
        self._taken: set[str] = set()
        self._numbers = count(1)

    def run(self) -> dict[str, str]:
        """Gives `weights`, in the order of their first use."""
        layers = {each: slots for each in self._operations if (slots := self._slots(each))}
        identities = {
            each: (each.module, *(user.inputs[place] for user, place in slots.values()))
            for each, slots in layers.items()
        }
        users = defaultdict(set)
        for identity in identities.values():
            for key in identity[1:]:
                users[key].add(identity)
        for each, slots in layers.items():
            keys = [user.inputs[place] for user, place in slots.values()]
            if identities[each] not in self._owners:
                own = [match[1] for key in keys if len(users[key]) == 1 and (match := self._parameter(key))]
                self._owners[identities[each]] = self._unique(
                    re.sub(r"\bin_proj$", "qkv", own[0]) if own else _scope(each)
                )
            for (role, (user, place)), key in zip(slots.items(), keys, strict=True):
                name = f"{self._owners[identities[each]]}.{role}"
                if self.weights.setdefault(key, name) != name:
                    user.inputs[place] = shared = f"{key} as {name}"
                    self._constants[shared], self.weights[shared] = self._constants[key], name
        ordered = {}
        for each in self._operations:
            for key in each.inputs:
                if key in self._constants and key not in ordered and (found := self._name(key, each)):
                    ordered[key] = found
        return ordered

    def _slots(self, operation: Operation) -> dict[str, _Slot]:
        """The inputs through which a layer gets its weights, by role."""
        slots = {}
        for place, role in enumerate(_ROLES.get(operation.kind, ())[: max(len(operation.inputs) - 1, 0)], 1):
            is_matrix = role == "weight" and operation.kind in ("MatMul", "Gemm")
            slot, is_turned = self._origin((operation, place), turns=is_matrix)
            key = slot[0].inputs[slot[1]]
            tensor = self._constants.get(key)
            if tensor is None or not tensor.is_floating_point() or (is_matrix and tensor.ndim != 2):
                if role == "weight":
                    return {}
                continue
            # A bare parameter of a torch model is as that model has it.
            if is_matrix and self._is_torch and not self._is_made_up(key) and not self._parameter(key):
                return {}
            if is_matrix and is_turned == bool(operation.whole("transB")):
                role = "kernel"
            # Exporters fill in the ones and zeros that a layer does without.
            is_plain = (
                not tensor.any() if role == "bias" else operation.kind.endswith("ization") and bool((tensor == 1).all())
            )
            is_filler = (
                is_plain
                and role in _AFFINE
                and self._is_torch
                and (self._is_made_up(key) or key.endswith("weight_bias"))
            )
            if not is_filler:
                slots[role] = slot
        if slots and "bias" not in slots and (bias := self._added_bias(operation, *next(iter(slots.items())))):
            slots["bias"] = bias
        return slots

    def _origin(self, slot: _Slot, *, turns: bool) -> tuple[_Slot, bool]:
        """The input that the value in `slot` is a copy of, and whether it was transposed on the way."""
        is_turned = False
        for _ in range(4):
            maker = self._makers.get(slot[0].inputs[slot[1]])
            if (
                maker is None
                or not maker.inputs
                or maker.kind not in ("Cast", "CastLike", "Transpose" if turns else "")
            ):
                break
            slot, is_turned = (maker, 0), is_turned ^ (maker.kind == "Transpose" and maker.wholes("perm") != [0, 1])
        return slot, is_turned

    def _added_bias(self, operation: Operation, role: str, weight: _Slot) -> _Slot | None:
        readers = self._readers[operation.outputs[0]]
        if operation.kind not in ("MatMul", "Conv") or len(readers) != 1 or readers[0].kind != "Add":
            return None
        outputs = self._constants[weight[0].inputs[weight[1]]].shape[-1 if role == "kernel" else 0]
        for place, key in enumerate(readers[0].inputs):
            tensor = self._constants.get(key)
            is_bias = not self._is_torch or self._is_made_up(key) or key.endswith("bias")
            if tensor is not None and is_bias and tensor.numel() == outputs and outputs in tensor.shape:
                return readers[0], place
        return None

    def _name(self, key: str, reader: Operation) -> str | None:
        """None for a constant that is a part of the computation: a shape, a factor or a mask."""
        tensor = self._constants[key]
        if key in self.weights or not tensor.is_floating_point():
            return self.weights.get(key)
        if self._is_torch and not self._is_made_up(key) and (tensor.ndim or "." in key):
            return key
        if tensor.numel() <= MOST_COLOURS or not ((tensor != tensor.min()) & (tensor != tensor.max())).any():
            return None
        if reader.kind in ("Mul", "Add") and tensor.numel() in tensor.shape:
            return self._unique(f"{_scope(reader)}.{'gamma' if reader.kind == 'Mul' else 'beta'}")
        return self._unique(f"{_scope(reader)}.constant")

    def _parameter(self, key: str) -> re.Match[str] | None:
        return None if self._is_made_up(key) else _PARAMETER.fullmatch(key)

    def _is_made_up(self, key: str) -> bool:
        """Whether the exporter named it: by a number, or after the function that computed it."""
        return bool(_MADE_UP.fullmatch(key)) or hasattr(Tensor, re.sub(r"_\d+$", "", key))

    def _unique(self, name: str) -> str:
        name = f"{name}_{next(self._numbers)}" if name in self._taken else name
        self._taken.add(name)
        return name


def _scope(operation: Operation) -> str:
    """The layer that a node's name tells: "/layer1/layer1.0/conv1/Conv" is of "layer1.0.conv1"."""
    if operation.module:
        return operation.module
    segments = operation.name.strip("/").split("/")
    kept = [segment for segment, below in pairwise(segments) if not below.startswith(f"{segment}.")]
    return ".".join(kept) or operation.name.replace(":", "_").strip("/") or operation.kind


def name_weights(operations: Sequence[Operation], constants: dict[str, Tensor], *, is_torch: bool) -> Mapping[str, str]:
    """From the key of each constant that is a weight to its name, in the order of their first use."""
    return _Namer(operations, constants, is_torch=is_torch).run()
