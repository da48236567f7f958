"""Ops that join each image of a batch with those before it, and its targets likewise."""

from functools import cache

import numpy as np

from visgraft.augment.ops.base import Draws, Op, within
from visgraft.augment.ops.options import count, number, probability
from visgraft.augment.params import Floats, Params


class _Mixing(Op):
    def __init__(self, alpha: float = 1.0, p: float = 1.0, *, num_classes: int | None = None) -> None:
        name = type(self).__name__
        self.alpha = number(f"{name}'s alpha", alpha, 1e-2, 1e3)
        self.p = probability(self, p)
        self.num_classes = None if num_classes is None else count(f"{name}'s num_classes", num_classes, 1, 10**7)

    def _shares(self, draws: Draws) -> Floats:
        """The partner's share: from Beta(alpha, alpha) with probability `p`, and else 0."""
        numbers = draws.uniform(2)
        return np.interp(numbers[:, 0], *_beta_quantiles(self.alpha)) * (numbers[:, 1] < self.p)


class MixUp(_Mixing):
    """With probability `p`, blend with a share drawn from Beta(alpha, alpha). A Loader knows `num_classes` itself."""

    def write(self, params: Params, draws: Draws) -> None:
        params.add_mix(self._shares(draws), np.zeros((len(params.sizes), 4), np.int64), self.num_classes)


class CutMix(_Mixing):
    """With probability `p`, paste in a box whose share of the area is drawn from Beta(alpha, alpha), then clipped."""

    def write(self, params: Params, draws: Draws) -> None:
        halves = (np.sqrt(self._shares(draws))[:, None] * params.sizes / 2).astype(np.int64)
        centres = (draws.child("centre").uniform(2) * params.sizes).astype(np.int64)
        boxes = np.concatenate([(centres - halves).clip(0), np.minimum(centres + halves, params.sizes)], axis=1)
        params.add_mix(np.zeros(len(boxes)), boxes, self.num_classes)


class Mosaic(Op):
    """With probability `p`, fill the frame with a corner of the image and of each of the three before it in the batch.

    The pieces keep their scale, and meet in the middle half of each side. Boxes, masks and class maps come with them.
    A batch of fewer than four begins again at its end, so its images give several pieces.
    """

    def __init__(self, p: float = 1.0, *, num_classes: int | None = None) -> None:
        self.p = probability(self, p)
        self.num_classes = None if num_classes is None else count("Mosaic's num_classes", num_classes, 1, 10**7)

    def write(self, params: Params, draws: Draws) -> None:
        numbers, sizes = draws.uniform(11), params.sizes[:, None]
        centres = np.ceil(within((0.25, 0.75), numbers[:, None, 1:3]) * sizes).astype(np.int64)
        is_far = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)
        lengths = np.where(is_far, sizes - centres, centres)
        # Corners show every pixel equally often, where windows at random places would favour the middle.
        sources = (sizes - lengths) * (numbers[:, 3:].reshape(-1, 4, 2) < 0.5)
        with params.only(numbers[:, 0] < self.p):
            params.add_mosaic(np.stack([sources, lengths, centres * is_far], axis=2), self.num_classes)


@cache
def _beta_quantiles(alpha: float) -> tuple[Floats, Floats]:
    """A table of the distribution, so that one keyed number gives one draw. Over logits its density is smooth."""
    logits = np.linspace(-1, 1, 8193) * (16 / alpha + 8 / np.sqrt(alpha))
    density = np.exp(-alpha * (np.logaddexp(0, logits) + np.logaddexp(0, -logits) - np.log(4)))
    return (density.cumsum() - density / 2) / density.sum(), np.exp(-np.logaddexp(0, -logits))
