"""What a reader hands back, and the checks that the readers share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.weights.checkpoint import Format

MAX_UNPACKED_BYTES = 32 * 2**30


class Unreadable(Exception):
    """Why a file cannot be read, and the fix. The caller adds the file's name."""


@dataclass(frozen=True)
class Stored:
    """All that a file holds. `content` may nest, and may have values that are not tensors."""

    content: Mapping[Any, Any]
    format: Format
    ordered: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)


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
