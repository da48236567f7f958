"""The images that `predict` is given, as a dataset."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from visgraft.core.console import log
from visgraft.core.errors import DataError, first_few
from visgraft.core.figures import counted
from visgraft.core.files import PathLike
from visgraft.core.outputs import has_receipt
from visgraft.core.pixel_rules import PixelRules
from visgraft.core.sample import Sample
from visgraft.data.archives.archive import file_state
from visgraft.data.archives.path import locate
from visgraft.data.dataset import Dataset
from visgraft.data.formats.in_memory.pairs import read_item
from visgraft.data.formats.shards.format import images_at
from visgraft.data.images.decode import read_encoded
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.images import Images
from visgraft.data.images.listing import IMAGE_SUFFIXES, find_images
from visgraft.data.images.pixels import as_pixels
from visgraft.data.images.survey import Survey
from visgraft.data.screening import screen
from visgraft.data.views import Subset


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
    """Files, folders, shards, datasets and images in memory, in their order. A key is a path, or else a position.

    Attributes:
        others: The files in the folders that are no images.
    """

    def __init__(self, images: Any, rules: PixelRules, first: int | None = None) -> None:
        """A chunk of a stream has the position of its `first` image, and reads its files at once."""
        self.source, self.classes, self.survey = "the images given", [], Survey(rules)
        self._first, self._items, self.others = first or 0, list[Any](), list[str]()
        is_drawn = is_stream(images)
        for given in [images] if _is_one(images) else images:
            if first is not None and (file := _file_now(given)):
                self._items.append(file)
            else:
                self._items += _items_of(_copied(given, rules) if is_drawn else given, self.others)
        if self.others:
            files = counted(len(self.others), "file that is no image", "files that are no images")
            log.warning("left out %s: %s.", files, first_few(self.others))

    def __len__(self) -> int:
        return len(self._items)

    def key(self, index: int) -> str:
        if isinstance(item := self._items[index], _Stored):
            return item.images.full_name(item.row) if isinstance(item.images, Dataset) else item.images.key(item.row)
        name = item.name if isinstance(item, _Opened) else item
        return name if isinstance(name, str) else f"image {self._first + index}"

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

    def file_stamps(self) -> list[int]:
        """A number for each image that changes with its file, or 0 if it has none."""
        files = ImageFiles(Path(), Path(), list(self.paths()))
        of_files = iter(files.stamps(np.arange(len(files))).tolist())
        return [
            (next(of_files) or _member_stamp(item)) if isinstance(item, str) else _stored_stamp(item)
            for item in self._items
        ]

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


def is_stream(images: Any) -> bool:
    """Whether its items are made as they are drawn, as those of a generator are."""
    return not (_is_one(images) or isinstance(images, Sequence | Set) or hasattr(images, "ndim"))


def in_chunks(stream: Iterable[Any], rules: PixelRules, size: int) -> Iterator[GivenImages]:
    """Each is drawn only when it is asked for."""
    failures: list[Exception] = []

    def until_it_fails() -> Iterator[Any]:
        try:
            for item in stream:  # noqa: UP028 - `yield from` would close the user's generator with this one
                yield item
        except Exception as error:  # The frames before it still get their results.
            failures.append(error)

    items, first = until_it_fails(), 0
    for item in items:
        yield (chunk := GivenImages(chain([item], islice(items, size - 1)), rules, first))
        first += len(chunk)
    if failures:
        raise failures[0]


def readable(chunk: GivenImages, on_error: str, workers: int | None) -> Dataset:
    """With "skip", those that can be read. There may be none, since the stream goes on."""
    try:
        return chunk if on_error == "raise" else screen(chunk, on_error, workers=workers)[0]
    except DataError as error:
        log.warning("skipping %s", error)
        return Subset(chunk, [])


def _is_one(images: Any) -> bool:
    is_one = isinstance(images, str | bytes) or not isinstance(images, Iterable) or getattr(images, "ndim", 4) in (2, 3)
    return is_one or hasattr(images, "read") or _is_dataset(images)


def _copied(item: Any, rules: PixelRules) -> Any:
    """A camera or Pillow's iterator fills one object again and again."""
    if isinstance(image := _image_of(item), Image.Image | memoryview) or hasattr(image, "__array__"):
        with suppress(DataError):  # It fails again in its turn, where it is named or skipped.
            return as_pixels(image, "", None, rules)
    return item


def _file_now(item: Any) -> _Opened | str | None:
    """A stream may write each frame to one file, or delete it. One that cannot be read fails again in its turn."""
    if not isinstance(path := _image_of(item), str | os.PathLike):
        return None
    if not (name := os.fspath(path)).lower().endswith(IMAGE_SUFFIXES) or Path(name).is_dir():
        return None
    try:
        return _Opened(os.fspath(Path(name)), read_encoded(Path(name)))
    except DataError:
        return name


def _stored_stamp(item: Any) -> int:
    return int(item.images.stamps(np.array([item.row]))[0]) if isinstance(item, _Stored) else 0


def _member_stamp(path: str) -> int:
    with suppress(DataError, OSError, ValueError):
        if place := locate(path):
            return hash(file_state(place.archive.status))
    return 0


def _is_dataset(given: object) -> bool:
    """Ours, torch's, or one of Hugging Face. A list or a pandas column is just gone through."""
    is_indexed = isinstance(given, Sized) and hasattr(given, "__getitem__")
    return is_indexed and (
        isinstance(given, Dataset) or hasattr(given, "column_names") or not isinstance(given, Iterable)
    )


def _items_of(given: Any, others: list[str]) -> list[Any]:
    if _is_dataset(given):
        return [(_Stored if isinstance(given, Dataset) else _Item)(given, row) for row in range(len(given))]
    if isinstance(image := _image_of(given), str | os.PathLike):
        return _items_at(image, others)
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


def _items_at(path: PathLike, others: list[str]) -> list[str | _Stored]:
    in_shards, has_files = images_at(path)
    files = map(os.fspath, find_images(path, [] if in_shards else others) if has_files else ())
    return [*files, *(_Stored(images, row) for images in in_shards for row in range(len(images)))]
