"""The images that a model knows, as the digests that its file carries in `trained_on`."""

import base64
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import log
from visgraft.core.rng import scramble
from visgraft.data.leaks.signatures import near_signatures
from visgraft.data.passed import Digests
from visgraft.data.screening import Findings

_VERSION = "1"
# A digest has 6 bytes up to the first count, and 5 up to the second, which a file's header still holds.
MOST_PRECISE, _MOST = 2**21, 2**23
_RELATED = np.uint64(0x6B696E6B696E6B69)
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True, eq=False)
class KnownImages:
    """One sorted set, in which a digest does not show its kind: that of a training image, its signature, or that of
    an image which is `related` to one. `width` is the number of bytes that are kept of each.
    """

    keys: Digests = field(default_factory=lambda: np.zeros(0, np.uint64))
    width: int = 6

    @classmethod
    def of(cls, *digests: Digests, related: Digests | None = None) -> Self:
        keys = np.concatenate([*digests, *([] if related is None else [_as_related(related)])])
        return cls._cut(keys[keys != 0], cls.width)

    @classmethod
    def _cut(cls, keys: Digests, width: int) -> Self:
        keys = np.unique(_leading(keys, width))
        if len(keys) > MOST_PRECISE and width == cls.width:
            return cls._cut(keys, width - 1)
        if len(keys) > _MOST:
            log.warning("a model file can know only %d of its %d training images.", _MOST, len(keys))
        return cls(keys[:_MOST], width)

    def __or__(self, other: "KnownImages") -> Self:
        return self._cut(np.append(self.keys, other.keys), min(self.width, other.width))

    def __bool__(self) -> bool:
        return len(self.keys) > 0

    def as_text(self) -> str:
        leading = self.keys.astype(">u8").view(np.uint8).reshape(-1, 8)[:, : self.width]
        return f"{_VERSION}:{self.width}:{base64.b64encode(leading.tobytes()).decode()}"

    @classmethod
    def from_text(cls, text: str | None, owner: object) -> Self:
        """Empty without a text, or with a warning if that of `owner` cannot be read."""
        if not text:
            return cls()
        try:
            version, width, content = text.split(":")
            if version != _VERSION or width not in ("5", "6"):
                raise ValueError(version)
            leading = np.frombuffer(base64.b64decode(content, validate=True), np.uint8).reshape(-1, int(width))
        except ValueError:
            log.warning(
                "the list of training images in %s is damaged or from a newer visgraft, so they may pass for new ones. "
                "Copy the file again, or upgrade visgraft.", owner,
            )  # fmt: skip
            return cls()
        keys = np.pad(leading, ((0, 0), (0, 8 - int(width)))).view(">u8")[:, 0]
        return cls(np.sort(keys.astype(np.uint64)), int(width))

    def has(self, digests: Digests) -> NDArray[np.bool_]:
        if not self:
            return np.zeros(len(digests), bool)
        wanted = _leading(digests, self.width)
        return (self.keys[self.keys.searchsorted(wanted).clip(max=len(self.keys) - 1)] == wanted) & (digests != 0)

    def trained(self, found: Findings, originals: Digests) -> NDArray[np.bool_]:
        """Whether each image is a training image or a copy of one. `originals` are those of a pack."""
        is_known = self.has(found.digests) | self.has(originals)
        # Among shorter digests, so many tries would find some by chance.
        others = np.flatnonzero(~is_known & (found.digests != 0) & (bool(self) and self.width == KnownImages.width))
        for start in range(0, len(others), _ROWS_AT_ONCE):
            some = others[start : start + _ROWS_AT_ONCE]
            owners, candidates = near_signatures(found.thumbnails[some])
            is_known[some[owners[self.has(candidates)]]] = True
        return is_known

    def related(self, found: Findings, originals: Digests) -> NDArray[np.bool_]:
        """Whether a run left each image out of its validation, as a near-copy of a training image or of its group."""
        return self.has(_as_related(found.digests)) | self.has(_as_related(originals))


def _as_related(digests: Digests) -> Digests:
    return np.where(digests == 0, digests, scramble(digests ^ _RELATED))


def _leading(digests: Digests, width: int) -> Digests:
    return digests & np.uint64(2**64 - 2 ** (64 - 8 * width))
