"""Which tags look wrong or missing."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.tasks.doubts import Auditor, Doubts, in_one_group
from visgraft.tasks.linear_head import FittedHead


def _doubts(head: FittedHead, truth: NDArray[np.float32], groups: NDArray[np.int64], names: Sequence[str]) -> Doubts:
    def cells(rows: NDArray[np.bool_]) -> list[str]:
        return [";".join(names[at] for at in np.flatnonzero(row).tolist()) for row in rows]

    images, tags = np.nonzero(truth)
    # Nothing speaks for or against a tag that no other image has.
    is_judged = ~in_one_group(groups[images], tags, len(names)) & truth.any(axis=0)
    probabilities = np.where(is_judged, head.left_out.double().sigmoid().numpy(), truth)
    errors = np.abs(probabilities - truth)
    return Doubts(cells(truth > 0), cells(probabilities > 0.5), errors.max(axis=1), float(np.square(errors).mean()))


AUDITOR = Auditor(_doubts, "The score is the probability that the image's most doubtful tag is wrong or missing.")
