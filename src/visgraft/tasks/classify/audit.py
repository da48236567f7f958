"""Which classes look wrong."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.tasks.doubts import Auditor, Doubts, in_one_group
from visgraft.tasks.linear_head import FittedHead


def _doubts(head: FittedHead, labels: NDArray[np.int64], groups: NDArray[np.int64], names: Sequence[str]) -> Doubts:
    odds = head.left_out
    totals, (highest, likeliest) = odds.logsumexp(dim=1), odds.max(dim=1)
    own = odds.gather(1, torch.tensor(labels)[:, None])[:, 0]
    # The margin to the likeliest class found fewer wrong labels than this, where a head is often wrong itself.
    scores = -(own - totals).double().expm1().numpy()
    # Else every class of one image would come first. A misspelt one still does, since another class claims it.
    claims = (highest - totals).double().exp().numpy()
    scores = np.where(in_one_group(groups, labels, len(names))[labels], np.minimum(scores, claims), scores)
    given, suggested = ([names[at] for at in each.tolist()] for each in (labels, likeliest))
    return Doubts(given, suggested, scores, float((totals - own).mean()))


AUDITOR = Auditor(_doubts, "The score is the probability that the image is not of its class.")
