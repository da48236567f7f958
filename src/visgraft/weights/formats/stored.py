"""What a weight format is: what it is shown, what it hands back, and the checks that the readers share."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.weights.conventions import Conventions
from visgraft.weights.network import Network
from visgraft.weights.stated import Order, Settings

MAX_UNPACKED_BYTES = 32 * 2**30


class Unreadable(Exception):
    """Why a file cannot be read, and the fix. The caller adds the file's name."""


@dataclass(frozen=True)
class Stored:
    """All that a file holds. `content` may nest, and may have values that are not tensors.

    A reader sets `format` only if the file says that another format's conventions hold, and `conventions` only if they
    differ from file to file. `settings` has weights of `content`, each with the settings of a layer that uses it.
    """

    content: Mapping[Any, Any]
    format: str = ""
    order: Order = field(default_factory=Order)
    metadata: Mapping[str, str] = field(default_factory=dict)
    network: Network | None = None
    conventions: Conventions | None = None
    settings: Sequence[tuple[torch.Tensor, Settings]] = ()


def settings_by_name(stored: Stored, tensors: Mapping[str, torch.Tensor]) -> dict[str, Settings]:
    """For those of the file's tensors that were chosen. A weight that layers share with other settings has none."""
    by_address: dict[int, Settings] = {}
    for weight, settings in stored.settings:
        if weight.layout == torch.strided and by_address.setdefault(weight.data_ptr(), settings) != settings:
            by_address[weight.data_ptr()] = {}
    plain = {name: tensor for name, tensor in tensors.items() if by_address and tensor.layout == torch.strided}
    return {name: found for name, tensor in plain.items() if (found := by_address.get(tensor.data_ptr()))}


@dataclass(frozen=True)
class Probe:
    """A file whose format is to be told. `start` is its first bytes."""

    path: Path
    start: bytes

    @cached_property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        """If it is a zip archive, what it holds, by name without folders."""
        if not self.start.startswith(b"PK\x03\x04"):
            return {}
        with zipfile.ZipFile(self.path) as archive:
            check_unpacked_size(sum(item.file_size for item in archive.infolist() if item.compress_type))
            return {member.filename.rpartition("/")[2]: member for member in archive.infolist()}


@dataclass(frozen=True)
class WeightFormat:
    """A kind of weight file.

    Attributes:
        name: For `Checkpoint.format`.
        title: For the message that lists what can be read.
        claims: Whether a file is of this kind, by its content.
        read: Raises `Unreadable`, or one of the usual errors of a parser, which then count as damage.
    """

    name: str
    title: str
    claims: Callable[[Probe], bool]
    read: Callable[[Probe], Stored]
    conventions: Conventions = field(default_factory=Conventions)


def damaged(detail: object) -> Unreadable:
    """The error for a file of a known format that does not parse."""
    return Unreadable(f"it is damaged or cut short ({str(detail)[:200]}). Download or copy it again.")


def check_unpacked_size(size: int) -> None:
    """Refuse a compressed file before it fills the memory."""
    if size > MAX_UNPACKED_BYTES:
        raise Unreadable(
            f"it unpacks to {size / 2**30:.0f} GiB, and the limit is {MAX_UNPACKED_BYTES // 2**30} GiB. "
            "Save it as safetensors, which has no limit."
        )


def tensor_from_array(array: NDArray[Any]) -> torch.Tensor:
    """Share the array's memory where torch can, which needs it writable and in this machine's byte order."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def tensor_from_bytes(data: bytes | memoryview, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """`dtype` is NumPy's name for the type, or "bfloat16"."""
    if dtype == "bfloat16":
        return tensor_from_bytes(data, "<i2", shape).view(torch.bfloat16)
    return tensor_from_array(np.frombuffer(data, dtype).reshape(shape))
