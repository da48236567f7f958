"""Whether some ops give every image the same size, whatever its own is and whatever is drawn."""

from collections.abc import Sequence

import numpy as np

from visgraft.augment.ops.base import Draws, Op, write_ops
from visgraft.augment.params import Floats, Params

_TRIALS = 512
_LONGEST_SIDE = 2**15


class _ExtremeDraws(Draws):
    """A third of the numbers lie at each end, so that the rarest branch of a random op is often taken."""

    def uniform(self, count: int = 1) -> Floats:
        return (3 * super().uniform(count) - 1).clip(0, np.nextafter(1, 0))


def one_size(ops: Sequence[Op]) -> tuple[int, int] | None:
    """The (height, width) that the ops always give, or None. A dry run tells it of a user's own ops too."""
    indices = np.arange(_TRIALS)
    params = Params((_LONGEST_SIDE ** Draws(0, 0, indices, "sizes").uniform(2)).astype(np.int64), None)
    write_ops(ops, params, _ExtremeDraws(0, 0, indices))
    height, width = params.sizes[0].tolist()
    return (height, width) if (params.sizes == (height, width)).all() else None
