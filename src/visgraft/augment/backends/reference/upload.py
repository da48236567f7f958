"""Gets the draws to a device."""

from typing import Any

import torch
from numpy.typing import NDArray


def upload(values: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy on `device`. A plain `.to` would make the host wait until CUDA has finished all earlier work."""
    tensor = torch.from_numpy(values.copy()).to(dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
