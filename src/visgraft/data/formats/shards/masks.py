"""Masks that are a second image of each sample."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.masks.class_lists import find_class_list
from visgraft.data.formats.shards.shard import ShardImages
from visgraft.data.formats.split_files import files_in
from visgraft.data.images.images import Images
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.mask_images import read_masks

_ROWS_TRIED = 8


class _Masks(Images):
    def __init__(self, photos: ShardImages, column: str) -> None:
        self.source, self._photos, self._column = photos.source, photos, column

    def __len__(self) -> int:
        return len(self._photos)

    def key(self, index: int) -> str:
        return self._photos.key(index)

    def stamp(self, index: int) -> int:
        return self._photos.stamp(index)

    def location(self, index: int) -> str:
        return f"{self._column!r} of {self._photos.location(index)}"

    def paths(self) -> Iterator[str]:
        return iter(())

    def encoded(self, index: int) -> bytes:
        shard, row = self._photos.place(index)
        if not (content := shard.other_image(self._column, row)):
            raise DataError(f"{shard.location(row)} has no mask in {self._column!r}. Add one, or remove the sample.")
        return content


def read_shard_masks(
    images: ShardImages, column: str, root: Path, options: DataOptions, notes: list[str], reading: str
) -> tuple[ClassMaps, NDArray[np.intp]]:
    """The maps, and the images that they are of. A shard that starts without masks, as a test split's may, has none."""
    has_masks = [any(each.other_image(column, row) for row in range(len(each))[:_ROWS_TRIED]) for each in images.shards]
    labelled = np.flatnonzero(np.repeat(has_masks, [len(shard) for shard in images.shards]))
    photos = images.select(labelled)
    listed = find_class_list(root, [file.name for file in files_in(root, "")])
    (truth,), more = read_masks([(photos, _Masks(photos, column))], listed, options.names, options.unlabelled, reading)
    notes += more
    return truth, labelled
