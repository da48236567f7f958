"""The samples of one step, as tensors."""

from collections.abc import Callable, Iterator, MutableMapping
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import partial
from types import UnionType
from typing import Any

import torch

from visgraft.core.devices import to_device
from visgraft.core.sample import EVAL_SPANS

# The joined maps, each with the field of a target that has one entry for each of its rows.
_JOINED_ROWS = {"positive_map": "boxes", "positive_map_eval": EVAL_SPANS}


@dataclass(frozen=True, eq=False)
class Batch:
    """What a `Loader` yields.

    Attributes:
        images: (count, 3, height, width), unless the pipeline asks for another layout.
        labels: int64 (count,) for classes; float32 (count, classes) of 0 and 1 for tags; float32 (count, targets)
            for values. None when the images have no such targets.
        keys: Each sample's name within its dataset.
        sizes: int64 (count, 2): the height and width of each image in `images`.
        targets: Per-image annotations, or None when there are none.
        padding_mask: bool (count, height, width), True on padding. None unless the batch is padded or has boxes.
        positive_map: float32 (boxes of all images, tokens): 1 where a token of the caption names the box.
        positive_map_eval: The same, with a row for each entry of the targets' `tokens_positive_eval`.
        answers: The targets' fields whose names contain "answer", each stacked to (count, ...).
        class_maps: int64 (count, height, width): each pixel's class, or -1 where it is unlabelled or padding.
        features: What a frozen backbone gave for the images, where training keeps that: one tensor for each map.
    """

    images: torch.Tensor
    labels: torch.Tensor | None
    keys: list[str]
    sizes: torch.Tensor
    targets: list[dict[str, Any]] | None = None
    padding_mask: torch.Tensor | None = None
    positive_map: torch.Tensor | None = None
    positive_map_eval: torch.Tensor | None = None
    answers: dict[str, Any] = field(default_factory=dict)
    class_maps: torch.Tensor | None = None
    features: list[torch.Tensor] | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        """For `images, truth = batch`, where the truth is the labels, the class maps or the targets."""
        yield self.images
        yield next((each for each in (self.labels, self.class_maps) if each is not None), self.targets)

    def part(self, position: int, count: int) -> "Batch":
        """The part at `position` when the batch is cut into `count` nearly equal ones. It shares this one's memory."""
        first, stop = len(self) * position // count, len(self) * (position + 1) // count

        def cut(name: str, value: Any) -> Any:
            if name == "answers":
                return {key: stacked[first:stop] for key, stacked in value.items()}
            if name == "features":
                return [each[first:stop] for each in value]
            if name in _JOINED_ROWS:
                rows = [len(target.get(_JOINED_ROWS[name], ())) for target in self.targets or ()]
                return value[sum(rows[:first]) : sum(rows[:stop])]
            return value[first:stop]

        return replace(self, **{name: cut(name, value) for name, value in self._values().items()})

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "Batch":
        """A batch with every tensor on `device`, however deeply it is nested. Only CUDA heeds `non_blocking`."""
        return map_tensors(self, lambda tensor: to_device(tensor, device) if non_blocking else tensor.to(device))

    def pin_memory(self) -> "Batch":
        """A batch with every tensor in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return map_tensors(self, lambda tensor: tensor.pin_memory())

    def _values(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}


def map_tensors(value: Any, change: Callable[[Any], Any], *, kinds: type | UnionType = torch.Tensor) -> Any:
    """`value` with each tensor, or each of `kinds`, changed, through any nest of batches, dicts, lists and tuples."""
    if isinstance(value, kinds):
        return change(value)
    within = partial(map_tensors, change=change, kinds=kinds)
    if isinstance(value, Batch):
        return replace(value, **within(value._values()))
    if isinstance(value, MutableMapping):
        # A copy keeps the type, such as a tokenizer's output or a defaultdict.
        changed = copy(value)
        for name, item in value.items():
            changed[name] = within(item)
        return changed
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(within, value))
    if type(value) in (list, tuple):
        return type(value)(map(within, value))
    return value
