"""The images that `predict` is given, as a dataset."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import PixelRules
from visgraft.data.dataset import Dataset
from visgraft.data.images.decode import read_encoded
from visgraft.data.images.listing import find_images
from visgraft.data.images.survey import Survey


class GivenImages(Dataset):
    """Files, folders and images in memory, in the order given. A key is a path, or else a position."""

    def __init__(self, images: Any, rules: PixelRules) -> None:
        self.source, self.classes, self.survey = "the images given", [], Survey(rules)
        is_one = isinstance(images, str | bytes) or not isinstance(images, Iterable) or getattr(images, "ndim", 4) < 4
        self._items: list[Any] = []
        for item in [images] if is_one else images:
            self._items += map(os.fspath, find_images(item)) if isinstance(item, str | os.PathLike) else [item]

    def __len__(self) -> int:
        return len(self._items)

    def key(self, index: int) -> str:
        return self._items[index] if isinstance(self._items[index], str) else f"image {index}"

    def location(self, index: int) -> str:
        return self.key(index)

    def encoded(self, index: int) -> bytes:
        if not isinstance(self._items[index], str):
            raise DataError(f"{self.key(index)} is in memory and has no file.")
        return read_encoded(Path(self._items[index]))

    def stamp(self, index: int) -> None:
        return None

    def original(self, index: int) -> object:
        return self._items[index]
