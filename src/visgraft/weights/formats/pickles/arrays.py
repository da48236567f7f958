"""Tensors from the records of PyTorch's, NumPy's and JAX's pickles."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import IO, cast

import numpy as np
import torch
from torch import Tensor

from visgraft.weights.formats.pickles.inert import Record, read_pickle
from visgraft.weights.formats.stored import Unreadable, check_unpacked_size, damaged, tensor_from_bytes

# From the key of a storage and its type, to its values.
Fetch = Callable[[str, torch.dtype], Tensor]

RESAVE_ADVICE = "If you trust it, load it yourself and save the model's state_dict()."

_STORAGE_TYPES = {
    "Untyped": "uint8", "Byte": "uint8", "Char": "int8", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QUInt8": "uint8", "QInt8": "int8", "QInt32": "int32",
}  # fmt: skip
_QUANTISED = {torch.uint8: torch.quint8, torch.int8: torch.qint8, torch.int32: torch.qint32}


class Arrays:
    """Makes the tensors of one pickle."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._made: dict[Record, Tensor | None] = {}
        self._unpacked = 0

    def tensor(self, value: object) -> Tensor | None:
        """None if `value` stands for no array of numbers."""
        if not isinstance(value, Record):
            return None
        if value not in self._made:
            self._made[value] = self._make(value)
        return self._made[value]

    def _make(self, record: Record) -> Tensor | None:
        module, _, name = record.name.rpartition(".")
        args = record.args
        if module.startswith("numpy."):
            if name == "_reconstruct":
                return self._from_state(record.state)
            if name == "_frombuffer":
                return self._from_state((args[2], args[1], args[3] == "F", args[0]))
        elif module.startswith("jax.") and name in ("_reconstruct_array", "reconstruct_device_array"):
            return self._from_state(args[2])
        elif module in ("torch._utils", "torch._tensor", "torch.tensor") and name.startswith("_rebuild_"):
            return self._rebuild(name.removeprefix("_rebuild_"), args)
        elif record.name == "torch.nn.parameter.Parameter" and args:
            return self.tensor(args[0])
        return None

    def _rebuild(self, kind: str, args: Sequence[object]) -> Tensor | None:
        if kind.startswith(("parameter", "device_tensor_from_")):
            return self.tensor(args[0])
        if kind.startswith("from_type"):
            return self.tensor(Record(_record(args[0]).name, _tuple(args[2])))
        if kind in ("tensor", "tensor_v2", "tensor_v3"):
            tensor = self._view(args, _dtype(args[6]) if kind == "tensor_v3" else None)
            marks = args[-1] if isinstance(args[-1], dict) else {}
            tensor = tensor.conj().resolve_conj() if marks.get("conj") else tensor
            return -tensor if marks.get("neg") else tensor
        if kind == "meta_tensor_no_storage":
            return torch.empty(_integers(args[1]), dtype=_dtype(args[0]), device="meta")
        if kind == "qtensor":
            return self._quantised(self._view(args, None), _tuple(args[4]))
        if kind == "sparse_tensor" and _record(args[0]).args == ("torch.sparse_coo",):
            indices, values, size = _tuple(args[1])[:3]
            shape = _integers(size)
            return torch.sparse_coo_tensor(self._needed(indices), self._needed(values), shape, check_invariants=True)
        raise Unreadable(f"it holds a sharded or compressed tensor ({kind}). {RESAVE_ADVICE}")

    def _view(self, args: Sequence[object], dtype: torch.dtype | None) -> Tensor:
        record, fetch = _record(args[0]), self._fetch
        # Where pickle.dump wrote the file, each storage is a file of its own within it.
        if record.name == "torch.storage._load_from_bytes":
            data = self._bytes(record.args[0])
            inner, fetch = read_unzipped(io.BytesIO(data), len(data))
            record = _record(inner)
        storage, (offset,) = record.args, _integers(args[1:2])
        values = fetch(_storage_key(storage[2]), dtype or _storage_type(storage[1]))
        # Before torch 0.4, a storage could be a part of another.
        if len(storage) > 5 and storage[5] is not None:
            offset += _integers(_tuple(storage[5])[1:])[0]
        tensor = values.as_strided(_integers(args[2]), _integers(args[3]), offset)
        # With a stride of 0, a few bytes stand for any number of values.
        self._count(max(tensor.nbytes - values.nbytes, 0))
        return tensor

    def _quantised(self, whole: Tensor, scheme: Sequence[object]) -> Tensor:
        with warnings.catch_warnings(action="ignore"):
            if len(scheme) == 3:
                scale, zero = cast(tuple[float, int], scheme[1:])
                return torch.quantize_per_tensor((whole.float() - zero) * scale, scale, zero, _QUANTISED[whole.dtype])
            scales, zeros, (axis,) = self._needed(scheme[1]), self._needed(scheme[2]), _integers(scheme[3:])
            values = ((whole.movedim(axis, -1).float() - zeros) * scales).movedim(-1, axis).float()
            return torch.quantize_per_channel(values, scales, zeros, axis, _QUANTISED[whole.dtype])

    def _from_state(self, state: object) -> Tensor | None:
        shape, dtype, is_fortran, data = _tuple(state)[-4:]
        code, order = _record(dtype).args[0], _tuple(_record(dtype).state)[1]
        if isinstance(code, Record) and code.name.endswith(".bfloat16"):
            code = "bfloat16"
        elif isinstance(code, str) and re.fullmatch(r"[biufc]\d+", code):
            code = np.dtype(code).newbyteorder(">" if order == ">" else "<").str
        else:
            return None
        sizes, data = _integers(shape), self._bytes(data)
        if is_fortran:
            return tensor_from_bytes(data, code, sizes[::-1]).permute(tuple(reversed(range(len(sizes)))))
        return tensor_from_bytes(data, code, sizes)

    def _bytes(self, data: object) -> bytes:
        # Protocol 2 has no bytes, and calls for text to be encoded.
        if isinstance(data, Record):
            data = data.args[0] if data.args else b""
        data = data.encode("latin1") if isinstance(data, str) else data
        if not isinstance(data, bytes):
            raise damaged("an array has no values")
        self._count(len(data))
        return data

    def _needed(self, value: object) -> Tensor:
        if (tensor := self.tensor(value)) is None:
            raise damaged("a part of a tensor is missing")
        return tensor

    def _count(self, size: int) -> None:
        self._unpacked += size
        check_unpacked_size(self._unpacked)


def read_unzipped(file: IO[bytes], end: int) -> tuple[object, Fetch]:
    """torch's first format: three pickles of headers, the content, the storages' keys, and then the storages."""
    for _ in range(3):
        read_pickle(file)
    outside: list[Record] = []
    root, keys = read_pickle(file, outside), read_pickle(file)
    types = {_storage_key(each.args[2]): _storage_type(each.args[1]) for each in outside if each.args[0] == "storage"}
    storages = {}
    for key in map(_storage_key, _tuple(keys)):
        size = int.from_bytes(file.read(8).ljust(8, b"\xff"), "little") * types[key].itemsize
        if file.tell() + size > end:
            raise damaged(f"the storage {key} ends early")
        storages[key] = torch.empty(size, dtype=torch.uint8)
        file.readinto(storages[key].numpy())  # type: ignore[attr-defined]
    return root, lambda key, dtype: typed(storages[key], dtype)


def typed(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that these bytes stand for."""
    return data.view(dtype) if len(data) else torch.empty(0, dtype=dtype)


def _storage_type(value: object) -> torch.dtype:
    """The type of the values of a class such as torch.FloatStorage."""
    name = _record(value).name.rpartition(".")[2].removesuffix("Storage")
    return _dtype(Record(_STORAGE_TYPES.get(name, name.lower())))


def _storage_key(value: object) -> str:
    if not isinstance(value, str | int):
        raise damaged("a storage has no key")
    return str(value)


def _dtype(value: object) -> torch.dtype:
    name = _record(value).name.rpartition(".")[2]
    if not isinstance(dtype := vars(torch).get(name), torch.dtype) or name.startswith("q"):
        raise Unreadable(f"it holds tensors of the type {name}. {RESAVE_ADVICE}")
    return dtype


def _record(value: object) -> Record:
    if not isinstance(value, Record):
        raise damaged(f"a {type(value).__name__} stands in place of an object")
    return value


def _tuple(value: object) -> tuple[object, ...]:
    if not isinstance(value, tuple | list):
        raise damaged(f"a {type(value).__name__} stands in place of a tuple")
    return tuple(value)


def _integers(value: object) -> tuple[int, ...]:
    items = _tuple(value.args[0] if isinstance(value, Record) and value.args else value)
    if not all(isinstance(item, int) and item >= 0 for item in items):
        raise damaged("a size is no whole number")
    return cast(tuple[int, ...], items)
