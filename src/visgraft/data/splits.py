"""The names of splits, and the part that is held out when the data has no validation split."""

import unicodedata
from collections.abc import Iterable
from hashlib import blake2b
from itertools import pairwise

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
    classes = None if labels is None else np.asarray(labels, np.int64)
    order, is_new = _ranked(keys, classes, fraction)
    starts = [] if classes is None else (np.flatnonzero(np.diff(classes[order])) + 1).tolist()
    held = np.zeros(len(order), bool)
    for start, end in pairwise([0, *starts, len(order)]) if len(order) else ():
        ranks = is_new[start:end].cumsum() - 1
        distinct = int(ranks[-1]) + 1
        held[order[start:end]] = ranks < min(max(round(distinct * fraction), 1), distinct - 1)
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
    order, is_new = _ranked(keys, None, fraction)
    ranks = is_new.cumsum() - 1
    return ranks[order.argsort()], int(ranks[-1]) + 1


def _ranked(
    keys: Iterable[str], classes: NDArray[np.int64] | None, fraction: float
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """The order by class and by a hash of the file name, and for each place in it whether a new key begins there.

    Hashes of the name with its folder, and of the whole key, break ties. They are made only where there is one.
    """
    if not 0 < fraction < 1:
        raise ConfigError(f"the validation fraction is {fraction}. Give a number between 0 and 1, such as 0.2.")
    # macOS and Linux spell an accented name with different code points.
    names = [key if key.isascii() else unicodedata.normalize("NFC", key) for key in keys]
    hashes = _hashes(name[name.rfind("/") + 1 :] for name in names)
    order, is_new = hashes.argsort(), np.ones(len(names), bool)
    if classes is not None:
        # NumPy sorts 16 bits by radix, which is several times as fast.
        small = classes.astype(np.uint16) if not (classes >> 16).any() else classes
        order = order[small[order].argsort(kind="stable")]
    is_new[1:] = np.diff(hashes[order]) != 0
    if classes is not None:
        is_new[1:] |= np.diff(classes[order]) != 0
    tied = np.flatnonzero(~(is_new & np.append(is_new[1:], True)))
    some = [names[index] for index in order[tied].tolist()]
    whole = _hashes(some)
    within = np.lexsort((whole, _hashes("/".join(name.rsplit("/", 2)[-2:]) for name in some), is_new[tied].cumsum()))
    order[tied] = order[tied][within]
    is_new[tied[1:]] |= np.diff(whole[within]) != 0
    return order, is_new


def _hashes(texts: Iterable[str]) -> NDArray[np.uint64]:
    blank, digests = blake2b(digest_size=8), bytearray()
    for text in texts:
        digest = blank.copy()  # A third faster than a new one.
        digest.update(text.encode("utf-8", "surrogatepass"))
        digests += digest.digest()
    return np.frombuffer(digests, "<u8")
