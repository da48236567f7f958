"""A sequence of images, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import DEFAULT_RULES, PixelRules
from visgraft.data.images.header import Size, stored_shape, turned_size


class Images(ABC):
    """Images by index. Every method may be called from several threads, and after a fork.

    Attributes:
        source: The path or name that messages use for all of them.
    """

    source: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def key(self, index: int) -> str:
        """The image's name among the others."""

    @abstractmethod
    def encoded(self, index: int) -> bytes:
        """The bytes of the image's file."""

    @abstractmethod
    def stamp(self, index: int) -> int | None:
        """A cheap number that changes when the image does, or None if its pixels must never be cached."""

    def key_list(self, indices: NDArray[np.intp] | None = None) -> list[str]:
        """The keys at `indices`, or all. Whoever overrides `key` must see that this agrees."""
        return list(map(self.key, range(len(self)) if indices is None else indices.tolist()))

    def stamps(self, indices: NDArray[np.intp]) -> NDArray[np.uint64]:
        """The stamps at `indices`, with 0 where there is none or `stamp` raises."""
        stamps = np.zeros(len(indices), np.uint64)
        for position, index in enumerate(indices.tolist()):
            with suppress(DataError):
                if (stamp := self.stamp(index)) is not None:
                    stamps[position] = stamp % 2**64 or 1
        return stamps

    def location(self, index: int) -> str:
        """Where a user finds the image: a file's path, or a file and a row."""
        return f"{self.key(index)} in {self.source}"

    def full_name(self, index: int) -> str:
        """What `predict` calls the image: its path from the working folder, or its key if it has no path."""
        return self.key(index)

    def files(self) -> tuple[Path, Iterable[str]] | None:
        """A folder and the path of each image from it, or None unless the images have a file each."""
        return None

    def paths(self) -> Iterator[str]:
        """The files that the images and their targets are read from, which no output may replace."""
        yield self.source
        if files := self.files():
            yield from (str(files[0] / name) for name in files[1])

    def original(self, index: int) -> object:
        """The image before any rule is applied, as `as_pixels` takes it: its file's bytes, or a user's object."""
        return self.encoded(index)

    @property
    def pixel_rules(self) -> PixelRules:
        return DEFAULT_RULES

    def image_size(self, index: int) -> Size:
        """The (height, width) of the upright image, from its header."""
        return turned_size(*stored_shape(self.encoded(index), self.location(index)))
