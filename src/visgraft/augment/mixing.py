"""Mosaic, MixUp and CutMix on a finished batch. They are linear, so they may come after the scaling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from visgraft.augment.backends.reference.upload import upload
from visgraft.augment.params import Integers, Mix, Params
from visgraft.core.errors import PipelineError


@dataclass(frozen=True)
class Mixing:
    """What has to wait for the whole batch. The fields are those of `Params`."""

    mixing_ops: list[str]
    mosaic: Integers | None
    mixes: list[Mix]
    num_classes: int | None

    @classmethod
    def of(cls, *parts: Params) -> Self:
        """From the draws of a batch's consecutive parts."""
        mosaics = [part.mosaic for part in parts if part.mosaic is not None]
        mixes = [
            Mix(np.concatenate([mix.shares for mix in same]), np.concatenate([mix.boxes for mix in same]))
            for same in zip(*(part.mixes for part in parts), strict=True)
        ]
        return cls(parts[0].mixing_ops, np.concatenate(mosaics) if mosaics else None, mixes, parts[0].num_classes)

    def require_fit(self, *, has_boxes: bool, has_maps: bool, is_padded: bool) -> None:
        """Raise unless such targets can be mixed so. `is_padded` says that images may not fill their batch."""
        for op in self.mixing_ops:
            if is_padded:
                raise PipelineError(
                    f"{op} needs images of one size, not a padded batch. Leave it out, or give every image one size "
                    "before it, as Resize((height, width)) does, and do not pad."
                )
            if has_boxes and op != "Mosaic":
                raise PipelineError(f"{op} cannot mix images that have boxes. Use Mosaic, or leave it out.")
            if has_maps and op == "MixUp":
                raise PipelineError("MixUp would give a pixel two classes, and a class map holds one. Use CutMix.")

    def apply(self, images: Tensor) -> None:
        """Change NCHW `images` in place. Class maps go the same way, with one channel."""
        if self.mosaic is not None:
            _lay_mosaic(images, self.mosaic)
        if self.mixes:
            (_mix_one_by_one if images.is_cpu else _mix_all_at_once)(images, self.mixes)

    def labels(self, labels: Tensor | None, area: int, num_classes: int | None = None) -> Tensor | None:
        """float32 (count, classes): each class's share of each image. `labels` are class numbers, or rows.

        Rows, such as shares, tags or values, are mixed as they are.
        """
        if not self.mixing_ops or (labels is None and not self.mixes):
            return labels
        if labels is None:
            raise PipelineError("MixUp and CutMix change the labels too. Call pipeline(images, labels=labels).")
        rows = self._as_rows(labels, self.num_classes or num_classes)
        if self.mosaic is not None:
            pieces = upload(self.mosaic[:, :, 1].prod(axis=2) / area, rows.device, rows.dtype)
            rows = torch.stack([rows.roll(back, 0) * pieces[:, back, None] for back in range(4)]).sum(dim=0)
        partners = rows.roll(1, 0)
        for mix in self.mixes:
            shares = mix.shares + (mix.boxes[:, 2:] - mix.boxes[:, :2]).prod(axis=1) / area
            rows = rows.lerp(partners, upload(shares[:, None], rows.device, rows.dtype))
        return rows

    def _as_rows(self, labels: Tensor, classes: int | None) -> Tensor:
        if labels.ndim != 1:
            return labels.float()
        if classes is None:
            raise PipelineError(f"to make soft labels, {self.mixing_ops[0]} needs the class count. Give num_classes.")
        if labels.is_floating_point() or (labels.is_cpu and not 0 <= labels.min() <= labels.max() < classes):
            raise PipelineError(
                f"labels must be whole numbers from 0 to {classes - 1}, as num_classes says. "
                "Give values to predict as rows, of shape (count, targets)."
            )
        return F.one_hot(labels.long(), classes).float()


def pieces_of(mosaic: Integers) -> Iterator[tuple[int, int, Integers]]:
    """For each piece that is not empty: the position of its mosaic, that of the image it shows, and its numbers."""
    for position, back in np.argwhere(mosaic[:, :, 1].all(axis=2)).tolist():
        yield position, (position - back) % len(mosaic), mosaic[position, back]


def _lay_mosaic(images: Tensor, mosaic: Integers) -> None:
    copies = []
    for position, partner, piece in pieces_of(mosaic):
        (top, left), (height, width), (row, column) = piece.tolist()
        if (partner, top, left) != (position, row, column):
            shown = images[partner, :, top : top + height, left : left + width].clone()
            copies.append((images[position, :, row : row + height, column : column + width], shown))
    for place, shown in copies:
        place.copy_(shown)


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
