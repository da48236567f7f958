"""A detector's class head for other classes, started from what the old head knows."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from visgraft.core.errors import WeightsError

# One row a class, and perhaps a last one for "no object". RT-DETR and D-FINE have several such layers.
_CLASS_LAYER = re.compile(r"(^|\.)(class_labels_classifier|class_embed|enc_score_head|denoising_class_embed)\.")
# COCO's numbering has gaps, whose rows have only ever learnt to say no.
_GAP = "N/A"


def class_tensors(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that have a row for each class."""
    names = [name for name in tensors if _CLASS_LAYER.search(name)]
    # YOLOS' head has hidden layers, of which only the last gives classes.
    return [name for name in names if ".layers." not in name or ".layers.2." in name]


def matching_rows(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    """For each new class, the old class of the same name."""
    rows = {name.casefold(): row for row, name in enumerate(old)} | {name: row for row, name in enumerate(old)}
    return [rows.get(name, rows.get(name.casefold())) for name in new]


def with_new_classes(
    tensors: Mapping[str, Tensor], rows: Sequence[int | None], old: Sequence[str] | None, *, no_object: bool
) -> dict[str, Tensor]:
    """`tensors` with a head whose classes take the old `rows`. None takes the mean of all old classes.

    A random head would throw away what the detector knows best, which is whether a query holds an object at all.
    """
    changed = dict(tensors)
    for name in class_tensors(tensors):
        tensor = tensors[name]
        count = len(tensor) - (no_object or "denoising" in name)
        if beyond := [row for row in rows if row is not None and row >= count]:
            raise WeightsError(f"keep_classes names row {beyond[0]}, but the head has {count} classes, counted from 0.")
        real = [row for row in range(count) if old is None or len(old) != count or old[row] != _GAP]
        # In float64 the order of the sum, which differs between machines, does not show.
        mean = tensor[real].double().mean(dim=0).to(tensor.dtype)
        changed[name] = torch.stack([*(mean if row is None else tensor[row] for row in rows), *tensor[count:]])
    return changed
