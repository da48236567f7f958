"""Copies batches to a device one ahead of their use, so that the copy overlaps the step before."""

from collections.abc import Generator, Iterable
from functools import cache
from typing import Any, TypeVar

import torch

from visgraft.core.batch import map_tensors
from visgraft.core.devices import to_device

Tag = TypeVar("Tag")


def copied_ahead(items: Iterable[tuple[Tag, Any]], device: torch.device) -> Generator[tuple[Tag, Any], None, None]:
    """Yield each (tag, value) with the tensors of the value on `device`, ready for use on the current stream."""
    if device.type != "cuda":
        for tag, value in items:
            yield tag, moved(value, device)
        return

    stream = _copy_stream(device)

    def arrived(tag: Tag, value: Any, copied: torch.cuda.Event) -> tuple[Tag, Any]:
        current = torch.cuda.current_stream(device)
        current.wait_event(copied)
        # The allocator would otherwise hand this memory to the next copy while the step still reads it.
        map_tensors(value, lambda tensor: tensor.record_stream(current))
        return tag, value

    pending, source = None, iter(items)
    while True:
        try:
            tag, value = next(source)
        except StopIteration:
            break
        except Exception:
            # An error belongs to the next step, and must not cost this one.
            if pending:
                yield arrived(*pending)
            raise
        with torch.cuda.stream(stream):
            started = (tag, moved(value, device), stream.record_event())
        if pending:
            yield arrived(*pending)
        pending = started
    if pending:
        yield arrived(*pending)


def moved(value: Any, device: torch.device) -> Any:
    """`value` with its tensors on `device`. The host does not wait for a copy to CUDA."""
    return map_tensors(value, lambda tensor: to_device(tensor, device))


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Freed memory is kept for the stream that had it, so a new stream in each epoch would hoard batches."""
    return torch.cuda.Stream(device)
