"""Random numbers as a pure function of (seed, epoch, sample index, purpose).

There is no generator state, so a draw is the same in any thread or process, in any order, and after any restart.
The key is hashed, never added, so seed 1 at epoch 0 has nothing in common with seed 0 at epoch 1.
"""

from collections.abc import Sequence
from hashlib import blake2b
from operator import index as as_integer

import numpy as np
from numpy.typing import ArrayLike, NDArray

_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))
_LAST_SHIFT = np.uint64(31)
_TEXTS_AT_ONCE = 1024


def derive_seed(seed: int, epoch: int, purpose: str) -> int:
    """A 63-bit seed for another generator, such as torch's."""
    key = f"{as_integer(seed)}/{as_integer(epoch)}/{purpose}".encode("utf-8", "surrogateescape")
    return int.from_bytes(blake2b(key, digest_size=8).digest(), "little") >> 1


def random_bits(seed: int, epoch: int, indices: ArrayLike, purpose: str, count: int = 1) -> NDArray[np.uint64]:
    """`count` random 64-bit words for each sample index, with shape (len(indices), count)."""
    key = np.uint64(derive_seed(seed, epoch, purpose))
    streams = scramble(np.asarray(indices).astype(np.uint64) * _GOLDEN_STEP + key)
    counters = np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN_STEP
    return scramble(streams[:, None] + counters)


def uniform(seed: int, epoch: int, indices: ArrayLike, purpose: str, count: int = 1) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each sample index, with shape (len(indices), count)."""
    return (random_bits(seed, epoch, indices, purpose, count) >> np.uint64(11)) * 2.0**-53


def permutation(seed: int, epoch: int, count: int, purpose: str) -> NDArray[np.intp]:
    """The numbers 0..count-1 in a random order."""
    # Scrambling is one-to-one, so no two sort keys tie and any sorting algorithm gives the same order.
    return np.argsort(random_bits(seed, epoch, np.arange(count), purpose)[:, 0])


def text_digests(texts: Sequence[str]) -> NDArray[np.uint64]:
    """64 bits for each text, the same in every process. They tell names apart, but are no defence against forgery."""
    digests = np.zeros(len(texts), np.uint64)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts[start : start + _TEXTS_AT_ONCE]
        codes = np.frombuffer(("/".join(some) + "/").encode("utf-32-le", "surrogatepass"), "<u4")
        lengths = np.fromiter(map(len, some), np.intp, len(some)) + 1
        firsts = lengths.cumsum() - lengths
        # Each character is multiplied by a random number that belongs to its place.
        factors = scramble(np.arange(1, lengths.max() + 1, dtype=np.uint64) * _GOLDEN_STEP)
        places = np.arange(len(codes)) - firsts.repeat(lengths)
        digests[start : start + len(some)] = np.add.reduceat(factors[places] * codes, firsts)
    return digests


def scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser, in place."""
    for shift, factor in _ROUNDS:
        words ^= words >> shift
        words *= factor
    words ^= words >> _LAST_SHIFT
    return words
