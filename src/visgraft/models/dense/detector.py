"""An anchor-free detector on any backbone: each point of one fine map gives a box, as in FCOS (Tian et al., 2019).

    scores, boxes = module(images)

These are final boxes, from the likeliest down. `scores` is (count, boxes, classes), with one class above 0 in a row,
or none in the rows that are left over. `boxes` is (count, boxes, 4): x1, y1, x2, y2 as shares of the image.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.core.devices import to_device
from visgraft.models.dense.box_loss import loss_sums
from visgraft.models.dense.edges import Edges
from visgraft.models.dense.neck import DenseModel, block
from visgraft.models.dense.suppression import Found, boxes_at, suppressed
from visgraft.models.dense.tiles import Size, joined_across_seams, tile_corners

Frame = tuple[int, int, int, int]

MOST_BOXES = 1000
_CANDIDATES, _BOXES_A_VIEW = 3000, 400
_VIEWS_AT_ONCE = 16
_JITTER = 0.05
_WIDTH, _STRIDE = 64, 8
# Nearly every point is background, and a head that starts so is spared large first gradients.
_FIRST_LOGIT, _FIRST_REACH, _LONGEST_REACH = -5.0, 1.0, 6.0


class DenseDetector(DenseModel):
    """With a `tile` size, a larger input is seen in tiles, and once more shrunk to a tile for its large objects."""

    has_no_object_class = False
    is_repeatable_on_cuda = True
    pad_size: Size | None = None

    def __init__(
        self, backbone: Any, classes: int, inputs: int, prefers_channels_last: bool, tile: Size | None = None
    ) -> None:
        super().__init__(backbone, inputs, _WIDTH, _STRIDE, prefers_channels_last)
        self.tile = tile
        self.tower = block(_WIDTH, _WIDTH)
        self.reach = nn.Conv2d(_WIDTH, 4, 1)
        self.edges = Edges(_WIDTH)
        self.head = nn.Conv2d(_WIDTH, classes, 1)
        for layer, bias in ((self.head, _FIRST_LOGIT), (self.reach, _FIRST_REACH)):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.constant_(layer.bias, bias)  # type: ignore[arg-type]

    def forward(
        self,
        images: Tensor,
        padding_mask: Tensor | None = None,
        targets: list[dict[str, Any]] | None = None,
        features: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, ...]:
        """With a `Batch`'s targets there is a third result, the loss.

        In training the first two are then each point's own scores and box, with their gradients.
        """
        if self.tile and images.shape[2:] != self.tile and not self.training:
            found, sums = self._in_tiles(images, self.tile, targets)
        else:
            found, sums = self._in_one_view(images, targets, features)
        if self.training and sums is not None:
            return found.scores, found.boxes, sums
        is_own = found.labels[..., None] == torch.arange(self.head.out_channels, device=images.device)
        return found.scores[..., None] * is_own, found.boxes, *([] if sums is None else [sums])

    def normalisers(self, image_count: int, box_count: int) -> tuple[float, float]:
        return (max(box_count, image_count, 1),) * 2

    def _in_one_view(
        self, images: Tensor, targets: list[dict[str, Any]] | None, features: Sequence[Tensor] | None = None
    ) -> tuple[Found, Tensor | None]:
        fine, (height, width) = self.tower(self.fine_map(images, features)), images.shape[2:]
        # In half precision a box would be off by whole pixels.
        with torch.autocast(images.device.type, enabled=False):
            fine = fine.float()
            logits, reach = (layer(fine).flatten(2).transpose(1, 2) for layer in (self.head, self.reach))
            rows, columns = ((torch.arange(side, device=fine.device) + 0.5) / side for side in fine.shape[2:])
            points = torch.stack(torch.meshgrid(columns * width, rows * height, indexing="xy"), dim=2).flatten(0, 1)
            reach = reach.clamp(max=_LONGEST_REACH).exp() * _STRIDE
            boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], dim=2)
            refined = partial(self._refined, self.edges.narrow(fine), (height, width))
            sums = None if targets is None else loss_sums(logits.contiguous(), boxes, points, targets, refined)
            scale = to_device(torch.tensor([width, height] * 2, dtype=boxes.dtype), boxes.device)
            if self.training and sums is not None:
                return Found(boxes / scale, logits.sigmoid(), logits[:, :0, 0].long()), sums
            found = suppressed(_candidates(logits, boxes / scale)).likeliest(_BOXES_A_VIEW)
            owners = torch.arange(images.shape[0], device=images.device)[:, None].expand_as(found.scores).flatten()
            final = refined(refined((found.boxes * scale).flatten(0, 1), owners), owners).view_as(found.boxes) / scale
            # Two boxes that were moved to the same edges are now one object.
            return suppressed(found._replace(boxes=_in_order(final.clamp(0, 1)))).likeliest(_BOXES_A_VIEW), sums

    def _refined(self, narrowed: Tensor, size: Size, boxes: Tensor, owners: Tensor) -> Tensor:
        if self.training:
            # On the training images the first boxes soon become better than on any others.
            boxes = boxes + torch.randn_like(boxes) * _JITTER * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        return self.edges(narrowed, boxes, owners, size)

    def _in_tiles(
        self, images: Tensor, tile: Size, targets: list[dict[str, Any]] | None
    ) -> tuple[Found, Tensor | None]:
        """A few views at a time, so that memory does not grow with their number. The loss is that of all views."""
        count, _, height, width = images.shape
        frames = [(left, top, left + tile[1], top + tile[0]) for top, left in tile_corners((height, width), tile)]
        frames.append((0, 0, width, height))
        # An exported graph would hold a copy of the model for each turn of this loop.
        at_once = len(frames) if torch.compiler.is_exporting() else 1 if images.is_cpu else _VIEWS_AT_ONCE
        parts, sums = [], []
        for some in (frames[first : first + at_once] for first in range(0, len(frames), at_once)):
            part, loss = self._in_one_view(
                torch.cat([_view_of(images, frame, tile) for frame in some]),
                [_cut_to(frame, tile, each) for frame in some for each in targets] if targets else None,
            )
            parts.append([each.unflatten(0, (len(some), count)).transpose(0, 1) for each in part])
            sums += [] if loss is None else [loss]
        boxes, scores, labels = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
        views = (boxes.new_tensor(frames) / boxes.new_tensor([width, height] * 2))[:, None]
        boxes = views[..., :2].repeat(1, 1, 2) + boxes * (views[..., 2:] - views[..., :2]).repeat(1, 1, 2)
        every = Found(*(each.flatten(1, 2) for each in (boxes, scores, labels)))
        own_views = every._replace(boxes=views.expand_as(boxes).flatten(1, 2)).likeliest(MOST_BOXES).boxes
        joined = joined_across_seams(every.likeliest(MOST_BOXES), own_views, (height, width), tile)
        return suppressed(joined).likeliest(MOST_BOXES), sum(sums[1:], sums[0]) if sums else None


def _candidates(logits: Tensor, boxes: Tensor) -> Found:
    """A point may offer its box for several classes."""
    scores, cells = logits.flatten(1).topk(min(_CANDIDATES, logits.shape[1] * logits.shape[2]), dim=1)
    return Found(boxes_at(boxes, cells // logits.shape[2]).clamp(0, 1), scores.sigmoid(), cells % logits.shape[2])


def _in_order(boxes: Tensor) -> Tensor:
    """The edges of a tiny box may have been moved past each other."""
    return torch.cat([boxes[..., :2].minimum(boxes[..., 2:]), boxes[..., :2].maximum(boxes[..., 2:])], dim=-1)


def _view_of(images: Tensor, frame: Frame, tile: Size) -> Tensor:
    pixels = images[:, :, frame[1] : frame[3], frame[0] : frame[2]]
    return pixels if pixels.shape[2:] == tile else F.interpolate(pixels, tile, mode="bilinear", antialias=True)


def _cut_to(frame: Frame, tile: Size, target: dict[str, Any]) -> dict[str, Any]:
    sides = frame[2] - frame[0], frame[3] - frame[1]
    corner, own, seen = target["boxes"].new_tensor([frame[:2] * 2, sides * 2, tile[::-1] * 2])
    boxes = ((target["boxes"] - corner) / own).clamp(0, 1) * seen
    is_shown = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    return {"boxes": boxes[is_shown], "labels": target["labels"][is_shown]}
