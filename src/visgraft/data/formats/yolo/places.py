"""Where a YOLO dataset's files are: paths that were written on another machine, and the labels of a folder."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from visgraft.data.archives.path import exists
from visgraft.data.formats.split_files import files_in
from visgraft.data.images.listing import visible_entries
from visgraft.data.splits import split_name

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")

_LABEL_FOLDERS = ("labels", "label", "annotations")
_LABEL_WORD = re.compile(r"(?:(?:labels?|ann(?:ot(?:ation)?)?s?|txts?|yolo|b?box(?:es)?|gt)[\W_]?)+")


def split_of(name: str) -> str | None:
    """The split that a name such as train2017 or obj_valid_data tells."""
    splits = set(map(split_name, re.findall("[A-Za-z]+", name))) - {None}
    return splits.pop() if len(splits) == 1 else None


def locate(text: str, bases: Sequence[Path]) -> Path | None:
    return next(existing(text, bases), None)


def existing(text: str, bases: Sequence[Path]) -> Iterator[Path]:
    """What exists of `text` in each base, and then of its ever shorter ends.

    The ends find what was written for another place: /content/set/train, Darknet's data/obj, Roboflow's ../train.
    """
    parts = [part for part in text.replace("\\", "/").split("/") if part not in ("", ".")]
    # Without its split, the path of a missing test/images would lead to another split's images.
    last = max((index for index, part in enumerate(parts) if split_name(part)), default=max(len(parts) - 1, 0))
    ends = [["/", *parts]] if text.startswith("/") else []
    for end in ends + [parts[start:] for start in range(last + 1)]:
        for path in bases:
            for part in end:
                path = path.parent if part == ".." else path / part
            if exists(path):
                yield path


class LabelFiles:
    """Finds the label files of images, listing each folder once."""

    def __init__(self) -> None:
        self._listed: dict[Path, dict[str, Path]] = {}

    def of(self, folder: Path, images: Collection[str]) -> dict[str, Path]:
        """All text files, by stem, of the first usual place that has one for any of the `images` in `folder`."""
        for place in _label_places(folder):
            if place not in self._listed:
                self._listed[place] = {file.stem: file for file in files_in(place, ".txt")}
            if any(label_file(image, self._listed[place]) for image in images):
                return self._listed[place]
        return {}


def label_file(image: str, files: dict[str, Path]) -> Path | None:
    return files.get(image.rpartition(".")[0]) or files.get(image)


def _label_places(folder: Path) -> Iterator[Path]:
    # images/train has its labels in labels/train.
    top = next((each for each in (folder, *folder.parents) if each.name.lower() in IMAGE_FOLDERS), None)
    for labels in _label_folders(top.parent) if top else ():
        assert top is not None
        if (place := labels.joinpath(*folder.parts[len(top.parts) :])).is_dir():
            yield place
    yield folder
    yield from _label_folders(folder)


def _label_folders(folder: Path) -> list[Path]:
    """The usual names first, and then a lone one like them, such as yolo_labels."""
    names = {entry.name.lower(): folder / entry.name for entry in visible_entries(folder) if entry.is_dir()}
    usual = [names[name] for name in _LABEL_FOLDERS if name in names]
    alike = [path for name, path in names.items() if _LABEL_WORD.fullmatch(name) and path not in usual]
    return usual + (alike if len(alike) == 1 else [])
