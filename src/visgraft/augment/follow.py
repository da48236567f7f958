"""Moves a sample's boxes, masks and caption as its pixels were moved."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from visgraft.augment.backends import Render
from visgraft.augment.captions import swap_left_right
from visgraft.augment.params import COLUMNS, LENGTH, OFFSET, SCALED, SIZE, START, Floats, Integers, Pass, Scaling
from visgraft.augment.steps import BILINEAR, FILL, MATRIX, Filter, Step
from visgraft.core.errors import DataError
from visgraft.core.sample import Sample, box_count

# A box that is thinner than this, in pixels, is a rounding error at the frame's edge.
_VANISHED = 1e-3
# A sliver has less than this share of its box left, or was cut to fewer than this many pixels across.
_LEAST_SHARE, _LEAST_SIDE = 0.1, 2.0


def follow(sample: Sample, passes: Sequence[Pass], render: Render, keep_slivers: bool) -> Sample:
    """`sample` with its boxes, masks and caption changed as `passes` change their one image. Vanished boxes go."""
    if sum(bool(one_pass.flips[0, COLUMNS]) for one_pass in passes) % 2:
        sample = swap_left_right(sample)
    if sample.boxes is None:
        return sample
    corners = np.asarray(sample.boxes, np.float64).reshape(box_count(sample), 2, 2)
    shares = np.ones((len(corners), 2))
    for one_pass in passes:
        corners = _move_boxes(corners, one_pass, shares)
    spans = corners[:, 1] - corners[:, 0]
    kept = (spans > _VANISHED).all(axis=1)
    if not keep_slivers:
        kept &= (shares.prod(axis=1) >= _LEAST_SHARE) & ((shares > 0.99) | (spans >= _LEAST_SIDE)).all(axis=1)
    sample = replace(sample, boxes=corners.reshape(-1, 4).astype(np.float32)).keep_boxes(kept)
    return sample if sample.masks is None else replace(sample, masks=_move_masks(sample, passes, render))


def _move_boxes(corners: Floats, one_pass: Pass, shares: Floats) -> Floats:
    """`corners` is (boxes, 2, 2): the smallest (x, y) and the largest. They are clipped at every cut."""
    window = one_pass.windows[0, ::-1].T
    size = window[SIZE]
    corners = _cut(corners - window[START], window[LENGTH], shares) * (window[SCALED] / window[LENGTH])
    corners = _cut(corners - window[OFFSET], size, shares)
    corners = np.where(one_pass.flips[0, ::-1], size - corners[:, ::-1], corners)
    for arguments in one_pass.arguments[0, one_pass.steps[0] == Step.WARP]:
        back = arguments[MATRIX : MATRIX + 6].reshape(2, 3)
        forth = np.linalg.inv(back[:, :2])
        # The matrix starts from a pixel's index, which lies half a pixel before its centre.
        centres = (corners.mean(axis=1) - back[:, 2]) @ forth.T + 0.5
        spans = corners[:, 1] - corners[:, 0]
        halves = spans @ np.abs(forth).T / 2 * (spans > _VANISHED).all(axis=1, keepdims=True)
        corners = _cut(np.stack([centres - halves, centres + halves], axis=1), size, shares)
    return corners


def _cut(corners: Floats, frame: Integers, shares: Floats) -> Floats:
    """Clip to the frame, and multiply `shares` by what is left of each side. A side that fills the frame is whole."""
    clipped = corners.clip(0, frame)
    shares *= (clipped[:, 1] - clipped[:, 0]) / (corners[:, 1] - corners[:, 0]).clip(_VANISHED, frame)
    return clipped


def _move_masks(sample: Sample, passes: Sequence[Pass], render: Render) -> np.ndarray:
    masks = np.asarray(sample.masks, bool)
    if masks.shape[1:] != sample.image.shape[:2]:
        raise DataError(
            f"the masks of {sample.key} have the shape {masks.shape}, but its image is {sample.image.shape[:2]}. "
            "Give one mask of the image's size for each box."
        )
    out = torch.empty(len(masks), 1, *passes[-1].sizes[0].tolist(), dtype=torch.uint8)
    if len(masks):
        geometry = []
        for one_pass in passes:
            each = one_pass.select(np.zeros(len(masks), np.int64))
            each.steps[each.steps != Step.WARP] = Step.NONE
            each.arguments[:, :, BILINEAR] = each.arguments[:, :, FILL] = 0
            geometry.append(replace(each, filter=Filter.NEAREST_EXACT))
        render(list(masks.view(np.uint8)[..., None]), geometry, Scaling(), out)
    return out[:, 0].numpy().view(bool)
