"""Opening a safetensors file, wherever it lies."""

import os
from pathlib import Path

from safetensors import safe_open


def open_safetensors(path: Path) -> safe_open:
    """Its tensors are mapped from the disk, or read where the path is not UTF-8, since torch cannot map that."""
    is_text = os.fsencode(path).decode("utf-8", "replace") == str(path)
    return safe_open(path, "pt", backend="mmap" if is_text else "pread")
