"""Which images make up each split of a YOLO dataset."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.delimited import search
from visgraft.data.formats.split_files import choose_split_files, files_in, first_bytes, read_lines
from visgraft.data.formats.yolo.description import Description
from visgraft.data.formats.yolo.labels import starts_with_a_box
from visgraft.data.formats.yolo.places import LabelFiles, existing, locate, split_of
from visgraft.data.images.listing import IMAGE_SUFFIXES, list_images
from visgraft.data.splits import split_name

# The names of the image files in each folder.
Folders = dict[Path, set[str]]


@dataclass
class Sources:
    splits: dict[str | None, Folders] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def described_sources(description: Description, home: Path) -> Sources:
    """The splits that a YAML file in the folder `home` names."""
    sources, file = Sources(), description.file
    # A folder such as config/ has the data beside it.
    first = next(iter(description.entries.values()))[0]
    if not locate(f"{description.prefix}/{first}".lstrip("/"), [home]) and not list_images(home)[0]:
        home = home.parent if locate(first, [home.parent]) else home
    root = (description.prefix and locate(description.prefix, [home])) or home
    bases = list(dict.fromkeys([root, home]))
    for split, entries in description.entries.items():
        for entry in entries:
            found = list(existing(entry, bases))
            # Roboflow's ../train is its own train, even if another dataset was unpacked in the folder above.
            own = [path for path in found if entry.startswith("..") and path.is_relative_to(home) and path != home]
            if (path := next(iter(own or found), None)) is None:
                missing = f"{file}: {split} is {entry[:200]!r}, and there is no such folder or list in {root}."
                # Roboflow names a test folder even where it exports none.
                if split != "test":
                    raise DataError(f"{missing} Correct the path or remove it. Nothing is ever downloaded.")
                sources.notes.append(f"{missing} It is left out.")
                continue
            folders = _under(path) if path.is_dir() else listed_images(path, bases)
            for folder, names in folders.items():
                sources.splits.setdefault(split, {}).setdefault(folder, set()).update(names)
    return sources


def found_sources(home: Path, labels: LabelFiles) -> Sources:
    """The splits of a folder that nothing describes: its lists of images, or else the folders that have labels."""
    folders, left_out = _under(home), []
    sources = Sources({split: listed_images(file, [home]) for split, file in _lists_in(home).items()})
    lists = set(sources.splits)
    for listed in sources.splits.values():
        folders |= {folder: folders[folder] - names for folder, names in listed.items() if folder in folders}
    folders = {folder: names for folder, names in folders.items() if names}
    split_by_folder = {folder: _split_along(folder.parts[len(home.parts) :]) for folder in folders}
    labelled = {folder for folder, names in folders.items() if labels.of(folder, names)}
    has_splits = any(split_by_folder[folder] for folder in labelled)
    for folder, split in split_by_folder.items():
        if lists:  # They leave the rest to the splits that have none.
            if folder in labelled and (split or "train") not in lists:
                sources.splits.setdefault(split or "train", {})[folder] = folders[folder]
        elif split if has_splits else folder in labelled:
            sources.splits.setdefault(split, {})[folder] = folders[folder]
        else:
            left_out.append(folder)
    if left_out:
        count, why = sum(len(folders[folder]) for folder in left_out), "split" if has_splits else "label files"
        where = first_few(folder.name for folder in left_out)
        sources.notes.append(f"{home}: left out {count} images in folders with no {why}: {where}.")
    return sources


def _lists_in(home: Path) -> dict[str | None, Path]:
    """Beside a list of images, its partners count even if their lines have no endings."""
    named = [file for file in files_in(home, ".txt") if split_of(file.stem)]
    if not (found := list(filter(is_image_list, named))):
        return {}
    found += [file for file in named if split_name(file.stem) and any(read_lines(file)) and not starts_with_a_box(file)]
    return choose_split_files({file: file.stem for file in found}, home)


def is_image_list(path: Path) -> bool:
    """Whether a text file starts with the paths of images, and nothing else."""
    lines = first_bytes(path, 4096).decode("utf-8", "replace").strip().lower().splitlines()[:3]
    return bool(lines) and all(line.strip().endswith(IMAGE_SUFFIXES) for line in lines if line.strip())


def listed_images(file: Path, bases: list[Path], lines: Iterable[tuple[int, str]] | None = None) -> Folders:
    """The images that a list names. A missing one stays, to be reported with the damaged ones."""
    folders: Folders = defaultdict(set)
    known: dict[str, Path | None] = {}
    sought: dict[str, int] = {}
    for number, line in read_lines(file) if lines is None else lines:
        written, _, name = (line := line.replace("\\", "/")).rpartition("/")
        has_ending = name.lower().endswith(IMAGE_SUFFIXES) and "\0" not in line
        if has_ending and written not in known:
            starts = [file.parent, *bases] if line.startswith(".") else [*bases, file.parent]
            image = locate(line, starts)
            folder = image.parent if image else locate(written, starts) if written.strip(".") else None
            known[written] = folder if folder and folder.is_dir() else None
        if has_ending and (folder := known[written]):
            folders[folder].add(name)
        else:
            sought.setdefault(line.removeprefix("./"), number)
    for key in _searched(file, bases[0], sought) if sought else ():
        written, _, name = key.rpartition("/")
        folders[bases[0] / written].add(name)
    return folders


def _searched(file: Path, top: Path, lines: dict[str, int]) -> list[str]:
    """The images under `top` of lines that lack their folder or their ending."""
    images = list_images(top)[0]
    found = {name for names in search.matches(lines, images).values() for name in names}
    for line, number in lines.items():
        if line not in found and (not line.lower().endswith(IMAGE_SUFFIXES) or "\0" in line):
            raise DataError(f"{file}, line {number}: {line[:200]!r} is not the path of an image. Write one a line.")
        if not found:
            raise DataError(f"{file}, line {number}: there is no {line[:200]!r} in {top}. Correct the path.")
    return search.locate(list(lines), images, file, split_of(file.stem))


def _under(top: Path) -> Folders:
    names: dict[str, set[str]] = defaultdict(set)
    for key in list_images(top)[0]:
        folder, _, name = key.rpartition("/")
        names[folder].add(name)
    return {top / folder: each for folder, each in names.items()}


def _split_along(parts: Iterable[str]) -> str | None:
    return next(filter(None, map(split_of, parts)), None)
