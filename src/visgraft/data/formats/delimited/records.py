"""JSON Lines and Parquet without images, such as the Hub's metadata files, as the lines of a CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from itertools import chain
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.core.extras import require_extra
from visgraft.data.archives.archive import file_state
from visgraft.data.archives.members import MAX_MEMBERS, unpacked_limit
from visgraft.data.formats.delimited.text import text_lines

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")

_MAX_COLUMNS, _ROWS_AT_ONCE = 10_000, 256


class HoldsBytesError(DataError):
    """A Parquet file has more than a table's cells."""


def holds_records(table: Path) -> bool:
    return table.suffix.lower() in RECORD_SUFFIXES


def record_lines(table: Path) -> Iterator[str]:
    """A header, and then a line for each line or row of the file."""
    header = _header(table, file_state(table.stat()))
    rows = ([_text(record.get(name)) for name in header] for record in _records(table))
    for cells in chain([header], rows):
        csv.writer(line := io.StringIO()).writerow(" ".join(cell.splitlines()) for cell in cells)
        yield line.getvalue()


@lru_cache(maxsize=64)
def _header(table: Path, state: object) -> list[str]:
    """Any line may bring a new key, but all rows of Parquet have the same."""
    names: dict[str, object] = {}
    for record in _records(table):
        names |= record
        if len(names) > _MAX_COLUMNS:
            raise DataError(f"{table} has over {_MAX_COLUMNS:,} different keys. Give each line the same keys.")
        if table.suffix.lower() == ".parquet":
            break
    return list(names)


def _records(table: Path) -> Iterable[dict[str, object]]:
    return _parquet_rows(table) if table.suffix.lower() == ".parquet" else _json_objects(table)


def _json_objects(table: Path) -> Iterator[dict[str, object]]:
    with closing(text_lines(table)) as lines:
        for number, line in enumerate(lines, 1):
            try:
                if not isinstance(record := json.loads(line.strip() or "{}"), dict):
                    raise ValueError("it is no object")
                yield dict(_fields(record, ""))
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"cannot read line {number} of {table}: {error}. Write one JSON object there."
                ) from error


def _fields(record: dict[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for name, cell in record.items():
        yield from _fields(cell, f"{prefix}{name}.") if isinstance(cell, dict) else [(prefix + name, cell)]


def _parquet_rows(table: Path) -> Iterator[dict[str, object]]:
    require_extra("parquet", f"reading {table}", "pyarrow.parquet", error=DataError)
    import pyarrow.parquet

    try:
        with table.open("rb") as stream, pyarrow.parquet.ParquetFile(stream, buffer_size=2**16) as file:
            leaves = map(file.schema.column, range(len(file.schema)))
            if any(leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE" for leaf in leaves):
                raise HoldsBytesError(f"{table} holds bytes, so it is no label table. Leave --format out.")
            size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
            if file.metadata.num_rows > MAX_MEMBERS or size > unpacked_limit(table.stat().st_size):
                raise DataError(f"{table} unpacks past the limit for a Parquet file. Divide it, or save it as CSV.")
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                rows = pyarrow.Table.from_batches([batch])
                while any(map(pyarrow.types.is_struct, rows.schema.types)):
                    rows = rows.flatten()
                yield from rows.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"cannot read {table}: {str(error).strip():.200}. Download or write it again.") from error


def _text(cell: object) -> str:
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell)
