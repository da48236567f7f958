"""The images that `predict` is given, as a dataset."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from visgraft.core.errors import DataError
from visgraft.core.files import PathLike
from visgraft.core.outputs import has_receipt
from visgraft.core.pixel_rules import PixelRules
from visgraft.core.sample import Sample
from visgraft.data.dataset import Dataset
from visgraft.data.formats.in_memory.pairs import read_item
from visgraft.data.formats.shards.format import images_at
from visgraft.data.images.decode import read_encoded
from visgraft.data.images.images import Images
from visgraft.data.images.listing import find_images
from visgraft.data.images.survey import Survey


class _Stored(NamedTuple):
    images: Images
    row: int


class _Item(NamedTuple):
    """Of a user's map-style dataset, which is read only when its turn comes."""

    dataset: Any
    row: int


class _Opened(NamedTuple):
    name: str | None
    content: bytes


class GivenImages(Dataset):
    """Files, folders, shards, datasets and images in memory, in their order. A key is a path, or else a position."""

    def __init__(self, images: Any, rules: PixelRules) -> None:
        self.source, self.classes, self.survey = "the images given", [], Survey(rules)
        is_one = (
            isinstance(images, str | bytes) or not isinstance(images, Iterable) or getattr(images, "ndim", 4) in (2, 3)
        )
        self._items: list[Any] = []
        for item in [images] if is_one or hasattr(images, "read") or _is_dataset(images) else images:
            self._items += _items_of(item)

    def __len__(self) -> int:
        return len(self._items)

    def key(self, index: int) -> str:
        if isinstance(item := self._items[index], _Stored):
            return item.images.full_name(item.row) if isinstance(item.images, Dataset) else item.images.key(item.row)
        name = item.name if isinstance(item, _Opened) else item
        return name if isinstance(name, str) else f"image {index}"

    def location(self, index: int) -> str:
        return self.key(index)

    def paths(self) -> Iterator[str]:
        return (item for item in self._items if isinstance(item, str))

    def leave_out_drawings(self, folder: Path) -> None:
        """The pictures that `predict` has drawn in `folder` are not inputs, unless there is nothing else."""
        place = folder.resolve()
        drawn = {path for path in self.paths() if Path(path).parent.resolve().is_relative_to(place)}
        drawn = {path for path in drawn if has_receipt(Path(path), "predict")}
        self._items = [item for item in self._items if not (isinstance(item, str) and item in drawn)] or self._items

    def encoded(self, index: int) -> bytes:
        if isinstance(item := self._items[index], _Stored):
            return item.images.encoded(item.row)
        if not isinstance(item, str):
            raise DataError(f"{self.key(index)} is in memory and has no file.")
        return read_encoded(Path(item))

    def stamp(self, index: int) -> None:
        return None

    def is_stored(self, index: int) -> bool:
        item = self._items[index]
        if isinstance(item, _Stored) and isinstance(item.images, Dataset):
            return item.images.is_stored(item.row)
        return isinstance(item, str | _Stored)

    def original(self, index: int) -> object:
        if isinstance(item := self._items[index], _Stored):
            return item.images.original(item.row)
        if isinstance(item, _Opened):
            return item.content
        return _image_of(read_item(*item)) if isinstance(item, _Item) else item


def _is_dataset(given: object) -> bool:
    """Ours, torch's, or one of Hugging Face. A list or a pandas column is just gone through."""
    is_indexed = isinstance(given, Sized) and hasattr(given, "__getitem__")
    return is_indexed and (
        isinstance(given, Dataset) or hasattr(given, "column_names") or not isinstance(given, Iterable)
    )


def _items_of(given: Any) -> list[Any]:
    if _is_dataset(given):
        return [(_Stored if isinstance(given, Dataset) else _Item)(given, row) for row in range(len(given))]
    if isinstance(image := _image_of(given), str | os.PathLike):
        return _items_at(image)
    if not hasattr(image, "read"):
        return [image]
    name = getattr(image, "name", None)
    if isinstance(image, io.TextIOBase) or getattr(image, "closed", False):
        raise DataError(f"{name or 'a file'} is closed, or open for text. Open it with the mode 'rb'.")
    with suppress(OSError, AttributeError):  # A picture that was just saved into it has left it at its end.
        image.seek(0)
    return [_Opened(name if isinstance(name, str) else None, image.read())]


def _image_of(item: Any) -> Any:
    if isinstance(item, Sample):
        return item.image
    if isinstance(item, Mapping) and "image" in item:
        return item["image"]
    return item[0] if isinstance(item, tuple) and len(item) == 2 else item


def _items_at(path: PathLike) -> list[str | _Stored]:
    in_shards, has_files = images_at(path)
    files = map(os.fspath, find_images(path) if has_files else ())
    return [*files, *(_Stored(images, row) for images in in_shards for row in range(len(images)))]
