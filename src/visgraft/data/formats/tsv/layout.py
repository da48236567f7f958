"""Which files make up a TSV dataset: its YAML, or the usual names beside an image TSV."""

import re
import reprlib
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.core.documents import MAX_BYTES, read_document
from visgraft.core.errors import ConfigError, DataError, suggest
from visgraft.core.pixel_rules import PixelRules
from visgraft.data.archives.path import is_file
from visgraft.data.formats.split_files import read_lines

FORMAT_KEY = "visgraft_format"
# Version 2 adds tags, values, masks and pixel rules. Other packs are written as version 1, which earlier releases open.
FORMAT_VERSION = 2
TASK_KEY = "visgraft_task"
PIXELS_KEY = "visgraft_pixels"

_KEYS = ("img", "label", "hw", "linelist", "labelmap", "composite")
_BACKGROUND = "__background__"
_MAX_LABELMAP_BYTES = 16 * 2**20


@dataclass(frozen=True)
class TsvLayout:
    """`labels` and `sizes` are empty, or have one file for each shard in `images`."""

    source: Path
    images: list[Path]
    labels: list[Path]
    sizes: list[Path]
    labelmap: Path | None = None
    linelist: Path | None = None
    composite: bool = False
    task: str | None = None
    pixel_rules: PixelRules | None = None


def read_layout(path: Path) -> TsvLayout:
    """The layout of a dataset YAML or of an image TSV."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return _read_yaml(path)
    labels, sizes, labelmap = (companions(path, kind) for kind in ("label", "hw", "labelmap"))
    return TsvLayout(path, [path], labels, sizes, next(iter(labelmap), None))


def companions(images: Path, kind: str) -> list[Path]:
    """`x.label.tsv` and the like for `x.tsv` or `x.img.tsv`, if it exists."""
    path = images.with_name(f"{images.stem.removesuffix('.img')}.{kind}.tsv")
    return [path] if path.is_file() else []


def read_labelmap(path: Path) -> dict[int, str]:
    """Class names by the number that the file gives them, in that order. A list of names counts from 0."""
    if path.suffix.lower() != ".json":
        names = dict(enumerate(line for _, line in read_lines(path)))
    else:
        document = _read_document(path, _MAX_LABELMAP_BYTES)
        numbers = document.get("label_to_idx", document) if isinstance(document, dict) else None
        if not isinstance(numbers, dict) or not all(type(number) is int for number in numbers.values()):
            raise DataError(f'{path} is not a labelmap. It must look like {{"label_to_idx": {{"cat": 1, "dog": 2}}}}.')
        names = dict(sorted((number, name) for name, number in numbers.items()))
        if len(names) < len(numbers):
            raise DataError(f"{path} gives one number to several classes. Give each its own.")
        if names.get(0) == _BACKGROUND:
            del names[0]
    seen = set()
    for name in names.values():
        if name in seen:
            raise DataError(f"{path} lists the class {name!r} twice. Give each class its own name.")
        seen.add(name)
    return names


def read_linelist(path: Path, counts: list[int], composite: bool) -> NDArray[np.int64]:
    """The chosen rows, numbered straight through shards that have `counts` rows."""
    firsts = np.cumsum([0, *counts]).tolist()
    chosen = array("q")
    for number, line in read_lines(path):
        cells = line.split()
        try:
            shard, row = (int(cells[0]), int(cells[1])) if composite else (0, int(cells[0]))
        except (ValueError, IndexError):
            form = "a shard, a tab and a row" if composite else "a row number"
            raise DataError(f"{path}, line {number}: {line[:80]!r} is not {form}. Mend or remove the line.") from None
        if not 0 <= shard < len(counts):
            raise DataError(f"{path}, line {number}: there is no shard {shard} among {len(counts)}. They count from 0.")
        if not 0 <= row < counts[shard]:
            raise DataError(f"{path}, line {number}: there is no row {row} among {counts[shard]}. They count from 0.")
        chosen.append(firsts[shard] + row)
    return np.frombuffer(chosen, np.int64)


def _read_yaml(path: Path) -> TsvLayout:
    document = _read_document(path)
    if not isinstance(document, dict):
        document = {}
    if document.get(FORMAT_KEY, 1) not in range(1, FORMAT_VERSION + 1):
        raise DataError(f"{path} was packed in a newer format than version {FORMAT_VERSION}. Upgrade visgraft.")
    for key in map(str, document):
        # Other tools add keys of their own, so only a near miss of a key that is absent counts as a mistake.
        meant = re.sub("[-_ ]|s$", "", key.lower())
        if meant in _KEYS and meant not in document:
            raise DataError(f"{path} has the unknown key {key!r}.{suggest(meant, [meant])}")
    if not document.get("img"):
        raise DataError(f"{path} is not a TSV dataset: it has no `img`. Add `img: train.tsv`, naming the image file.")
    composite = str(document.get("composite")).lower() in ("true", "yes", "1")
    files = {key: _find(document[key], path.parent, f"{path}, {key}") for key in _KEYS[:5] if document.get(key)}
    images, labels, sizes = (
        [] if key not in files else _read_shard_list(files[key], path.parent) if composite else [files[key]]
        for key in _KEYS[:3]
    )
    for key, shards in (("label", labels), ("hw", sizes)):
        if key in files and len(shards) != len(images):
            raise DataError(
                f"{files[key]} lists {len(shards)} shards, but {files['img']} lists {len(images)}. "
                "List the same shards in the same order."
            )
    task = str(document[TASK_KEY]) if TASK_KEY in document else None
    try:
        rules = PixelRules.from_json(document[PIXELS_KEY]) if PIXELS_KEY in document else None
    except ValueError as error:
        raise DataError(f"{path}, {PIXELS_KEY}: {error}. Mend it, or pack the data again.") from error
    return TsvLayout(path, images, labels, sizes, files.get("labelmap"), files.get("linelist"), composite, task, rules)


def _read_shard_list(path: Path, root: Path) -> list[Path]:
    return [_find(line, root, f"{path}, line {number}") for number, line in read_lines(path)]


def _find(name: Any, root: Path, place: str) -> Path:
    """A path is relative to the YAML or, as the other tools allow, to the working folder."""
    if not isinstance(name, str):
        raise DataError(f"{place}: {reprlib.repr(name)} is not a path. Name one file.")
    portable = name.replace("\\", "/")
    # A bare name is not looked for in the working folder, where it would be another dataset's file.
    for path in (root / portable, *([Path(portable)] if "/" in portable else [])):
        if is_file(path):
            return path
    raise DataError(f"{place}: there is no file {root / portable[:300]}. Correct the path.")


def _read_document(path: Path, limit: int = MAX_BYTES) -> Any:
    try:
        return read_document(path, limit)
    except ConfigError as error:
        raise DataError(str(error)) from error
