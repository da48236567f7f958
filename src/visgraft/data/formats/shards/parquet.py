"""Parquet as the Hugging Face Hub holds it: a row an image, with the names of classes in the schema's metadata."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from visgraft.core.errors import DataError, first_few, suggest
from visgraft.data.archives.archive import file_state
from visgraft.data.archives.members import MAX_MEMBERS, unpacked_limit
from visgraft.data.archives.path import is_file
from visgraft.data.archives.ranges import FileRanges
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.shards.binary_column import BinaryColumn, open_parquet, read_leaf
from visgraft.data.formats.shards.scratch import too_large
from visgraft.data.formats.shards.shard import Shard, distinct_names
from visgraft.data.images.decode import read_encoded
from visgraft.data.images.listing import starts_as_image

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData, ParquetFile

_LIST_LEVEL = re.compile(r"\.list\.(element|item)(?=\.|$)")
_ROWS_AT_ONCE, _ROWS_TRIED = 4096, 8


class ParquetShard(Shard):
    """A key is the row's number from 0, and then the image's file name if the row has one."""

    def __init__(self, path: Path, options: DataOptions) -> None:
        super().__init__(path)
        with open_parquet(self.ranges) as file:
            self._check_size(file.metadata)
            features = _features(file)
            # Where the path of a column differs from its name, it is by the levels that Parquet gives to a list.
            leaves = [file.schema.column(number) for number in range(len(file.schema))]
            self._leaves = {_LIST_LEVEL.sub("", leaf.path): leaf.path for leaf in leaves}
            binary = _binary_columns(file, features)
            columns = {name: BinaryColumn(self.ranges, file.metadata, number) for name, number in binary.items()}
            rows = self._rows = file.metadata.num_rows
            lacks_bytes = {name: _has_nulls(file.metadata, number) for name, number in binary.items()}
        images = [name for name in columns if self._is_image(name, features) or _holds_images(columns[name], rows)]
        name = self._image_column(images, options.path_column)
        self._bytes, self.other_images = columns[name], [other for other in images if other != name]
        self._others = {other: columns[other] for other in self.other_images}
        taken = {each + field for each in columns for field in ("", ".bytes", ".path")}
        self.columns = {each: _class_names(features.get(each)) for each in self._leaves if each not in taken}
        files = self.cells(f"{name}.path") if f"{name}.path" in self._leaves else [None] * rows
        self.set_keys([f"{row}/{_file_name(file)}".removesuffix("/") for row, file in enumerate(files)])
        # `Dataset.to_parquet` leaves images that are files where they are.
        self._links = files if lacks_bytes[name] else None

    def location(self, index: int) -> str:
        _, _, file = self.key(index).partition("/")
        return f"row {index} of {self.path}" + (f" ({file})" if file else "")

    def encoded(self, index: int) -> bytes:
        if (content := self._bytes.read(index)) is not None:
            return content
        if linked := self._linked_file(index):
            return read_encoded(linked)
        raise DataError(
            f"{self.location(index)} holds no image, and no path that leads to one. "
            "Write the data with the bytes of its images, as `push_to_hub` does."
        )

    def other_image(self, name: str, index: int) -> bytes | None:
        return self._others[name].read(index) if name in self._others else None

    def stamp(self, index: int) -> int:
        if linked := self._linked_file(index):
            return hash((super().stamp(index), *file_state(linked.stat()))) & (2**63 - 1)
        return super().stamp(index)

    def cells(self, column: str, limit: int | None = None) -> list[object]:
        if column not in self._leaves:
            return [None] * len(range(len(self))[:limit])
        with open_parquet(self.ranges) as file:
            batches = read_leaf(file, self._leaves[column], limit or _ROWS_AT_ONCE)
            cells = list(islice(chain.from_iterable(values.to_pylist() for values in batches), limit))
        if limit is None and len(cells) != self._rows:
            raise DataError(
                f"{self.path} is damaged: {column!r} has {len(cells)} of its {self._rows} rows. Download it again."
            )
        if self._leaves[column] != column:
            cells = list(map(_out_of_structs, cells))
        if names := self.columns.get(column):
            return [self._named(cell, names, column, row) for row, cell in enumerate(cells)]
        return cells

    def _named(self, cell: object, names: list[str], column: str, row: int) -> object:
        if isinstance(cell, list):
            return [self._named(each, names, column, row) for each in cell]
        if cell is None or cell == -1:
            return None
        if not isinstance(cell, int) or not 0 <= cell < len(names):
            raise DataError(
                f"{self.location(row)} has the {column} {cell!r:.40}, but the file declares {len(names)} classes, "
                "numbered from 0. Correct the row, or write -1 for no label."
            )
        return names[cell]

    def _linked_file(self, index: int) -> Path | None:
        if self._links is None or not (file := self._links[index]):
            return None
        homes = (self.path.parent, self.path.parent.parent)
        return next((home / str(file) for home in homes if is_file(home / str(file))), None)

    def _is_image(self, name: str, features: dict[str, dict[str, object]]) -> bool:
        return name in features or {f"{name}.bytes", f"{name}.path"} <= self._leaves.keys()

    def _image_column(self, images: list[str], named: str | None) -> str:
        usual = [name for name in images if name.lower() in ("image", "img", "pixel_values")]
        if named in images or (named is None and len(usual or images) == 1):
            return named or (usual or images)[0]
        if not images:
            raise DataError(
                f"{self.path} has no column with an image in each row; it has {first_few(self._leaves, 12)}. "
                "If it lists files, pass --format table for what keeps it from being read."
            )
        raise DataError(
            f"{self.path} has images in {first_few(map(repr, images))}.{suggest(named, images) if named else ''} "
            "Choose one of those columns with the path_column option."
        )

    def _check_size(self, metadata: "FileMetaData") -> None:
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        if metadata.num_rows != sum(abs(group.num_rows) for group in groups):
            raise DataError(f"{self.path} is damaged: its counts of rows disagree. Download or write it again.")
        if metadata.num_rows > min(MAX_MEMBERS, max(2**20, self.ranges.size)):
            raise DataError(
                f"{self.path} has {metadata.num_rows:,} rows, past the limit of {MAX_MEMBERS:,} and of one for each "
                "of its bytes. Divide it into shards."
            )
        if sum(group.total_byte_size for group in groups) > unpacked_limit(self.ranges.size):
            raise too_large(self.ranges)


def holds_images(path: Path, options: DataOptions) -> bool:
    """Whether a Parquet file may be more than a table."""
    with open_parquet(FileRanges(path)) as file:
        return bool(_binary_columns(file, _features(file)))


def _binary_columns(file: "ParquetFile", features: dict[str, dict[str, object]]) -> dict[str, int]:
    """The leaf of each column that may hold an image a row."""
    leaves = {number: file.schema.column(number) for number in range(len(file.schema))}
    return {
        name: number
        for number, leaf in leaves.items()
        if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE" and not leaf.max_repetition_level
        if features.get(name := leaf.path.removesuffix(".bytes"), {}).get("_type", "Image") == "Image"
    }


def _has_nulls(metadata: "FileMetaData", number: int) -> bool:
    statistics = (metadata.row_group(group).column(number).statistics for group in range(metadata.num_row_groups))
    return any(each is not None and each.null_count for each in statistics)


def _holds_images(column: BinaryColumn, rows: int) -> bool:
    return not rows or any(starts_as_image(column.read(row) or b"") for row in range(min(rows, _ROWS_TRIED)))


def _features(file: "ParquetFile") -> dict[str, dict[str, object]]:
    """What the `datasets` library declares for each column, but for plain values."""
    try:
        return dict(_declared(json.loads(file.metadata.metadata[b"huggingface"])["info"]["features"], ""))
    except (TypeError, LookupError, ValueError, RecursionError):
        return {}


def _declared(feature: object, name: str) -> Iterator[tuple[str, dict[str, object]]]:
    if isinstance(feature, list):
        yield from _declared(feature[0], name)
    elif isinstance(feature, dict) and not isinstance(feature.get("_type"), str):
        for field, inner in feature.items():
            yield from _declared(inner, f"{name}.{field}" if name else field)
    elif isinstance(feature, dict) and "feature" in feature:
        yield from _declared(feature["feature"], name)
    elif isinstance(feature, dict) and feature["_type"] != "Value":
        yield name, feature


def _class_names(feature: dict[str, object] | None) -> list[str] | None:
    if feature is None or feature["_type"] != "ClassLabel" or not isinstance(names := feature.get("names"), list):
        return None
    return distinct_names(list(map(str, names)))


def _out_of_structs(cell: object) -> object:
    if isinstance(cell, dict):
        return _out_of_structs(next(iter(cell.values())))
    return list(map(_out_of_structs, cell)) if isinstance(cell, list) else cell


def _file_name(path: object) -> str:
    return path.replace("\\", "/").rpartition("/")[2] if isinstance(path, str) else ""
