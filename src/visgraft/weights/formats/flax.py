"""Flax's msgpack files. Its `.npz` files are read as any others, and told by their names."""

from typing import cast

import torch

from visgraft.core.errors import WeightsError
from visgraft.core.extras import require_extra
from visgraft.weights.conventions import FLAX
from visgraft.weights.formats.stored import Probe, Stored, WeightFormat, damaged, tensor_from_bytes

_ARRAY, _SCALAR = 1, 3


def _claims(probe: Probe) -> bool:
    """The format has no signature. It begins as a map whose first key is a short name."""
    first = probe.start[0] if probe.start else 0
    key = probe.start[3 if first == 0xDE else 1 :]
    if not (0x81 <= first <= 0x8F or first == 0xDE) or len(key) < 2:
        return False
    name = key[2 : 2 + key[1]] if key[0] == 0xD9 else key[1 : 1 + key[0] - 0xA0] if 0xA0 < key[0] < 0xC0 else b""
    return bool(name) and name.isascii() and name.decode().isprintable()


def _read(probe: Probe) -> Stored:
    require_extra("flax", "reading Flax's files", "msgpack", error=WeightsError)
    import msgpack

    def array(code: int, data: bytes) -> torch.Tensor | None:
        if code not in (_ARRAY, _SCALAR):
            return None
        shape, dtype, values = msgpack.unpackb(data)
        return (
            tensor_from_bytes(values, dtype, shape)
            if dtype.startswith(("b", "int", "uint", "float", "complex"))
            else None
        )

    size = probe.path.stat().st_size
    with probe.path.open("rb") as file:
        hooks = {"ext_hook": array, "object_hook": _joined}
        unpacker = msgpack.Unpacker(
            file, max_buffer_size=min(max(size, 2**20), 2**31 - 1), max_array_len=2**16, **hooks
        )
        try:
            return Stored(unpacker.unpack())
        except (msgpack.UnpackException, AttributeError) as error:
            raise damaged(str(error) or type(error).__name__) from error


def _joined(entries: dict[str, object]) -> object:
    """Flax cuts an array of over 1 GiB into chunks."""
    if "__msgpack_chunked_array__" not in entries:
        return entries
    shape, chunks = cast(dict[str, int], entries["shape"]), cast(dict[str, torch.Tensor], entries["chunks"])
    sizes = [shape[str(axis)] for axis in range(len(shape))]
    return torch.cat([chunks[str(number)] for number in range(len(chunks))]).reshape(sizes)


FORMAT = WeightFormat("flax", "Flax", _claims, _read, FLAX)
