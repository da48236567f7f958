"""Comparing BatchNorm's stored means with what reaches it on real images.

Images of another kind shift the means, but keep their order across channels. A norm behind the wrong layer does not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from visgraft.weights.matching.refusal import LOAD_ANYWAY, Refusal
from visgraft.weights.tracing.tracer import Call, Observer
from visgraft.weights.verify.trial import Trial

# With fewer channels, a correlation is too much a matter of chance.
_FEWEST_CHANNELS = 24
# Set between what right and wrong loads of pretrained ResNets give: see docs/weights.md.
_FITS, _UNRELATED = 0.3, 0.15
_FAR_IN_VARIANCES = 2.0
# The statistics may never have been measured, so some must fit before one that does not means anything.
_FEWEST_THAT_FIT = 2


@dataclass
class _Norm:
    mean: Tensor
    deviation: Tensor
    seen: list[Tensor]


class _Means(Observer):
    def __init__(self) -> None:
        self.norms: dict[str, _Norm] = {}

    def __call__(self, call: Call, function: Callable[..., Any]) -> Any:
        mean, variance = call.args[1:3] if call.name == "batch_norm" and len(call.args) > 2 else (None, None)
        if call.weights and mean is not None and variance is not None and len(mean) >= _FEWEST_CHANNELS:
            norm = self.norms.setdefault(call.weights[0], _Norm(mean, (variance + 1e-5).sqrt(), []))
            norm.seen.append(call.input.transpose(0, 1).flatten(1).mean(1))
        return function(*call.args, **call.kwargs)


def compare(trial: Trial, images: Tensor, new: frozenset[str]) -> int:
    """How many norms fit, or 0 if that cannot be told of them all. Raises `Refusal` if one plainly does not.

    `new` are the tensors that stay as initialised.
    """
    means = _Means()
    for image in images:
        flow = trial.run(image[None], means)[1].flow
    untrained = [flow[name] for name in new if name in flow]
    norms = [name for name in means.norms if name not in new and not any(use.precedes(flow[name]) for use in untrained)]
    for place, name in enumerate(norms):
        norm = means.norms[name]
        stored, seen = norm.mean / norm.deviation, torch.stack(norm.seen).mean(0) / norm.deviation
        correlation = torch.corrcoef(torch.stack([stored.argsort().argsort(), seen.argsort().argsort()]))[0, 1]
        is_far = (stored - seen).square().mean() > _FAR_IN_VARIANCES
        # The first norm's means follow the images' own colours, so it only has to be near.
        if stored.any() and (correlation >= _FITS or (place == 0 and not is_far)):
            continue
        if stored.any() and place >= _FEWEST_THAT_FIT and correlation < _UNRELATED and is_far:
            raise Refusal(
                f"on your images the {place} BatchNorm layers before {name.rpartition('.')[0]} get what their stored "
                "statistics say, and that one gets something unrelated, so layers near it are paired wrongly",
                f"Give the right pairs with `rename`. {LOAD_ANYWAY}",
            )
        return 0
    return len(norms) if len(norms) > _FEWEST_THAT_FIT else 0
