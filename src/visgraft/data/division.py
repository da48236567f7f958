"""The part of a dataset that is held out for validation, with all samples of one photo on one side."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.dataset import Dataset
from visgraft.data.splits import held_out
from visgraft.data.views import Subset


class HeldOut(Subset):
    """A validation part that was chosen here, and not by the user."""


def divide(dataset: Dataset, fraction: float, version: object = None) -> tuple[Dataset, Dataset]:
    """The training and the validation part. The latter is empty if there are too few images.

    A run of `version` 1 divided the samples one by one, and goes on doing so.
    """
    keys = dataset.key_list()
    # Boxes know a caption by a key such as "photo.jpg#7", but other writers give each caption any key.
    has_captions = (annotation := dataset.annotation(0)) is not None and annotation.text is not None
    if version != 1 and has_captions and "#" not in keys[0]:
        keys = _photos(dataset, keys)
    held = held_out(keys, None, fraction) if dataset.truth is None else dataset.truth.held_out(keys, fraction)
    if version != 1:
        held = _without_leaks(keys, held)
    return Subset(dataset, ~held), HeldOut(dataset, held)


def _photos(dataset: Dataset, keys: Sequence[str]) -> list[str]:
    """One key for all samples whose images have the same bytes."""
    contents = [_content(dataset, index) or key for index, key in enumerate(keys)]
    firsts = dict(sorted(zip(contents, keys, strict=True), key=lambda pair: pair[1], reverse=True))
    return [firsts[content] for content in contents]


def _content(dataset: Dataset, index: int) -> str | None:
    try:
        return None if dataset.stamp(index) is None else sha256(dataset.encoded(index)).hexdigest()
    except DataError:  # The check of the images reports it.
        return None


def _without_leaks(keys: Sequence[str], held: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Each class is divided on its own, so a photo with rows in two of them may be on both sides. It then trains."""
    if not (both := set(compress(keys, held.tolist())).intersection(compress(keys, (~held).tolist()))):
        return held
    return held & np.fromiter((key not in both for key in keys), bool, len(keys))
