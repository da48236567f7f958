"""MindSpore's `.ckpt`: a protobuf list of named tensors, perhaps followed by a CRC."""

import math
import zlib
from dataclasses import dataclass
from typing import IO

import torch

from visgraft.weights.conventions import MINDSPORE
from visgraft.weights.formats.protobuf import message_class, read_entries
from visgraft.weights.formats.stored import Probe, Stored, Unreadable, WeightFormat, damaged

_ENTRY_TAG = b"\x0a"

_ENTRY = message_class(
    {
        "Value": {1: "bytes tag", 2: "TensorProto tensor"},
        "TensorProto": {1: "int64s dims", 2: "bytes tensor_type", 3: "bytes tensor_content"},
    }
)
_TYPE_NAMES = ["Bool", "Float16", "Float32", "Float64", "BFloat16", "Complex64", "Complex128"]
_TYPE_NAMES += [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
_TYPES = {name: getattr(torch, name.lower()) for name in _TYPE_NAMES}
_CRC_MARK = b"crc_num"
_TRAILER_SIZE = len(_CRC_MARK) + 10


@dataclass
class _Entry:
    dims: tuple[int, ...]
    type_name: str
    content: bytearray


def _claims(probe: Probe) -> bool:
    # The tag is a line feed, which also starts many text files; the tensor's tag, 0x12, is in none of them.
    return probe.start.startswith(_ENTRY_TAG) and b"\x12" in probe.start


def _read(probe: Probe) -> Stored:
    """Text and hash-table entries have the value None."""
    entries: dict[str, _Entry] = {}
    with probe.path.open("rb") as file:
        end = _check_crc(file, probe.path.stat().st_size)
        file.seek(0)
        for message in read_entries(file, end, _ENTRY_TAG, _ENTRY):
            name = message.tag.decode()
            dims, type_name = tuple(message.tensor.dims), message.tensor.tensor_type.decode()
            content = message.tensor.tensor_content
            del message
            # A large tensor comes as several entries with one name, each with the full shape.
            entries.setdefault(name, _Entry(dims, type_name, bytearray())).content.extend(content)
            del content
    return Stored({name: _to_tensor(name, entry) for name, entry in entries.items()})


def _check_crc(file: IO[bytes], size: int) -> int:
    """Return where the entries end."""
    end = max(size - _TRAILER_SIZE, 0)
    file.seek(end)
    trailer = file.read()
    if not trailer.startswith(_CRC_MARK):
        return size
    file.seek(0)
    crc = 0
    while chunk := file.read(min(2**20, end - file.tell())):
        crc = zlib.crc32(chunk, crc)
    if crc != int.from_bytes(trailer.removeprefix(_CRC_MARK), "big"):
        raise damaged("its CRC does not match its content")
    return end


def _to_tensor(name: str, entry: _Entry) -> torch.Tensor | None:
    if entry.type_name in ("str", ""):
        return None
    if entry.type_name not in _TYPES:
        raise Unreadable(f"{name!r} has the type {entry.type_name!r}, which torch lacks. Save it as Float32.")
    dtype = _TYPES[entry.type_name]
    # Older versions give a scalar the shape [0].
    shape = () if entry.dims == (0,) and entry.content else entry.dims
    if len(entry.content) != math.prod(shape) * dtype.itemsize:
        raise damaged(f"{name!r} has {len(entry.content)} bytes for {entry.type_name} of shape {list(shape)}")
    if not entry.content:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(entry.content, dtype=dtype).reshape(shape)


FORMAT = WeightFormat("mindspore", "MindSpore", _claims, _read, MINDSPORE)
