"""The loss of a dense detector, with the task-aligned assignment of TOOD (Feng et al., 2021)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

_POINTS_A_BOX = 10
_OVERLAP_POWER = 6
_BOX_WEIGHT = 4.0
_FLATTER = 1.0
_TINY = 1e-12


def loss_sums(logits: Tensor, boxes: Tensor, points: Tensor, targets: Sequence[Mapping[str, Any]]) -> Tensor:
    """The sums over classes and over boxes. Nothing here waits for the device.

    `logits` is (images, points, classes), `boxes` (images, points, 4) and `points` (points, 2), in pixels.
    """
    wanted, found, truth, weights = torch.zeros_like(logits), [boxes[0, :0]], [boxes[0, :0].detach()], [points[:0, 0]]
    for position, target in enumerate(targets):
        if len(target["labels"]):
            taken, quality = _assign(logits[position], boxes[position], points, target["boxes"], target["labels"])
            cells = taken * logits.shape[2] + target["labels"][:, None]
            wanted[position].view(-1).scatter_reduce_(0, cells.flatten(), quality.flatten(), "amax")
            found.append(boxes[position].index_select(0, taken.flatten()))
            truth.append(target["boxes"].repeat_interleave(taken.shape[1], dim=0))
            weights.append(quality.flatten())
    over_boxes = giou_loss(torch.cat(found), torch.cat(truth)) @ torch.cat(weights)
    return torch.stack([F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum"), _BOX_WEIGHT * over_boxes])


def giou_loss(found: Tensor, truth: Tensor) -> Tensor:
    """torchvision's indexes with a mask, which waits for the device."""
    inner, outer = torch.minimum(found, truth), torch.maximum(found, truth)
    sides = (
        inner[:, 2:] - outer[:, :2],
        outer[:, 2:] - inner[:, :2],
        *(each[:, 2:] - each[:, :2] for each in (found, truth)),
    )
    shared, hull, first, second = (each[:, 0].clamp(min=0) * each[:, 1].clamp(min=0) + _TINY for each in sides)
    union = first + second - shared
    return 2 - shared / union - union / hull


@torch.no_grad()
def _assign(logits: Tensor, found: Tensor, points: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each box, the points inside it that already score and overlap best, and the score that each should give."""
    x, y = points.T
    is_inside = (x > boxes[:, :1]) & (y > boxes[:, 1:2]) & (x < boxes[:, 2:3]) & (y < boxes[:, 3:])
    # A box may be so small that it holds no point.
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    nearest = ((x - centres[:, :1]).abs() + (y - centres[:, 1:]).abs()).argmin(dim=1, keepdim=True)
    is_inside |= torch.arange(len(points), device=points.device) == nearest
    overlaps = box_iou(boxes, found)
    fitness = (logits.T[labels].sigmoid().sqrt() * overlaps**_OVERLAP_POWER + _TINY) * is_inside
    fitness, taken = fitness.topk(min(_POINTS_A_BOX, len(points)), dim=1)
    overlaps = overlaps.gather(1, taken) * (fitness > 0)
    # A point that several boxes want goes to the one that it overlaps most.
    claims = overlaps.new_zeros(len(points)).scatter_reduce_(0, taken.flatten(), overlaps.flatten(), "amax")
    is_owned = overlaps >= claims[taken]
    # The floor lets a box be learnt that nothing overlaps yet.
    return taken, (fitness / fitness[:, :1]) ** _FLATTER * overlaps[:, :1].clamp(min=0.2) * is_owned
