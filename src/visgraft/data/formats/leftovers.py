"""Accounting for the files under a path that a reading does not use."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from visgraft.core.errors import first_few
from visgraft.data.dataset import Dataset
from visgraft.data.targets.class_maps import ClassMaps

NOT_IMAGES = "files that are not images"
_PAPERWORK = re.compile(r"(?i)(^|/)(readme|licen[cs]e|copying|citation|notice|changelog)[^/]*$|\.(md|rst|pdf|bib)$")


def left_out(root: Path, what: str, names: Sequence[str]) -> list[str]:
    """A note, unless there are no `names`."""
    return [f"{root}: left out {what} ({len(names)}): {first_few(names)}."] if names else []


def untold(files: Sequence[str], notes: str) -> list[str]:
    """Without the files of each folder whose first a format's own `notes` name: those give the better reason."""
    firsts = dict(file.rpartition("/")[::2] for file in reversed(files))
    named = set(re.split(r"[\s,:/]+", f"{notes} ".replace(". ", " ")))
    return [file for file in files if firsts[file.rpartition("/")[0]] not in named]


def is_paperwork(file: str) -> bool:
    """Whether a file is written for people, so that nobody expects it to be trained on."""
    return _PAPERWORK.search(file) is not None


def unused_images(root: Path, images: Sequence[str], parts: Sequence[Dataset]) -> list[str]:
    """Those of the `images` under `root` that are no part's files."""
    used = {path for part in parts for paths in _spellings(root, part) for path in paths}
    masks = (path for part in parts if isinstance(part.truth, ClassMaps) for path in part.truth.paths())
    used.update(_plain(path.removeprefix(os.path.join(root, ""))) for path in masks)  # noqa: PTH118 - keeps the slash
    return [key for key in images if _plain(key) not in used]


def paths_under(root: Path, part: Dataset, images: Sequence[str]) -> list[str]:
    """For each sample, which of the `images` under `root` it shows, or ""."""
    key_of = {_plain(key): key for key in images}
    return [next((key_of[path] for path in paths if path in key_of), "") for paths in _spellings(root, part)]


def _spellings(root: Path, part: Dataset) -> Iterator[list[str]]:
    real_root = os.path.realpath(root)
    folder, files = part.files() or (root, ())
    # Both, since a link may lead to the folder from outside or from inside `root`.
    homes = dict.fromkeys((os.path.relpath(folder, root), os.path.relpath(os.path.realpath(folder), real_root)))
    for file in files:
        if os.path.isabs(file):  # noqa: PTH117 - a Path costs several times as much
            yield [_plain(os.path.relpath(os.path.realpath(file), real_root))]
        else:
            yield [_plain(f"{home}/{file}") for home in homes]


def _plain(path: str) -> str:
    """macOS and archives find a file by either spelling of an accent."""
    return unicodedata.normalize("NFC", os.path.normpath(path))
