"""What every dataset offers to the loader, the checks and training."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from visgraft.core.pixel_rules import PixelRules
from visgraft.core.sample import Pixels, Sample
from visgraft.data.group_column import GroupColumn
from visgraft.data.images.header import Size
from visgraft.data.images.images import Images
from visgraft.data.images.pixels import as_pixels
from visgraft.data.images.survey import Survey
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.targets import Targets


class Dataset(Images):
    """A sequence of samples: images with what is known about them.

    Attributes:
        classes: The names of the classes, tags or target columns. The list is the same for every split.
        truth: The targets of all samples, or None when the images have none.
        groups: The column that says which images belong together, if there is one.
        notes: What was left out or changed while the dataset was opened, as sentences for the user.
        format: The name of the format that read it, or "" for a dataset made in Python.
        runs_code: Whether reading a sample runs a user's code, which may draw another image each time.
    """

    classes: list[str]
    truth: Targets | None = None
    groups: GroupColumn | None = None
    notes: Sequence[str] = ()
    format: str = ""
    runs_code: bool = False

    @property
    def task(self) -> str:
        """What the targets serve: "classify", "multilabel", "regress", "detect" or "segment". Else empty."""
        return "" if self.truth is None else self.truth.task

    @property
    def labels(self) -> NDArray[np.int64] | None:
        """int64 (len,), the class of each image, or None unless each image has one class."""
        return self.truth.labels if isinstance(self.truth, ClassLabels) else None

    @property
    def pixel_rules(self) -> PixelRules:
        """How deep, transparent and profiled images become RGB. They are the same for every split."""
        return self.survey.rules

    @cached_property
    def survey(self) -> Survey:
        """Where the pixel rules come from. Datasets that must agree share one."""
        return Survey(self)

    def with_survey(self, survey: Survey) -> Self:
        """The same samples, decoded by the rules of `survey`."""
        if survey is self.survey:
            return self
        twin = copy(self)
        twin.survey = survey
        return twin

    def image(self, index: int, min_side: int | None = None) -> Pixels:
        """Upright RGB. With `min_side`, a large JPEG may be decoded smaller, but not below that shorter side."""
        return as_pixels(self.original(index), self.location(index), min_side, self.survey.rules)

    def fetch(self, index: int, min_side: int | None) -> Callable[[], Pixels]:
        """`image` in two steps. This runs any code of the user's, and leaves the rest to a function for any thread."""
        return partial(self.image, index, min_side)

    def is_stored(self, index: int) -> bool:
        """Whether the image is that of a file, so that every reading gives the same sample."""
        return self.stamp(index) is not None

    def annotation(self, index: int) -> Any:
        """The sample's boxes, read without decoding its image, or None when the dataset has no boxes."""
        return self.truth.annotation(index) if isinstance(self.truth, Boxes) else None

    def class_map(self, index: int) -> NDArray[np.int16] | None:
        """The sample's map at its image's size, read without decoding the image, or None without maps."""
        return self.truth.class_map(index) if isinstance(self.truth, ClassMaps) else None

    def sample(self, index: int, image: Pixels) -> Sample:
        """The sample around pixels that are already decoded: those of `image(index)`, at their full size."""
        sample = Sample(self.key(index), image)
        return sample if self.truth is None else self.truth.attach(index, sample, self)

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        return self.sample(index, self.image(index))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))


class Paired(Dataset):
    """Images and their targets. A split without targets still has the `classes` of the other splits."""

    def __init__(
        self, images: Images, truth: Targets | None, *, classes: Sequence[str] = (), notes: Sequence[str] = ()
    ) -> None:
        self.images, self.truth, self.source = images, truth, images.source
        self.survey = images.survey if isinstance(images, Dataset) else Survey(images)
        self.runs_code = isinstance(images, Dataset) and images.runs_code
        self.groups = images.groups if isinstance(images, Dataset) else None
        self.classes = list(classes) if truth is None else truth.names
        self.notes = [*(() if truth is None else truth.notes(images)), *notes]

    def __len__(self) -> int:
        return len(self.images)

    def key(self, index: int) -> str:
        return self.images.key(index)

    def encoded(self, index: int) -> bytes:
        return self.images.encoded(index)

    def stamp(self, index: int) -> int | None:
        return self.images.stamp(index)

    def key_list(self, indices: NDArray[np.intp] | None = None) -> list[str]:
        return self.images.key_list(indices)

    def stamps(self, indices: NDArray[np.intp]) -> NDArray[np.uint64]:
        return self.images.stamps(indices)

    def location(self, index: int) -> str:
        return self.images.location(index)

    def full_name(self, index: int) -> str:
        return self.images.full_name(index)

    def files(self) -> tuple[Path, Iterable[str]] | None:
        return self.images.files()

    def paths(self) -> Iterator[str]:
        yield self.source
        yield from self.images.paths()
        if self.truth is not None:
            yield from self.truth.paths()

    def original(self, index: int) -> object:
        return self.images.original(index)

    def fetch(self, index: int, min_side: int | None) -> Callable[[], Pixels]:
        return self.image(index, min_side).view if self.runs_code else super().fetch(index, min_side)

    def image_size(self, index: int) -> Size:
        return self.images.image_size(index)
