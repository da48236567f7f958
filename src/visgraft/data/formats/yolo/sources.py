"""Which images make up each split of a YOLO dataset."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.split_files import choose_split_files, files_in, first_bytes, read_lines
from visgraft.data.formats.yolo.description import Description
from visgraft.data.formats.yolo.places import LabelFiles, existing, locate, split_of
from visgraft.data.images.listing import IMAGE_SUFFIXES, list_images

# The names of the image files in each folder.
Folders = dict[Path, set[str]]


@dataclass
class Sources:
    splits: dict[str | None, Folders] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def described_sources(description: Description, home: Path) -> Sources:
    """The splits that a YAML file in the folder `home` names."""
    sources, file = Sources(), description.file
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
    lists = {file: file.stem for file in files_in(home, ".txt") if split_of(file.stem) and is_image_list(file)}
    if lists:
        return Sources({split: listed_images(file, [home]) for split, file in choose_split_files(lists, home).items()})
    sources, left_out = Sources(), []
    folders = _under(home)
    split_by_folder = {folder: _split_along(folder.parts[len(home.parts) :]) for folder in folders}
    labelled = {folder for folder, names in folders.items() if labels.of(folder, names)}
    has_splits = any(split_by_folder[folder] for folder in labelled)
    for folder, split in split_by_folder.items():
        if split if has_splits else folder in labelled:
            sources.splits.setdefault(split, {})[folder] = folders[folder]
        else:
            left_out.append(folder)
    if left_out:
        count, why = sum(len(folders[folder]) for folder in left_out), "split" if has_splits else "label files"
        where = first_few(folder.name for folder in left_out)
        sources.notes.append(f"{home}: left out {count} images in folders with no {why}: {where}.")
    return sources


def is_image_list(path: Path) -> bool:
    """Whether a text file starts with the paths of images, and nothing else."""
    lines = first_bytes(path, 4096).decode("utf-8", "replace").strip().lower().splitlines()[:3]
    return bool(lines) and all(line.strip().endswith(IMAGE_SUFFIXES) for line in lines if line.strip())


def listed_images(file: Path, bases: list[Path], lines: Iterable[tuple[int, str]] | None = None) -> Folders:
    """The images that a list names. A missing one stays, to be reported with the damaged ones."""
    folders: Folders = defaultdict(set)
    known: dict[str, Path] = {}
    for number, line in read_lines(file) if lines is None else lines:
        written, _, name = line.replace("\\", "/").rpartition("/")
        if not name.lower().endswith(IMAGE_SUFFIXES) or "\0" in line:
            raise DataError(f"{file}, line {number}: {line[:200]!r} is not the path of an image. Write one a line.")
        if written not in known:
            starts = [file.parent, *bases] if line.startswith(".") else [*bases, file.parent]
            image = locate(line, starts)
            if (folder := image.parent if image else locate(written, starts)) is None or not folder.is_dir():
                raise DataError(f"{file}, line {number}: there is no {line[:200]!r} in {starts[0]}. Correct the path.")
            known[written] = folder
        folders[known[written]].add(name)
    return folders


def _under(top: Path) -> Folders:
    names: dict[str, set[str]] = defaultdict(set)
    for key in list_images(top)[0]:
        folder, _, name = key.rpartition("/")
        names[folder].add(name)
    return {top / folder: each for folder, each in names.items()}


def _split_along(parts: Iterable[str]) -> str | None:
    return next(filter(None, map(split_of, parts)), None)
