"""A user's own map-style dataset of (image, label), such as a torch dataset, seen as one of ours."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from visgraft.core.console import progress
from visgraft.core.errors import DataError
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.data.images.pixels import as_pixels, encode_png
from visgraft.data.targets.class_column import class_list
from visgraft.data.targets.labels import ClassLabels

MAX_NUMBERED_CLASSES = 1_000_000

_PROBES = 16
# Torch datasets are written for processes. Many share a file handle, which two threads would garble.
_ONE_AT_A_TIME = threading.RLock()


class AdaptedDataset(Dataset):
    """Wraps anything with `len()` whose items are (image, label). Its pixels are never cached, as they may vary."""

    def __init__(self, items: Any) -> None:
        self.source = _source(items)
        self._items = items
        self._count = len(items)
        if not self._count:
            raise DataError(f"{self.source} is empty.")
        self._open()

    def _open(self) -> None:
        self._set_labels(self._listed_labels() or self._read_labels())

    def _set_labels(self, given: list[Any]) -> None:
        self._named = isinstance(given[0], str)
        self.classes = self._find_classes(given)
        self.truth = (ClassLabels.from_names if self._named else ClassLabels)(given, self.classes)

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

    def image(self, index: int, min_side: int | None = None) -> Pixels:
        image, label = self._item(index)
        self._check_label(index, label)
        return as_pixels(image, self.location(index), min_side)

    def image_size(self, index: int) -> tuple[int, int]:
        height, width, _ = self.image(index).shape
        return height, width

    def _check_label(self, index: int, label: int | str | None) -> None:
        assert self.labels is not None
        expected = self.classes[self.labels[index]] if self._named else self.labels[index]
        if label != expected:
            raise DataError(
                f"{self.location(index)} has the label {label}, but had {expected} when the dataset was opened. "
                "Labels must stay fixed, and agree with the dataset's `targets` if it has them."
            )

    def _item(self, index: int) -> tuple[Any, int | str]:
        item = read_item(self._items, index)
        if isinstance(item, Mapping) and "image" in item and "label" in item:
            item = item["image"], item["label"]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise DataError(f"{self.location(index)} is not a pair. Make the dataset return (image, label).")
        return item[0], as_label(item[1], self.location(index))

    def _listed_labels(self) -> list[Any]:
        """The `targets` that torchvision's datasets keep, which spare reading every image, if items bear them out."""
        targets = getattr(self._items, "targets", None)
        if targets is None or not hasattr(targets, "__len__") or len(targets) != self._count:
            return []
        if getattr(self._items, "target_transform", None) is not None:
            return []
        labels = [_as_label(target) for target in targets]
        probes = range(0, self._count, self._count // _PROBES + 1)
        return labels if None not in labels and all(self._item(index)[1] == labels[index] for index in probes) else []

    def _read_labels(self) -> list[Any]:
        labels = []
        with progress("Reading labels", self._count) as advance:
            for index in range(self._count):
                labels.append(self._item(index)[1])
                advance()
        return labels

    def _find_classes(self, labels: Sequence[Any]) -> list[str]:
        if any(isinstance(label, str) != self._named for label in labels):
            raise DataError(f"{self.source} has both names and numbers as labels. Use one kind.")
        if self._named:
            return sorted(set(labels))
        return self._numbered_classes((label,) for label in labels)

    def _numbered_classes(self, labels_of_each_item: Iterable[Iterable[int]]) -> list[str]:
        names = _own_class_names(self._items)
        limit, highest = len(names) or MAX_NUMBERED_CLASSES, 0
        for index, labels in enumerate(labels_of_each_item):
            for label in labels:
                if not 0 <= label < limit:
                    raise DataError(f"{self.location(index)} has the label {label}. Labels must be 0 to {limit - 1}.")
                highest = max(highest, label)
        return names or [str(number) for number in range(highest + 1)]


def read_item(items: Any, index: int) -> Any:
    """An item of a user's dataset, from any thread."""
    try:
        with _ONE_AT_A_TIME:
            return items[int(index)]
    except Exception as error:
        raise DataError(f"cannot read item {index} of {_source(items)}: {type(error).__name__}: {error}") from error


def as_label(value: Any, location: str) -> int | str:
    """A class number or a name, from any usual form of one."""
    if (label := _as_label(value)) is None:
        raise DataError(
            f"{location} has the label {value!r:.80}. Give a class number or a name; for boxes, return a Sample."
        )
    return label


def _source(items: Any) -> str:
    return f"the {type(items).__name__} dataset"


def _own_class_names(items: Any) -> list[str]:
    """The dataset's `classes`, also through the subsets that torch's `random_split` makes."""
    while not hasattr(items, "classes") and hasattr(items, "indices") and hasattr(items, "dataset"):
        items = items.dataset
    classes = getattr(items, "classes", None)
    # A transform of the labels cuts their tie to the names.
    if classes is None or not hasattr(classes, "__iter__") or getattr(items, "target_transform", None) is not None:
        return []
    names = [str(name) for name in classes]
    return names if len(class_list(names)) == len(names) else [f"{number} {name}" for number, name in enumerate(names)]


def _as_label(value: Any) -> int | str | None:
    if isinstance(value, str):
        return str(value)
    if hasattr(value, "reshape") and len(value.reshape(-1)) == 1:
        value = value.item()
    whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole else None
