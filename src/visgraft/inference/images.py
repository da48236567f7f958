"""The images that `predict` is given, as a dataset."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from visgraft.core.errors import DataError
from visgraft.core.files import PathLike
from visgraft.core.outputs import has_receipt
from visgraft.core.pixel_rules import PixelRules
from visgraft.data.dataset import Dataset
from visgraft.data.formats.shards.format import images_at
from visgraft.data.images.decode import read_encoded
from visgraft.data.images.images import Images
from visgraft.data.images.listing import find_images
from visgraft.data.images.survey import Survey


class _Stored(NamedTuple):
    images: Images
    row: int


class GivenImages(Dataset):
    """Files, folders, shards and images in memory, in the order given. A key is a path, or else a position."""

    def __init__(self, images: Any, rules: PixelRules) -> None:
        self.source, self.classes, self.survey = "the images given", [], Survey(rules)
        is_one = isinstance(images, str | bytes) or not isinstance(images, Iterable) or getattr(images, "ndim", 4) < 4
        self._items: list[Any] = []
        for item in [images] if is_one else images:
            self._items += _items_at(item) if isinstance(item, str | os.PathLike) else [item]

    def __len__(self) -> int:
        return len(self._items)

    def key(self, index: int) -> str:
        if isinstance(item := self._items[index], _Stored):
            return item.images.key(item.row)
        return item if isinstance(item, str) else f"image {index}"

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
        return isinstance(self._items[index], str | _Stored)

    def original(self, index: int) -> object:
        return self.encoded(index) if isinstance(self._items[index], _Stored) else self._items[index]


def _items_at(path: PathLike) -> list[str | _Stored]:
    in_shards, has_files = images_at(path)
    files = map(os.fspath, find_images(path) if has_files else ())
    return [*files, *(_Stored(images, row) for images in in_shards for row in range(len(images)))]
