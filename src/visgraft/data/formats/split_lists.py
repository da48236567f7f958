"""Text files that list the images of a split, wherever near the top of a dataset they lie."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from visgraft.data.formats.delimited.names import named_splits
from visgraft.data.formats.split_files import choose_split_files, files_in, first_bytes
from visgraft.data.images.listing import IMAGE_SUFFIXES, visible_entries

_DEPTH = 3
# More folders than this are classes or videos, and more files are one for each image.
_MOST_TRIED = 30


def find_split_lists(home: Path, stems: Callable[[], Collection[str]]) -> dict[str | None, Path]:
    """The lists nearest to `home`. Their lines are paths or names of images, or some of the images' `stems`."""
    level = [home]
    for _ in range(_DEPTH):
        if found := {file: file.stem for folder in level for file in _named_lists(folder) if _lists(file, stems)}:
            return choose_split_files(found, home)
        # A split's own folder says more than a list in it.
        inner = ([each.name for each in visible_entries(folder) if each.is_dir()] for folder in level)
        level = [
            folder / name
            for folder, names in zip(level, inner, strict=True)
            for name in sorted(names)
            if len(names) <= _MOST_TRIED and not named_splits(name)
        ]
    return {}


def is_image_list(path: Path) -> bool:
    """Whether a text file starts with the paths of images, and nothing else."""
    lines = _first_lines(path)
    return bool(lines) and all(line.lower().endswith(IMAGE_SUFFIXES) for line in lines)


def _named_lists(folder: Path) -> list[Path]:
    files = [file for file in files_in(folder, ".txt") if len(named_splits(file.stem)) == 1]
    return [file for file in files if len(files) <= _MOST_TRIED or not re.search("[0-9]", file.stem)]


def _lists(file: Path, stems: Callable[[], Collection[str]]) -> bool:
    names = (line.replace("\\", "/").rpartition("/")[2] for line in _first_lines(file))
    return is_image_list(file) or any(name in stems() for name in names)


def _first_lines(path: Path) -> list[str]:
    """Without its zero bytes UTF-16 shows as well, and is then refused by name."""
    text = first_bytes(path, 4096).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    return [line.strip() for line in text.splitlines() if line.strip()][:3]
