"""The names of splits, and the part that is held out when the data has no validation split."""

import unicodedata
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import ConfigError

SPLITS = ("train", "val", "test")

SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_name(text: str) -> str | None:
    """Return "train", "val" or "test" for their usual spellings in any letter case, and None for other text."""
    return SPELLINGS.get(text.strip().lower())


def held_out(keys: Iterable[str], labels: ArrayLike | None, fraction: float = 0.2) -> NDArray[np.bool_]:
    """Mark `fraction` of each class for validation, leaving at least one sample of the class on each side.

    The samples of a class are ranked by a hash of their file names. The choice therefore depends on no seed, order
    or machine, a new file moves at most one other, and a table that reaches the files by another path agrees with
    their folder. A class of one sample stays in training, and repeats of a sample stay together.
    """
    hashes = _key_hashes(keys, fraction)
    classes = np.zeros(len(hashes), np.int64) if labels is None else np.asarray(labels)
    order = np.lexsort((hashes[:, 2], hashes[:, 1], hashes[:, 0], classes))
    held = np.zeros(len(order), bool)
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1) if len(order) else ():
        whole_keys = hashes[members, 2]
        ranks = np.cumsum(np.append(False, whole_keys[1:] != whole_keys[:-1]))
        distinct = int(ranks[-1]) + 1
        held[members] = ranks < min(max(round(distinct * fraction), 1), distinct - 1)
    return held


def held_out_by_tags(
    keys: Iterable[str], lengths: NDArray[np.int64], tags: NDArray[np.int64], fraction: float
) -> NDArray[np.bool_]:
    """Mark `fraction` of each tag for validation, by iterative stratification. The arguments are those of `Tags`.

    Every tag stays in training, and is in validation too unless that would take another tag out of training.
    """
    groups, count = _distinct(keys, fraction)
    # An image without tags gets one of its own, so that those are shared out as well.
    width = int(tags.max(initial=0)) + 2
    pairs = np.append(groups.repeat(lengths) * width + tags, groups[lengths == 0] * width + width - 1)
    owners, tags = np.divmod(np.unique(pairs), width)
    totals = np.bincount(tags, minlength=width)
    starts = np.searchsorted(owners, np.arange(count + 1))
    # Images with rare tags go first, while there is still a choice.
    order = np.argsort(np.minimum.reduceat(totals[tags] * width + tags, starts[:-1]), kind="stable")
    flat, bounds = tags.tolist(), starts.tolist()
    held = np.zeros(count, bool)
    held[order] = _share_out([flat[bounds[each] : bounds[each + 1]] for each in order.tolist()], totals, fraction)
    return held[groups]


def _share_out(images: list[list[int]], totals: NDArray[np.int64], fraction: float) -> list[bool]:
    """Send each image to the side that its tags are behind on. A rarer tag has more say."""
    rates = (np.rint(totals * fraction).clip(min=1).clip(max=totals - 1) / totals.clip(min=1)).tolist()
    total, in_train, in_val = totals.tolist(), [0] * len(totals), [0] * len(totals)
    held = []
    for tags in images:
        behind = sum((rates[tag] * (in_train[tag] + in_val[tag] + 1) - in_val[tag] - 0.5) / total[tag] for tag in tags)
        held.append(behind > 0 and all(in_val[tag] + 1 < total[tag] for tag in tags))
        for tag in tags:
            (in_val if held[-1] else in_train)[tag] += 1
    for position, tags in enumerate(images):
        if not held[position] and not all(in_val[tag] for tag in tags) and all(in_train[tag] > 1 for tag in tags):
            held[position] = True
            for tag in tags:
                in_train[tag] -= 1
                in_val[tag] += 1
    return held


def held_out_by_values(keys: Iterable[str], values: NDArray[np.float64], fraction: float) -> NDArray[np.bool_]:
    """Mark `fraction` of the samples for validation: one from each of as many groups of like values.

    A target that varies still does so in training.
    """
    groups, count = _distinct(keys, fraction)
    lowest = np.full((count, values.shape[1]), np.inf)
    np.minimum.at(lowest, groups, values)
    held = np.zeros(count, bool)
    if wanted := min(max(round(count * fraction), 1), count - 1):
        held[np.unique(like_groups(lowest, wanted), return_index=True)[1]] = True
    for column in lowest.T:
        if not np.ptp(column[~held]):
            held[np.flatnonzero(column != column[~held][0])[:1]] = False
    return held[groups]


def like_groups(values: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    """Put the rows into `count` groups of nearly equal size, by halving them along each column in turn."""
    # The group of each place in `order`, and the range of groups that the part around that place is to become.
    groups = np.arange(len(values)) * count // max(len(values), 1)
    first, stop = np.zeros_like(groups), np.full_like(groups, count)
    order = np.arange(len(values))
    for level in range(count.bit_length() if values.shape[1] > 1 else 1):
        order = order[np.lexsort((values[order, level % values.shape[1]], first))]
        middle = (first + stop) // 2
        first, stop = np.where(groups < middle, first, middle), np.where(groups < middle, middle, stop)
    return groups[order.argsort()]


def _distinct(keys: Iterable[str], fraction: float) -> tuple[NDArray[np.intp], int]:
    """Each key's rank by its hashes, which repeats share, and the number of ranks."""
    hashes = _key_hashes(keys, fraction)
    order = np.lexsort(hashes.T[::-1])
    ranks = np.cumsum(np.append(False, np.diff(hashes[order, 2]) != 0))
    return ranks[order.argsort()], int(ranks[-1]) + 1


def _key_hashes(keys: Iterable[str], fraction: float) -> NDArray[np.uint64]:
    if not 0 < fraction < 1:
        raise ConfigError(f"the validation fraction is {fraction}. Give a number between 0 and 1, such as 0.2.")
    return np.fromiter(map(_hashes, keys), dtype="S24").view("<u8").reshape(-1, 3)


def _hashes(key: str) -> bytes:
    """Hashes of the file name, of the name with its folder, and of the whole key. The later ones break ties."""
    # macOS and Linux spell an accented name with different code points.
    whole = unicodedata.normalize("NFC", key).encode("utf-8", "surrogatepass")
    tail = whole.rsplit(b"/", 2)[-2:]
    return b"".join(blake2b(part, digest_size=8).digest() for part in (tail[-1], b"/".join(tail), whole))
