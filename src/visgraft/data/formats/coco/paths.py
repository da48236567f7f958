"""Where the images of a COCO file are."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from visgraft.data.archives.path import exists, is_file

_FILES_TRIED = 16
_OF_ANOTHER_PLACE = re.compile(r"/|\.\./|[A-Za-z][\w+]*:/|.*\?d=")


def find_files(path: Path, files: list[str], *, as_written: bool) -> tuple[Path, list[str]]:
    """The first usual folder that holds the most of a sample of the images, and their paths from it.

    Unless they are wanted `as_written`, paths into a labelling tool's own storage are cut to the end that is here.
    """
    folders, sample = _usual_folders(path.absolute()), files[:: max(len(files) // _FILES_TRIED, 1)]
    counts = {folder: sum(is_file(folder / name) for name in sample) for folder in folders}
    folder = max(counts, key=counts.__getitem__)
    if as_written:
        return folder, files
    if not counts[folder]:
        ends = {each: sum(_existing_end(each, name) is not None for name in sample) for each in folders}
        if not ends[folder := max(ends, key=ends.__getitem__)]:
            return folder, files
    movable = (name for name in set(files) if not counts[folder] or _OF_ANOTHER_PLACE.match(name))
    moved = {name: end for name in movable if (end := _existing_end(folder, name) or _in_images(folder, name))}
    # Two images that differ only in their folders cannot both be the one file that is here.
    owners: dict[str, set[str]] = {}
    for name in files:
        owners.setdefault(moved.get(name, name), set()).add(name)
    return folder, [end if len(owners[end := moved.get(name, name)]) == 1 else name for name in files]


def _usual_folders(path: Path) -> list[Path]:
    beside = path.parent
    names = dict.fromkeys([path.stem.rpartition("_")[2], path.stem.partition("_")[2], path.stem])
    homes = [beside, beside.parent] if beside.name.lower().startswith("annotation") else [beside]
    named = [home / middle / name for home in homes for middle in ("", "images") for name in names if name]
    general = [home / name for home in (beside, beside.parent) for name in ("", "images", "data", "JPEGImages")]
    # Splits may reuse file names, so a folder named for this file comes before the general ones.
    return [folder for folder in named + general if exists(folder) and folder.is_dir()]


def _existing_end(folder: Path, name: str) -> str | None:
    return next((end for end in _ends(name) if is_file(folder / end)), None)


def _in_images(folder: Path, name: str) -> str | None:
    """For a file in which only some of the paths start at images/."""
    return (end := _existing_end(folder / "images", name)) and f"images/{end}"


def _ends(name: str) -> Iterator[str]:
    """The name, and its ever shorter ends. Label Studio serves a file as /data/local-files/?d=PATH."""
    yield name
    path = name.partition("?d=")[2] or (name.partition("?")[0] if "://" in name else name)
    for spelling in dict.fromkeys([path, unquote(path).replace("\\", "/")]):
        parts = [part for part in spelling.split("/") if part not in ("", "..")][-8:]
        yield from ("/".join(parts[start:]) for start in range(len(parts)))
