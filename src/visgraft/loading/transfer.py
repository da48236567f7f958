"""Copies batches to a device one ahead of their use, so that the copy overlaps the step before."""

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

import torch

from visgraft.core.batch import Batch, _map_tensors

Tag = TypeVar("Tag")


def copied_ahead(items: Iterable[tuple[Tag, Any]], device: torch.device) -> Generator[tuple[Tag, Any], None, None]:
    """Yield each (tag, value) with the tensors of the value on `device`, ready for use on the current stream."""
    if device.type != "cuda":
        for tag, value in items:
            yield tag, _each_tensor(value, lambda tensor: tensor.to(device))
        return

    stream = torch.cuda.Stream(device)

    def arrived(tag: Tag, value: Any, copied: torch.cuda.Event) -> tuple[Tag, Any]:
        current = torch.cuda.current_stream(device)
        current.wait_event(copied)
        # The allocator would otherwise hand this memory to the next copy while the step still reads it.
        _each_tensor(value, lambda tensor: tensor.record_stream(current))
        return tag, value

    pending = None
    for tag, value in items:
        with torch.cuda.stream(stream):
            moved = _each_tensor(value, lambda tensor: tensor.to(device, non_blocking=True))
        started = (tag, moved, stream.record_event())
        if pending:
            yield arrived(*pending)
        pending = started
    if pending:
        yield arrived(*pending)


def _each_tensor(value: Any, change: Any) -> Any:
    return value._map(change) if isinstance(value, Batch) else _map_tensors(value, change)
