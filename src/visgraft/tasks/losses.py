"""The usual losses that `optim.loss` can name. Each task says which of them it takes."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from visgraft.core.registry import Registry

# For users' own: a factory of `(outputs, batch) -> loss`.
LOSSES = Registry("loss")


def focal(gamma: float = 2.0) -> Callable[[Tensor], Tensor]:
    """Of Lin et al. (2017). It takes log probabilities, and gives them less weight where the model is sure."""
    if not gamma >= 0:
        raise ValueError("gamma must be 0 or more")
    # At zero, a power below 1 has no finite gradient.
    return lambda logs: (-logs.expm1()).clamp(min=1e-8) ** gamma * logs


def l1() -> Callable[[Tensor, Tensor], Tensor]:
    return partial(F.l1_loss, reduction="sum")


def mse() -> Callable[[Tensor, Tensor], Tensor]:
    return partial(F.mse_loss, reduction="sum")
