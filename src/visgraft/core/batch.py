"""The samples of one step, as tensors."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Batch:
    """What a `Loader` yields.

    Attributes:
        images: (count, 3, height, width), unless the pipeline asks for another layout.
        labels: int64 (count,), or None when the dataset has no image labels.
        keys: Each sample's name within its dataset.
        sizes: int64 (count, 2): the height and width of each image in `images`.
        targets: Per-image annotations, or None when there are none.
        padding_mask: True on padding, or None when nothing is padded.
    """

    images: torch.Tensor
    labels: torch.Tensor | None
    keys: list[str]
    sizes: torch.Tensor
    targets: list[dict[str, Any]] | None = None
    padding_mask: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def part(self, position: int, count: int) -> "Batch":
        """The part at `position` when the batch is cut into `count` nearly equal ones. It shares this one's memory."""
        samples = slice(len(self) * position // count, len(self) * (position + 1) // count)
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: value[samples] for name, value in values.items() if value is not None})

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "Batch":
        """A batch with every tensor on `device`, however deeply it is nested."""

        def moved(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.to(device=device, non_blocking=non_blocking)
            if isinstance(value, dict):
                return {name: moved(item) for name, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(moved(item) for item in value)
            return value

        return replace(self, **{field.name: moved(getattr(self, field.name)) for field in fields(self)})
