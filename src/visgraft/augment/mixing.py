"""MixUp and CutMix on a finished batch. They are linear, so they may come after the scaling."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from visgraft.augment.backends.reference.upload import upload
from visgraft.augment.params import Mix
from visgraft.core.errors import PipelineError


def join_mixes(parts: Sequence[Sequence[Mix]]) -> list[Mix]:
    """The mixes of a batch, from those of its consecutive parts."""
    return [
        Mix(
            np.concatenate([mix.shares for mix in same]),
            np.concatenate([mix.boxes for mix in same]),
            same[0].num_classes,
        )
        for same in zip(*parts, strict=True)
    ]


def mix_images(images: Tensor, mixes: Sequence[Mix]) -> None:
    """Change NCHW `images` in place."""
    if mixes:
        (_mix_one_by_one if images.is_cpu else _mix_all_at_once)(images, mixes)


def _mix_all_at_once(images: Tensor, mixes: Sequence[Mix]) -> None:
    """On an accelerator, launches cost more than copies."""
    device, mixed = images.device, images.float()
    partners = mixed.roll(1, 0)
    rows, columns = torch.arange(images.shape[2], device=device)[:, None], torch.arange(images.shape[3], device=device)
    for mix in mixes:
        top, left, bottom, right = upload(mix.boxes[:, :, None, None], device, torch.int64).split(1, dim=1)
        pasted = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
        shares = upload(mix.shares[:, None, None, None], device, torch.float32)
        mixed = torch.where(pasted, partners, mixed.lerp(partners, shares))
    images.copy_(mixed.round() if images.dtype == torch.uint8 else mixed)


def _mix_one_by_one(images: Tensor, mixes: Sequence[Mix]) -> None:
    # Going backwards, each image's partner is still unchanged, except the first one's.
    last = images[-1].clone()
    for sample in reversed(range(len(images))):
        image, partner = images[sample], images[sample - 1] if sample else last
        for mix in mixes:
            top, left, bottom, right = mix.boxes[sample].tolist()
            share = float(mix.shares[sample])
            if share and image.dtype == torch.uint8:
                image.copy_(image.float().lerp(partner.float(), share).round())
            elif share:
                image.lerp_(partner, share)
            if bottom > top and right > left:
                image[:, top:bottom, left:right] = partner[:, top:bottom, left:right]


def mix_labels(labels: Tensor | None, mixes: Sequence[Mix], area: int, num_classes: int | None) -> Tensor:
    """float32 (count, classes): each class's share of each image. `labels` are class numbers, or rows.

    Rows, such as shares, tags or values, are mixed as they are.
    """
    if labels is None:
        raise PipelineError("MixUp and CutMix change the labels too. Call pipeline(images, labels=labels).")
    if labels.ndim == 1:
        classes = next((mix.num_classes for mix in mixes if mix.num_classes), num_classes)
        if classes is None:
            raise PipelineError("to make soft labels, MixUp and CutMix need the class count. Give them num_classes.")
        if labels.is_floating_point() or (labels.is_cpu and not 0 <= labels.min() <= labels.max() < classes):
            raise PipelineError(
                f"labels must be whole numbers from 0 to {classes - 1}, as num_classes says. "
                "Give values to predict as rows, of shape (count, targets)."
            )
        labels = F.one_hot(labels.long(), classes)
    labels = labels.float()
    partners = labels.roll(1, 0)
    for mix in mixes:
        shares = mix.shares + (mix.boxes[:, 2:] - mix.boxes[:, :2]).prod(axis=1) / area
        labels = labels.lerp(partners, upload(shares[:, None], labels.device, labels.dtype))
    return labels
