"""A user's own map-style dataset of (image, target), such as a torch dataset, seen as one of ours."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from visgraft.core.console import progress
from visgraft.core.errors import DataError
from visgraft.core.item_draws import drawing, seeded_item
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.in_memory.given import Given, as_given, read_targets, shown
from visgraft.data.images.pixels import as_pixels, encode_png
from visgraft.data.targets.class_column import class_list

_PROBES = 16
# Torch datasets are written for processes. Many share a file handle, which two threads would garble.
_ONE_AT_A_TIME = threading.RLock()


class AdaptedDataset(Dataset):
    """Wraps anything with `len()` whose items are (image, target). Its pixels are never cached, as they may vary."""

    def __init__(self, items: Any, options: DataOptions) -> None:
        self.source = _source(items)
        self._items = items
        self._count = len(items)
        if not self._count:
            raise DataError(f"{self.source} is empty.")
        self.runs_code = _runs_code(items)
        with drawing():
            self._open(options)

    def _open(self, options: DataOptions) -> None:
        self._set_targets(self._listed_labels() or self._read_labels(), options)

    def _set_targets(self, given: list[Given], options: DataOptions) -> None:
        self._given = given
        self.truth = read_targets(given, self, own_class_names(self._items), options)
        self.classes = self.truth.names

    def __len__(self) -> int:
        return self._count

    def key(self, index: int) -> str:
        return str(range(self._count)[index])

    def location(self, index: int) -> str:
        return f"item {index} of {self.source}"

    def stamp(self, index: int) -> None:
        return None

    def encoded(self, index: int) -> bytes:
        return encode_png(self.image(index))

    def original(self, index: int) -> object:
        image, label = self._item(index)
        self._check_label(index, label)
        return image

    def fetch(self, index: int, min_side: int | None) -> Callable[[], Pixels]:
        image = self.original(index)
        decode = partial(as_pixels, image, self.location(index), min_side, self.pixel_rules)
        # Anything else may be a buffer or an open file that the dataset uses again.
        return decode if isinstance(image, bytes | str | os.PathLike) else decode().view

    def image_size(self, index: int) -> tuple[int, int]:
        height, width, _ = self.image(index).shape
        return height, width

    def _check_label(self, index: int, label: Given) -> None:
        if label != self._given[index]:
            raise DataError(
                f"{self.location(index)} has the label {shown(label)}, but had {shown(self._given[index])} when the "
                "dataset was opened. Labels must stay fixed, and agree with the dataset's `targets` if it has them."
            )

    def _item(self, index: int) -> tuple[Any, Given]:
        item = read_item(self._items, index)
        if isinstance(item, Mapping) and "image" in item and "label" in item:
            item = item["image"], item["label"]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise DataError(f"{self.location(index)} is not a pair. Make the dataset return (image, label).")
        return item[0], as_given(item[1], self.location(index))

    def _listed_labels(self) -> list[Given]:
        """The `targets` that torchvision's datasets keep, which spare reading every image, if items bear them out."""
        targets = getattr(self._items, "targets", None)
        if targets is None or not hasattr(targets, "__len__") or len(targets) != self._count:
            return []
        if getattr(self._items, "target_transform", None) is not None:
            return []
        try:
            labels = [as_given(target, self.source) for target in targets]
        except DataError:
            return []
        probes = range(0, self._count, self._count // _PROBES + 1)
        return labels if all(self._item(index)[1] == labels[index] for index in probes) else []

    def _read_labels(self) -> list[Given]:
        labels = []
        with progress("Reading labels", self._count) as advance:
            for index in range(self._count):
                labels.append(self._item(index)[1])
                advance()
        return labels


def read_item(items: Any, index: int) -> Any:
    """An item of a user's dataset, from any thread."""
    try:
        with _ONE_AT_A_TIME, seeded_item(int(index)) if _runs_code(items) else nullcontext():
            return items[int(index)]
    except Exception as error:
        raise DataError(f"cannot read item {index} of {_source(items)}: {type(error).__name__}: {error}") from error


def _runs_code(items: Any) -> bool:
    return type(items) not in (list, tuple)


def _source(items: Any) -> str:
    return f"the {type(items).__name__} dataset"


def own_class_names(items: Any) -> list[str]:
    """The dataset's `classes`, also through the subsets that torch's `random_split` makes."""
    while not hasattr(items, "classes") and hasattr(items, "indices") and hasattr(items, "dataset"):
        items = items.dataset
    classes = getattr(items, "classes", None)
    # A transform of the labels cuts their tie to the names.
    if classes is None or not hasattr(classes, "__iter__") or getattr(items, "target_transform", None) is not None:
        return []
    names = [str(name) for name in classes]
    return names if len(class_list(names)) == len(names) else [f"{number} {name}" for number, name in enumerate(names)]
