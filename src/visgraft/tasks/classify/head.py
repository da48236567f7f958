"""A head for classes: ridge regression, scaled into log odds by what it says of images that it has not seen."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from visgraft.core.console import progress
from visgraft.tasks.linear_head import FittedHead
from visgraft.tasks.ridge import COLUMNS_AT_ONCE, Ridge

# Among a few images, leaving one out only misleads, and the choice would fall on a head that ignores its input.
_STRONGEST_PENALTY, _LEAST_SLOPE = 3.0, 4.0
# The scaling looks at this many scores at the most, and at each as often as this.
_MOST_SCORES, _ITERATIONS = 20_000_000, 30


def fit_classes(ridge: Ridge, labels: Tensor, classes: int, weights: Tensor | None, smoothing: float) -> FittedHead:
    """`weights` are those of the classes in the loss, and `smoothing` is its label smoothing."""
    counts = labels.bincount(minlength=classes)
    commonest = counts.argsort(descending=True, stable=True)[:COLUMNS_AT_ONCE]
    penalty = min(ridge.best_penalty((labels[:, None] == commonest).float()), _STRONGEST_PENALTY)
    # Ridge regression shrinks a class's scores with its count, so that a rare one would hardly ever win.
    heights = (counts.max() / counts.clamp(min=1)).sqrt()
    scores = torch.empty(len(labels), classes, device=labels.device)
    solved = []
    with progress("Fitting the head", classes) as advance:
        for some in torch.arange(classes, device=labels.device).split(COLUMNS_AT_ONCE):
            targets = (labels[:, None] == some) * heights[some]
            solved.append(ridge.solve(targets, penalty))
            scores[:, some] = ridge.left_out(targets, penalty).float()
            advance(len(some))
    weight, bias = (torch.cat(each) for each in zip(*solved, strict=True))

    # A class of one group is unknown to the fit that leaves it out, so its images tell nothing about the scale.
    pairs = np.unique(np.stack([labels.cpu().numpy(), ridge.groups]), axis=1)
    has_several = torch.as_tensor(np.bincount(pairs[0], minlength=classes) > 1, device=labels.device)
    telling = has_several[labels].nonzero()[:, 0]
    stride = max(1, -(-len(telling) * classes // _MOST_SCORES))
    rows = telling[::stride]
    slope, offsets = _scaling(scores[rows], labels[rows], smoothing, ridge.has_intercept and stride == 1)
    if weights is not None and ridge.has_intercept:
        offsets = offsets + weights.to(offsets).log()
    return FittedHead(weight * slope, bias * slope + offsets, scores.mul_(slope).add_(offsets))


def with_new_rows(
    fitted: FittedHead, known: FittedHead, is_known: Tensor, labels: Tensor, weights: Tensor | None
) -> FittedHead:
    """Under a softmax only differences count. So a new row keeps its lead over the mean of the known classes, at the
    slope and with the offset that suit the known rows. `known.left_out` has their scores.
    """

    def joined(own: Tensor, earlier: Tensor, slope: Tensor, offsets: Tensor | float) -> Tensor:
        lead = own - own[..., is_known].mean(dim=-1, keepdim=True)
        return torch.where(
            is_known, earlier, earlier[..., is_known].mean(dim=-1, keepdim=True) + slope * lead + offsets
        )

    steepness, offsets = torch.zeros((), requires_grad=True), torch.zeros(len(is_known), requires_grad=True)
    solver = torch.optim.LBFGS([steepness, offsets], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")
    each = torch.ones(len(labels)) if weights is None else weights.cpu()[labels]

    def loss() -> Tensor:
        solver.zero_grad()
        odds = joined(fitted.left_out.float(), known.left_out, steepness.exp(), offsets)
        total = F.cross_entropy(odds, labels, reduction="none") @ each + steepness**2 + offsets.square().sum() / 2
        mean = total / len(labels)
        mean.backward()
        return mean

    with torch.enable_grad():
        solver.step(loss)
    slope = steepness.detach().exp()
    weight = joined(fitted.weight.T, known.weight.T, slope, 0.0).T
    return replace(fitted, weight=weight, bias=joined(fitted.bias, known.bias, slope, offsets.detach()))


def _scaling(scores: Tensor, labels: Tensor, smoothing: float, has_offsets: bool) -> tuple[Tensor, Tensor]:
    """One slope, and an offset for each class."""
    steepness, offsets = scores.new_zeros((), requires_grad=True), scores.new_zeros(scores.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS([steepness, offsets], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")
    # No count of images shows that a head never errs, so the slope stays finite.
    smoothing = max(smoothing, 1 / (len(labels) + 2))

    def slope() -> Tensor:
        return _LEAST_SLOPE * (1 + F.softplus(steepness))

    def loss() -> Tensor:
        solver.zero_grad()
        odds = scores * slope() + offsets * has_offsets
        total = F.cross_entropy(odds, labels, reduction="sum", label_smoothing=smoothing) + offsets.square().sum() / 2
        mean = total / len(labels)
        mean.backward()
        return mean

    if len(labels):
        with torch.enable_grad():
            solver.step(loss)
    return slope().detach(), offsets.detach()
