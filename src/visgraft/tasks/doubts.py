"""What a head that has not seen an image makes of its label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.tasks.linear_head import FittedHead


@dataclass(frozen=True)
class Doubts:
    """An entry an image: its label and the head's, as cells of a table, and a score that grows with the doubt.

    Of two heads for the same images, the one with the lower `loss` is the better judge.
    """

    labels: Sequence[str | float]
    suggested: Sequence[str | float]
    scores: NDArray[np.float64]
    loss: float = 0.0


@dataclass(frozen=True)
class Auditor:
    """`doubts` takes a head, the truth and groups of its fit, and the names. `meaning` explains a score."""

    doubts: Callable[[FittedHead, NDArray[Any], NDArray[np.int64], Sequence[str]], Doubts]
    meaning: str


def in_one_group(groups: NDArray[np.int64], names: NDArray[np.intp], count: int) -> NDArray[np.bool_]:
    """For each of `count` names, whether only one group has it, so that the head which judges that has never met it.

    `groups` and `names` have an entry for each time that an image has a name.
    """
    return np.bincount(np.unique(np.stack([names, groups]), axis=1)[0], minlength=count) == 1
