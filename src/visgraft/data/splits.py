"""The names of splits, and the part that is held out when the data has no validation split."""

import unicodedata
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import ConfigError

SPLITS = ("train", "val", "test")

_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_name(text: str) -> str | None:
    """Return "train", "val" or "test" for their usual spellings in any letter case, and None for other text."""
    return _SPELLINGS.get(text.strip().lower())


def held_out(keys: Iterable[str], labels: ArrayLike | None, fraction: float = 0.2) -> NDArray[np.bool_]:
    """Mark `fraction` of each class for validation, leaving at least one sample of the class on each side.

    The samples of a class are ranked by a hash of their file names. The choice therefore depends on no seed, order
    or machine, a new file moves at most one other, and a table that reaches the files by another path agrees with
    their folder. A class of one sample stays in training, and repeats of a sample stay together.
    """
    if not 0 < fraction < 1:
        raise ConfigError(f"the validation fraction is {fraction}. Give a number between 0 and 1, such as 0.2.")
    hashes = np.fromiter(map(_hashes, keys), dtype="S24").view("<u8").reshape(-1, 3)
    classes = np.zeros(len(hashes), np.int64) if labels is None else np.asarray(labels)
    order = np.lexsort((hashes[:, 2], hashes[:, 1], hashes[:, 0], classes))
    held = np.zeros(len(order), bool)
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1) if len(order) else ():
        whole_keys = hashes[members, 2]
        ranks = np.cumsum(np.append(False, whole_keys[1:] != whole_keys[:-1]))
        distinct = int(ranks[-1]) + 1
        held[members] = ranks < min(max(round(distinct * fraction), 1), distinct - 1)
    return held


def _hashes(key: str) -> bytes:
    """Hashes of the file name, of the name with its folder, and of the whole key. The later ones break ties."""
    # macOS and Linux spell an accented name with different code points.
    whole = unicodedata.normalize("NFC", key).encode("utf-8", "surrogatepass")
    tail = whole.rsplit(b"/", 2)[-2:]
    return b"".join(blake2b(part, digest_size=8).digest() for part in (tail[-1], b"/".join(tail), whole))
