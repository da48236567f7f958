"""VOC files in folders of any name, and the images that they belong to."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from posixpath import basename, dirname, splitext

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.names import is_plain_folder
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.split_files import first_bytes
from visgraft.data.targets.boxes import Boxes

FILES_TRIED = 20

# Fewer XML files than this share of the images are strays, unless the user asks for boxes.
_LEAST_SHARE = 0.1


def search_voc(path: Path, images: Sequence[str], files: Sequence[str], options: DataOptions) -> str | None:
    found = annotation_files(path, images, files)
    is_asked = options.task == Boxes.task or options.format or options.prefer
    if found and (is_asked or len(found) >= _LEAST_SHARE * len(images)):
        return f"VOC annotations such as {found[0]}"
    return next((f"CVAT's {file}" for file in _xml(files)[:FILES_TRIED] if is_cvat_xml(path / file)), None)


def annotation_files(path: Path, images: Sequence[str], files: Sequence[str]) -> list[str]:
    """The XML files of each folder in which one is VOC's and is named like an image."""
    by_folder = defaultdict(list)
    for file in _xml(files):
        by_folder[dirname(file)].append(file)
    stems = set(map(_stem, images)) if by_folder else set()
    found = []
    for inside in by_folder.values():
        named = [file for file in inside if _stem(file) in stems]
        if any(is_voc_xml(path / file) for file in named[:FILES_TRIED]):
            found += [file for file in inside if _stem(file) in stems or is_voc_xml(path / file)]
    return found


def pair(path: Path, annotations: Sequence[str], images: Sequence[str]) -> dict[str, str | None]:
    """The image of each XML file. Their paths agree in the folders that both kinds have, such as splits and classes."""
    of_xml, of_images = (
        {name for key in keys for name in key.lower().split("/")[:-1]} for keys in (annotations, images)
    )
    shared = of_xml & of_images

    def place(key: str) -> tuple[str, ...]:
        return *sorted(shared.intersection(key.lower().split("/")[:-1])), _stem(key)

    by_place, by_stem = defaultdict(list), defaultdict(list)
    for image in images:
        by_place[place(image)].append(image)
        by_stem[_stem(image)].append(image)
    found: dict[str, str | None] = {}
    for file in annotations:
        fitting = by_place.get(place(file)) or (alike if len(alike := by_stem.get(_stem(file), [])) == 1 else [])
        # Masks and thumbnails have the names of their photos.
        fitting = [each for each in fitting if dirname(each) == dirname(file)] or fitting
        fitting = [each for each in fitting if all(map(is_plain_folder, each.split("/")[:-1]))] or fitting
        if dirname(min(fitting, default="")) != dirname(max(fitting, default="")):
            raise DataError(f"{path / file} may belong to {min(fitting)} or {max(fitting)}. Put it beside its image.")
        found[file] = min(fitting, default=None)
    return found


def is_voc_xml(file: Path) -> bool:
    start = _start(file)
    return b"<annotation>" in start or b"<annotation " in start


def is_cvat_xml(file: Path) -> bool:
    start = _start(file)
    return b"<annotations>" in start and b"<version>" in start


def _start(file: Path) -> bytes:
    """Without its zero bytes, UTF-16 shows the tags as well."""
    return first_bytes(file, 4096).replace(b"\0", b"")


def _xml(files: Sequence[str]) -> list[str]:
    return [file for file in files if file.lower().endswith(".xml")]


def _stem(key: str) -> str:
    return splitext(basename(key))[0]
