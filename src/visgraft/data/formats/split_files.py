"""Finding and reading the files that describe splits, such as `instances_val2017.json` or `train.txt`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from visgraft.core.console import log
from visgraft.core.errors import DataError, first_few
from visgraft.data.images.listing import visible_entries
from visgraft.data.splits import SPLITS, split_name


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """The files directly in `folder` with one of these endings in any letter case, sorted."""
    names = (each.name for each in visible_entries(folder) if each.name.lower().endswith(suffixes) and each.is_file())
    return sorted(folder / name for name in names)


def subfolder(folder: Path, name: str) -> Path | None:
    """The folder in `folder` that has the lower-case `name` in any letter case."""
    found = (folder / entry.name for entry in visible_entries(folder) if entry.name.lower() == name and entry.is_dir())
    return min(found, default=None)


def first_bytes(path: Path, count: int = 2**20) -> bytes:
    """The start of a file, to tell its kind by. An unreadable file is of no kind."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError:
        return b""


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a list that are not blank, stripped, with their numbers from 1."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ((number, line.strip()) for number, line in enumerate(file, 1) if not line.isspace())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}. Check the path and permissions.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def choose_split_files(names: Mapping[Path, str], folder: Path) -> dict[str | None, Path]:
    """One file a split, by the words in the name given for each. A lone file that names no split is under None."""
    chosen: dict[str | None, Path] = {}
    splits_of = {path: set(map(split_name, re.findall("[A-Za-z]+", name))) - {None} for path, name in names.items()}
    for split in SPLITS:
        candidates = [path for path, splits in splits_of.items() if splits == {split}]
        candidates = [path for path in candidates if split_name(names[path])] or candidates
        if len(candidates) > 1:
            listed = first_few(path.relative_to(folder) for path in candidates)
            raise DataError(f"{folder} has several files for the {split} split: {listed}. Name the file to open.")
        if candidates:
            chosen[split] = candidates[0]
    rest = [path for path in names if path not in chosen.values()]
    listed = first_few(path.relative_to(folder) for path in rest)
    if not chosen and len(rest) > 1:
        raise DataError(f"{folder} holds {listed}, and none is named for train, val or test. Name the file to open.")
    if chosen and rest:
        log.info("%s: not opening %s. To use one, name the file.", folder, listed)
    return chosen or {None: rest[0]}
