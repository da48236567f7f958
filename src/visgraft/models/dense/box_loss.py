"""The loss of a dense detector, with the task-aligned assignment of TOOD (Feng et al., 2021)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

_POINTS_A_BOX = 10
_OVERLAP_POWER = 6
_BOX_WEIGHT = 4.0
# The box of every so many of those points gets the second look, and that loss has this weight.
_LOOKED_AT_EVERY, _SECOND_WEIGHT = 4, 12.0
_TINY = 1e-12


def loss_sums(
    logits: Tensor,
    boxes: Tensor,
    points: Tensor,
    targets: Sequence[Mapping[str, Any]],
    refined: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """The sums over classes and over boxes. Nothing here waits for the device.

    `logits` is (images, points, classes), `boxes` (images, points, 4) and `points` (points, 2), in pixels.
    `refined` takes boxes and the numbers of their images.
    """
    wanted, most = torch.zeros_like(logits), min(_POINTS_A_BOX, len(points))
    places, qualities = [points.new_zeros(0, most, dtype=torch.int64)], [points.new_zeros(0, most)]
    for position, target in enumerate(targets):
        if len(target["labels"]):
            taken, quality = _assign(logits[position], boxes[position], points, target["boxes"], target["labels"])
            cells = taken * logits.shape[2] + target["labels"][:, None]
            wanted[position].view(-1).scatter_reduce_(0, cells.flatten(), quality.flatten(), "amax")
            places.append(taken + position * len(points))
            qualities.append(quality)
    taken, quality = torch.cat(places), torch.cat(qualities)
    found = boxes.flatten(0, 1).index_select(0, taken.flatten()).view(-1, most, 4)
    truth = torch.cat([target["boxes"] for target in targets])[:, None]
    some, their_taken, their_quality = (each[:, ::_LOOKED_AT_EVERY] for each in (found.detach(), taken, quality))
    again = refined(some.flatten(0, 1), their_taken.flatten() // len(points)).view(some.shape)
    first, second = (giou_loss(found, truth) * quality).sum(), (giou_loss(again, truth) * their_quality).sum()
    over_classes = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
    return torch.stack([over_classes, _BOX_WEIGHT * first + _SECOND_WEIGHT * second])


def giou_loss(found: Tensor, truth: Tensor) -> Tensor:
    """torchvision's indexes with a mask, which waits for the device."""
    inner, outer = torch.minimum(found, truth), torch.maximum(found, truth)
    frames = (outer, inner), (inner, outer), (found, found), (truth, truth)
    sides = ((far[..., 2:] - near[..., :2]).clamp(min=0) for near, far in frames)
    shared, hull, first, second = (each[..., 0] * each[..., 1] + _TINY for each in sides)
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
    return taken, (fitness / fitness[:, :1]).sqrt() * overlaps[:, :1].clamp(min=0.2) * is_owned
