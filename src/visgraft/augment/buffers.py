"""Memory for batches. Fresh pages cost more than augmenting does, so memory is used again once nobody holds it."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

_ALIGNMENT = 64
_SPARE_BLOCKS = 3


class BufferPool:
    """Hands out uninitialised CPU tensors. A block returns only when every view of its tensor is gone."""

    def __init__(self) -> None:
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE_BLOCKS)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype)
        block = self._take(size + _ALIGNMENT)
        start = -block.ctypes.data % _ALIGNMENT
        # The tensor's storage holds the only reference to `lease`, so the two end together.
        lease = block[start : start + size]
        weakref.finalize(lease, self._spare.append, block).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)

    def _take(self, size: int) -> NDArray[np.uint8]:
        try:
            while True:
                block = self._spare.pop()
                if size <= len(block) <= 4 * size:
                    return block
        except IndexError:
            return np.empty(size, np.uint8)
