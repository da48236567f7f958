"""The class maps that a user's own dataset gives, as images, arrays or tensors."""

from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from PIL import Image

from visgraft.core.errors import DataError
from visgraft.core.sample import UNLABELLED, Sample
from visgraft.data.formats.format import DataOptions
from visgraft.data.images.header import Size
from visgraft.data.targets.class_maps import MAX_CLASSES, ClassMap, MapSource
from visgraft.data.targets.legend import NOTHING, unlabelled_words
from visgraft.data.targets.mask_values import pillow_mask

_KEYS = ("mask", "class_map", "annotation", "label")


def as_map_sample(item: Any, index: int) -> Any:
    """A Sample for (image, mask), or for a mapping with those. Any other item stays as it is."""
    pair = item
    if isinstance(item, Mapping) and "image" in item:
        # Beside a label of the whole image, a mask is something extra.
        pair = item["image"], item.get("label", next((item[key] for key in _KEYS if key in item), None))
    if isinstance(pair, tuple | list) and len(pair) == 2:
        is_map = isinstance(pair[1], Image.Image) or sum(side > 1 for side in getattr(pair[1], "shape", ())) > 1
        return Sample(str(index), pair[0], class_map=pair[1]) if is_map else item
    return item


def map_values(given: Any, size: Size, place: str) -> ClassMap:
    """The user's numbers, with `UNLABELLED` for all that are negative."""
    values = np.asarray(given)
    if isinstance(given, Image.Image) and (mask := pillow_mask(given, place)).kind != "colour":
        values = mask.values
    if values.shape not in (size, (1, *size), (*size, 1)):
        raise DataError(
            f"{place} has a mask of shape {values.shape} for an image of {size}. Give one class number for each pixel, "
            "and no colours or one-hot planes. A label is a class number or a name, and "
            "tags or values are a flat vector."
        )
    if values.dtype.kind not in "biuf" or not (values < MAX_CLASSES).all() or (values != values // 1).any():
        raise DataError(
            f"the mask of {place} has values that are no class numbers. ToTensor divides by 255, so use PILToTensor "
            "for masks, and resize them only by nearest neighbour."
        )
    class_map: ClassMap = np.where(values < 0, UNLABELLED, values.astype(np.int16)).reshape(size)
    return class_map


class GivenMaps(MapSource):
    """A value is the number of its class. `read_values` may draw another map each time, as a random crop does."""

    def __init__(self, read_values: Callable[[int], ClassMap], location: Callable[[int], str]) -> None:
        self._read_values, self._location = read_values, location
        self._values: list[ClassMap] = []
        self._digests: list[bytes] = []
        self._numbers, self._count = np.zeros(0, np.int16), 0

    def add(self, values: ClassMap) -> None:
        self._values.append(np.unique(values))
        self._digests.append(sha256(values.astype("<i2").tobytes()).digest()[:16])

    def settle(self, own_names: Sequence[str], options: DataOptions) -> list[str]:
        """Number the values once all maps have been added, and return the classes."""
        words = unlabelled_words(options.unlabelled)
        unlabelled = {UNLABELLED, *(int(word) for word in words if word.isdecimal())}
        found, count = set(np.concatenate(self._values).tolist()) - unlabelled, len(own_names or options.names)
        is_binary = 255 in found and found <= {0, 255} and count <= 2
        if not is_binary and NOTHING not in words and max(count - 1, *found, 0) <= 255:
            unlabelled.add(255)
        count = 2 if is_binary else len(own_names) or max(found - unlabelled, default=0) + 1
        # One past the classes stands for a value that has none.
        self._numbers = np.arange(MAX_CLASSES + 1).clip(max=count).astype(np.int16)
        self._numbers[255] = 1 if is_binary else self._numbers[255]
        self._numbers[[each for each in unlabelled if each < MAX_CLASSES]] = UNLABELLED
        self._count = count
        for index, values in enumerate(self._values):
            self.numbered(values, index)
        return list(own_names) if len(own_names) == count else list(map(str, range(count)))

    def numbered(self, values: ClassMap, index: int) -> ClassMap:
        if (class_map := self._numbers[values]).max() == self._count:
            raise DataError(
                f"the mask of {self._location(index)} has the value {values[class_map == self._count][0]}, but the "
                f"classes are 0 to {self._count - 1}. Name all in the dataset's `classes`, or set data.unlabelled."
            )
        return class_map

    def __len__(self) -> int:
        return len(self._values)

    def read(self, index: int) -> ClassMap:
        return self.numbered(self._read_values(index), index)

    def classes(self, index: int) -> ClassMap:
        return self._numbers[self._values[index]]

    def digest(self, index: int) -> bytes:
        return self._digests[index]
