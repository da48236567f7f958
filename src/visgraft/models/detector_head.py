"""A detector's class head for other classes, started from what the old head knows."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torchvision.ops import box_iou

from visgraft.core.errors import WeightsError

# One row a class, and perhaps a last one for "no object". RT-DETR and D-FINE have several such layers.
_CLASS_LAYER = re.compile(r"(^|\.)(class_labels_classifier|class_embed|enc_score_head|denoising_class_embed)\.")
_WORTH_OF_SURENESS, _LEAST_OVERLAP = 0.3, 0.4


class Detector(Protocol):
    """All that is asked of a model that finds boxes.

    Attributes:
        has_no_object_class: Its classes share a softmax with one for "no object". Otherwise each has a sigmoid.
        is_repeatable_on_cuda: It can train there with deterministic kernels alone.
        pad_size: Set it to the preprocessing's, and the model pads its images so.
    """

    has_no_object_class: bool
    is_repeatable_on_cuda: bool
    pad_size: tuple[int, int] | None

    def __call__(
        self, images: Tensor, padding_mask: Tensor | None = None, targets: list[dict[str, Any]] | None = None
    ) -> tuple[Tensor, ...]:
        """Scores and boxes, and with `targets` also the two sums of the loss.

        One that has `encode(images)` also takes what that gave, as `features`, and its head can train from a cache.
        """

    def normalisers(self, image_count: int, box_count: int) -> tuple[float, float]:
        """What each of those sums is divided by."""


def class_tensors(all_names: Iterable[str]) -> list[str]:
    """The names of the tensors that have a row for each class."""
    names = [name for name in all_names if _CLASS_LAYER.search(name)]
    # YOLOS' head has hidden layers, of which only the last gives classes.
    return [name for name in names if ".layers." not in name or ".layers.2." in name]


def kept_rows(old: Sequence[str], new: Sequence[str], chosen: Sequence[int] | None = None) -> list[int | None]:
    """For each new class, the row that the user has `chosen`, or else that of the old class of the same name."""
    if chosen and len(chosen) != len(new):
        raise WeightsError(
            f"keep_classes names {len(chosen)} rows, but the data has {len(new)} classes. Give one each."
        )
    if chosen:
        return list(chosen)
    rows = {name.casefold(): row for row, name in enumerate(old)} | {name: row for row, name in enumerate(old)}
    return [rows.get(name, rows.get(name.casefold())) for name in new]


def note_on(rows: Sequence[int | None]) -> str:
    return f"The class head is new; {len(rows) - rows.count(None)} of its {len(rows)} classes keep an old row."


def with_new_classes(
    tensors: Mapping[str, Tensor], names: Iterable[str], rows: Sequence[int | None], *, no_object: bool = False
) -> dict[str, Tensor]:
    """`tensors` with a head, in those `names`, whose classes take the old `rows`; None is a new class.

    A random head would begin with large gradients that spoil the layers below it. Under a softmax, the new classes
    together start level with "no object" for every query. Under sigmoids, they start as the mean of the old ones.
    """
    changed = dict(tensors)
    for name in names:
        tensor = tensors[name]
        count = len(tensor) - (no_object or "denoising" in name)
        if wrong := [row for row in rows if row is not None and row >= count]:
            raise WeightsError(f"keep_classes names row {wrong[0]}, but the head has {count} classes, counted from 0.")
        if no_object:
            start = tensor[-1] - math.log(rows.count(None) or 1) if tensor.ndim == 1 else tensor[-1]
        else:
            # In float64 the order of the sum, which differs between machines, does not show.
            start = tensor[:count].double().mean(dim=0).to(tensor.dtype)
        changed[name] = torch.stack([*(start if row is None else tensor[row] for row in rows), *tensor[count:]])
    return changed


def class_loss(logits: Tensor, boxes: Tensor, targets: Sequence[Mapping[str, Any]], no_object_weight: float) -> Tensor:
    """The summed loss of a softmax head over queries whose `boxes`, in pixels, stay as they are.

    Each true box goes to the query that overlaps it and is already surest, if that overlap would count as a hit.
    """
    logs = logits.log_softmax(dim=2)
    wanted = torch.zeros_like(logs)
    for position, target in enumerate(targets):
        if len(labels := target["labels"]):
            overlaps = box_iou(target["boxes"], boxes[position])
            sureness = 1 - logs[position, :, -1].detach().exp()
            chosen = (overlaps + _WORTH_OF_SURENESS * sureness).argmax(dim=1)
            is_hit = overlaps.gather(1, chosen[:, None])[:, 0] >= _LEAST_OVERLAP
            wanted[position].view(-1).scatter_reduce_(0, chosen * logs.shape[2] + labels, is_hit.float(), "amax")
    wanted[..., -1] = no_object_weight * (wanted.sum(dim=2) == 0)
    return -(wanted * logs).sum()
