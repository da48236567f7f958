"""The checksum of the tensors in one of our model files. It is a field of the description's JSON."""

import json
import zlib
from collections.abc import Mapping

import torch

METADATA_KEY = "visgraft"
_FIELD = "crc32"


def with_checksum(metadata: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Version 1 has no such field, and its files stay as they were."""
    description = json.loads(metadata[METADATA_KEY])
    if description["version"] > 1:
        description[_FIELD] = checksum(tensors)
    return {METADATA_KEY: json.dumps(description, sort_keys=True)}


def fails_checksum(metadata: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> bool:
    """A file that states none passes. Whoever reads a damaged description reports that."""
    try:
        stated = json.loads(metadata[METADATA_KEY])[_FIELD]
    except (KeyError, ValueError, TypeError, RecursionError):
        return False
    return stated != checksum(tensors)


def checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """It covers no name, so that layers and classes can still be renamed."""
    sums = (
        zlib.crc32(each.contiguous().flatten().view(torch.uint8).numpy().data)
        for each in tensors.values()
        if each.numel()
    )
    return f"{sum(sums) % 2**32:08x}"
