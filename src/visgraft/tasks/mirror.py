"""Whether images of one truth differ from their mirror images in one way, as left arrows and digits do."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from visgraft.tasks.ridge import damped_spreads


def handedness(features: Tensor, mirrored: Tensor, truth: Tensor, groups: NDArray[np.int64]) -> float:
    """The evidence that a flip takes images out of their class, in standard errors.

    If a flip keeps the truth, any image could as well have been its mirror image, so the change that a flip makes to
    its features has a random sign. Then those changes agree between images of one class only by chance. This needs no
    model that already tells left from right. Near-copies agree anyway, so their pairs do not count.
    """
    both = torch.cat([features, mirrored]).double()
    changes = F.normalize((features - mirrored).double() / damped_spreads(both.var(dim=0)), dim=1)
    shared = truth[:, None] == truth if truth.ndim == 1 else truth.double() @ truth.double().T
    pairs = (changes @ changes.T * shared * torch.as_tensor(groups[:, None] != groups)).triu(1)
    return float(pairs.sum() / pairs.square().sum().sqrt().clamp(min=1e-12))
