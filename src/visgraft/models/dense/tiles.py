"""Overlapping tiles of a large input, and one list of boxes from what each of them shows."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from visgraft.core.errors import ModelError
from visgraft.models.dense.suppression import Found

Size = tuple[int, int]

MOST_TILES = 256
_OVERLAP = 0.15
# A box that ends within this share of a tile's inner edge, or this many pixels, may go on in the next.
_NEAR_A_SEAM, _NEAR_PIXELS = 0.02, 2
# Two views show one object if their boxes agree this well where both can see, and neither is far less sure.
_SAME_OBJECT, _AS_SURE = 0.5, 0.3


def tile_corners(size: Size, tile: Size) -> list[Size]:
    """The top and left of each tile."""

    def along(whole: int, side: int) -> list[int]:
        steps = math.ceil((whole - side) / (side * (1 - _OVERLAP)))
        return [(whole - side) * step // max(steps, 1) for step in range(steps + 1)]

    if size[0] < tile[0] or size[1] < tile[1]:
        raise ModelError(f"an input of {size[0]}x{size[1]} is smaller than a tile of {tile[0]}x{tile[1]}. Enlarge it.")
    tops, lefts = map(along, size, tile)
    if len(tops) * len(lefts) > MOST_TILES:
        raise ModelError(
            f"an input of {size[0]}x{size[1]} makes {len(tops) * len(lefts)} tiles of {tile[0]}x{tile[1]}, "
            f"and the limit is {MOST_TILES}. Use a smaller image_size or a larger tile_size."
        )
    return [(top, left) for top in tops for left in lefts]


def _least_overlap(size: Size, tile: Size) -> list[float]:
    """Of neighbouring tiles, across and down, in shares of the input."""
    starts = (sorted(set(each)) for each in zip(*tile_corners(size, tile), strict=True))
    steps = (max((after - before for before, after in pairwise(each)), default=0) for each in starts)
    return [(side - step) / whole for whole, side, step in zip(size, tile, steps, strict=True)][::-1]


def joined_across_seams(found: Found, views: Tensor, size: Size, tile: Size) -> Found:
    """A box that its tile cuts off grows to hold the object's other pieces, which makes them all alike.

    `views` has, for each box, the frame of the tile that found it.
    """
    near = [max(side * _NEAR_A_SEAM, _NEAR_PIXELS) / whole for side, whole in zip(tile, size, strict=True)]
    margins, overlaps = views.new_tensor([near[::-1] * 2, _least_overlap(size, tile) * 2])
    at_a_seam = ((found.boxes - views).abs() < margins) & (views > 0) & (views < 1)
    # The next tile sees all of such a piece, clear of its own edge, and more of its object.
    is_thin = (found.boxes.roll(2, dims=2) - views).abs() < overlaps - margins
    found = found._replace(scores=found.scores * ~(at_a_seam & is_thin).any(dim=2))
    is_cut = at_a_seam.any(dim=2)
    own, others = _within(found.boxes[:, :, None], views[:, None]), _within(found.boxes[:, None], views[:, :, None])
    shared = _area(_within(own, others))
    is_piece = (
        (shared > _SAME_OBJECT * (_area(own) + _area(others) - shared))
        & is_cut[:, :, None]
        & (views[:, :, None] != views[:, None]).any(dim=3)
        & (found.labels[:, :, None] == found.labels[:, None])
        & (found.scores[:, None] > _AS_SURE * found.scores[:, :, None])
    )[..., None]
    boxes = found.boxes
    # Each round reaches one tile further.
    for _ in range(3):
        pieces = torch.where(is_piece, boxes[:, None], boxes[:, :, None])
        boxes = torch.cat([pieces[..., :2].amin(dim=2), pieces[..., 2:].amax(dim=2)], dim=2)
    return found._replace(boxes=boxes)


def _within(boxes: Tensor, frames: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2].maximum(frames[..., :2]), boxes[..., 2:].minimum(frames[..., 2:])], dim=-1)


def _area(boxes: Tensor) -> Tensor:
    sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)
    return sides[..., 0] * sides[..., 1]
