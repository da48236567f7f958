"""What every dataset offers to the loader, the checks and training."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.core.sample import Pixels, Sample
from visgraft.data.images.decode import decode_image
from visgraft.data.images.header import stored_shape, turned_size


class Dataset(ABC):
    """A sequence of samples. Every method may be called from several threads, and after a fork.

    Attributes:
        source: The path or name that messages use for the dataset.
        classes: Class names; labels index into this list, which is the same for every split.
        labels: int64 (len,), the class of each image, or None when the dataset has no image labels.
        notes: What was left out or changed while the dataset was opened, as sentences for the user.
    """

    source: str
    classes: list[str]
    labels: NDArray[np.int64] | None = None
    notes: Sequence[str] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def key(self, index: int) -> str:
        """The sample's name within the dataset."""

    @abstractmethod
    def encoded(self, index: int) -> bytes:
        """The bytes of the sample's image file."""

    @abstractmethod
    def stamp(self, index: int) -> int | None:
        """A cheap number that changes when the image does, or None if its pixels must never be cached."""

    def location(self, index: int) -> str:
        """Where a user finds the sample: a file's path, or a file and a row."""
        return f"{self.key(index)} in {self.source}"

    def image(self, index: int, min_side: int | None = None) -> Pixels:
        """Upright RGB. With `min_side`, a large JPEG may be decoded smaller, but not below that shorter side."""
        return decode_image(self.encoded(index), self.location(index), min_side)

    def image_size(self, index: int) -> tuple[int, int]:
        """The (height, width) of the upright image, from its header."""
        return turned_size(*stored_shape(self.encoded(index), self.location(index)))

    def annotation(self, index: int) -> Any:
        """The sample's boxes, read without decoding its image, or None when the dataset has no boxes."""
        return None

    def sample(self, index: int, image: Pixels) -> Sample:
        """The sample around pixels that are already decoded: those of `image(index)`, at their full size."""
        return Sample(self.key(index), image, None if self.labels is None else int(self.labels[index]))

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        return self.sample(index, self.image(index))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))
