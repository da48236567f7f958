"""Accounting for the files under a path that a reading does not use."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from visgraft.core.errors import first_few
from visgraft.data.dataset import Dataset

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


def unused_images(root: Path, images: Sequence[str], parts: Iterable[Dataset]) -> list[str]:
    """Those of the `images` under `root` that are no part's files."""
    used: set[str] = set()
    real_root = os.path.realpath(root)
    for part in parts:
        folder, files = part.files() or (root, ())
        # Both spellings, since a link may lead to the folder from outside or from inside `root`.
        homes = {os.path.relpath(folder, root), os.path.relpath(os.path.realpath(folder), real_root)}
        for file in files:
            if os.path.isabs(file):  # noqa: PTH117 - a Path costs several times as much
                used.add(os.path.relpath(os.path.realpath(file), real_root))
            else:
                used.update(os.path.normpath(f"{home}/{file}") for home in homes)
    return [key for key in images if os.path.normpath(key) not in used]
