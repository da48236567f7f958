"""Gets the draws to a device."""

from typing import Any

import torch
from numpy.typing import NDArray

from visgraft.core.devices import to_device


def upload(values: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy on `device`. A plain `.to` would make the host wait until CUDA has finished all earlier work."""
    return to_device(torch.from_numpy(values.copy()).to(dtype=dtype), device)
