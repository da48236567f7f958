"""A checked dataset that refuses to give an image which has changed since the check."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn

import numpy as np

from visgraft.core.errors import DataError
from visgraft.core.sample import Pixels, Sample
from visgraft.data.dataset import Dataset
from visgraft.data.screening import Checked, content_digest
from visgraft.data.targets.class_maps import ClassMap, ClassMaps
from visgraft.data.views import _Wrapper


class DataChangedError(DataError):
    """An image is not as it was when the run checked it. `is_shared` once every rank has learnt of it."""

    is_shared = False


@contextmanager
def _as_change() -> Iterator[None]:
    """What passed the check can only fail now because it has changed."""
    try:
        yield
    except DataError as error:
        raise DataChangedError(str(error)) from error


class Watched(_Wrapper):
    """The bytes that are decoded are the ones that are compared, so no change slips between the two, in any format."""

    def __init__(self, checked: Checked) -> None:
        super().__init__(checked.dataset)
        self._stamps, self._contents = checked.found.stamps.copy(), checked.found.contents.copy()

    def stamp(self, index: int) -> int | None:
        with _as_change():
            return self.dataset.stamp(index)

    def original(self, index: int) -> object:
        if not self._stamps[index]:  # A user's own dataset may vary on purpose.
            return self.dataset.original(index)
        with _as_change():
            encoded = self.dataset.encoded(index)
            content = content_digest(self.dataset, index, encoded)
        if content != int(self._contents[index]):
            self._refuse(index)
        return encoded

    def class_map(self, index: int) -> ClassMap | None:
        with _as_change() if self._stamps[index] else nullcontext():
            return self.dataset.class_map(index)

    def sample(self, index: int, image: Pixels) -> Sample:
        with _as_change() if self._stamps[index] and self.task == ClassMaps.task else nullcontext():
            return self.dataset.sample(index, image)

    def image(self, index: int, min_side: int | None = None) -> Pixels:
        return Dataset.image(self, index, min_side) if self._stamps[index] else self.dataset.image(index, min_side)

    def __getitem__(self, index: int) -> Sample:
        return Dataset.__getitem__(self, index) if self._stamps[index] else self.dataset[index]

    def require_unchanged(self, first: int = 0, stride: int = 1) -> None:
        """Raise now what reading these images would raise. Only those with a new stamp are read."""
        indices = np.arange(first, len(self), stride)
        indices = indices[self._stamps[indices] != 0]
        stamps = self.dataset.stamps(indices)
        for index in indices[stamps != self._stamps[indices]].tolist():
            self.original(index)
        self._stamps[indices] = np.where(stamps, stamps, self._stamps[indices])

    def _refuse(self, index: int) -> NoReturn:
        raise DataChangedError(
            f"{self.location(index)} changed while the run was reading it. Wait until nothing writes to the data, "
            "and run the same command again."
        )
