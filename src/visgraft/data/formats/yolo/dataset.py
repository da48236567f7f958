"""YOLO datasets, with or without a file that describes them. No image is read."""

from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.dataset import Paired
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.split_files import read_lines
from visgraft.data.formats.yolo.description import (
    Description,
    Names,
    description_below,
    descriptions_in,
    is_description,
    names_in,
    only_description,
    read_description,
)
from visgraft.data.formats.yolo.labels import KEYPOINTS, POLYGONS, RowReader, starts_with_a_box
from visgraft.data.formats.yolo.places import IMAGE_FOLDERS, LabelFiles, label_file, split_of
from visgraft.data.formats.yolo.sources import (
    Folders,
    Sources,
    described_sources,
    found_sources,
    is_image_list,
    listed_images,
)
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.listing import IMAGE_SUFFIXES, visible_entries
from visgraft.data.splits import SPLITS
from visgraft.data.targets.annotation import AnnotationTable
from visgraft.data.targets.box_classes import LITERAL, settle_classes
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.outlines import Outlines, polygon_outline
from visgraft.data.targets.polygons import is_background, map_classes, outlines_note, painted, require_outlines

# Ultralytics leaves a .cache file beside the labels.
YOLO_SUFFIXES = (".txt", ".json", ".yaml", ".yml", ".data", ".names", ".labels", ".cache")

_VARIANTS = (POLYGONS, KEYPOINTS, LITERAL)
_FOLDERS_TRIED = 24
_FILES_TRIED = 200


def is_yolo(path: Path, options: DataOptions = NO_OPTIONS) -> str | None:
    """A YAML or .data file with class names, a list of images with label files, or a folder with either."""
    if not path.is_dir():
        if path.suffix.lower() == ".txt" and is_image_list(path):
            with suppress(DataError):
                file = _absolute(path)
                return _seen_labels(listed_images(file, [file.parent], islice(read_lines(file), _FILES_TRIED)))
        return f"YOLO's {path.name}" if is_description(path) else None
    return _seen_labels(_some_images(_absolute(path))) or next(
        (f"YOLO's {file.name}" for file in descriptions_in(path) if _names_splits(file)), None
    )


def open_yolo_splits(path: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open each split, or everything under the key None if there are no splits."""
    home, labels = _absolute(path if path.is_dir() else path.parent), LabelFiles()
    if path.is_dir():
        description = only_description(home) or description_below(home)
    else:
        description = read_description(path) if is_description(path) else None
    if description and description.entries:
        sources = described_sources(description, home)
    elif description or path.is_dir():
        sources = found_sources(home, labels)
    else:
        sources = Sources({None: listed_images(home / path.name, [home])})
    _keep_validation_apart(sources, path)

    reader = _Reader(path, home, labels, description, options)
    read = {split: reader.read(sources.splits[split], split) for split in (*SPLITS, None) if split in sources.splits}
    reader.rows.require_polygons()
    tables = {split: table for split, (_, table) in read.items() if table is not None}
    way_out = None if options.variant("yolo", *_VARIANTS) == LITERAL else f"yolo:{LITERAL}"
    classes, respelt = settle_classes(tables, reader.classes(), options.names, way_out)
    notes = [*sources.notes, *(f"{path}: {note}" for note in reader.notes() + respelt)]
    if reader.for_masks:
        require_outlines(list(reader.outlines.values()), path, "Write a class and the points of a polygon in each row.")
    elif options.task is None and reader.has_polygons:
        notes.append(outlines_note(path))
    listed = map_classes(classes, options.names) if reader.for_masks else classes
    splits: Splits = {}
    for split, (images, table) in read.items():
        if table is None:
            splits[split] = Paired(images, None, classes=listed, notes=notes)
        elif reader.for_masks:
            maps, own_notes = painted(images, table, reader.outlines[split], classes, options.names, "the names")
            splits[split] = Paired(images, maps, notes=[*own_notes, *notes])
        else:
            splits[split] = Paired(images, Boxes.from_table(table, classes, "the names"), notes=notes)
    return splits


class _Reader:
    """Reads the splits one after another, and keeps what they share."""

    def __init__(
        self, source: Path, home: Path, labels: LabelFiles, description: Description | None, options: DataOptions
    ) -> None:
        self._source, self._home, self._labels = source, home, labels
        # One split of a dataset may be opened alone, and its names lie above it.
        self._top = home
        while not description and not (description := only_description(self._top)) and _is_a_part(self._top):
            self._top = self._top.parent
        self._description = description
        # Ultralytics' YAML declares keypoints, so without them long rows are polygons.
        is_declared = description is not None and description.file.suffix.lower() != ".data"
        variant = options.variant("yolo", *_VARIANTS)
        long_rows = variant if variant in (POLYGONS, KEYPOINTS) else POLYGONS if is_declared else ""
        self.for_masks, self.has_polygons = options.task == ClassMaps.task, False
        self.outlines: dict[str | None, Outlines] = {}
        self.rows = RowReader(long_rows, description.keypoint_values if description else 0, for_masks=self.for_masks)
        # A segmenter's background has no number in the rows.
        known = (name for name in options.names if not (self.for_masks and is_background(name)))
        self._known_names = dict(enumerate(known))
        self._names: dict[Path, Names] = {}
        self._classes: dict[str, None] = {}
        self._largest_unnamed = -1
        self._is_named = True
        self._background: list[str] = []
        self._confident: list[str] = []
        self._seen: set[Path] = set()
        self._beside: dict[Path, dict[str, Path]] = {}

    def read(self, folders: Folders, split: str | None) -> tuple[ImageFiles, AnnotationTable | None]:
        """A test split without any box has no table."""
        root = self._home
        while root != root.parent and not all(folder.is_relative_to(root) for folder in folders):
            root = root.parent
        found: list[tuple[str, Path | None, Names]] = []
        for folder, images in sorted(folders.items()):
            files, names = self._labels.of(folder, images), {}
            if files:
                place = next(iter(files.values())).parent
                names = self._names_for(place) or self._names_for(folder) or self._known_names
                self._beside[place] = files
                self._is_named &= names is not self._known_names
                self._classes |= dict.fromkeys(names.values())
            prefix = "".join(f"{part}/" for part in folder.parts[len(root.parts) :])
            found += [(prefix + image, label_file(image, files), names) for image in sorted(images)]
        images_read = ImageFiles(self._source, root, [key for key, _, _ in found])
        if not any(file for _, file, _ in found):
            if split == "test":
                return images_read, None
            raise DataError(
                f"no image in {first_few(sorted(folders), 3)} has a label file. Put NAME.txt beside each NAME.jpg, "
                "or in a folder whose path has labels where theirs has images."
            )
        table, self.outlines[split] = AnnotationTable(in_shares=True), Outlines()
        for key, file, names in found:
            table.add_image(key)
            if file is None:
                self._background.append(key)
            else:
                self._add_boxes(table, self.outlines[split], file, names)
        return images_read, None if split == "test" and not table.names.codes else table

    def classes(self) -> list[str]:
        return list(self._classes | dict.fromkeys(map(str, range(self._largest_unnamed + 1))))

    def notes(self) -> list[str]:
        unused = (file for files in self._beside.values() for file in files.values() if file not in self._seen)
        counted = {
            "images without a label file, taken as background": self._background,
            "label files that match no image of a split, left out": [f.name for f in unused if starts_with_a_box(f)],
            "rows that end in a confidence, kept however low it is": self._confident,
        }
        notes = [f"{what}: {len(names)} ({first_few(names, 3)})." for what, names in counted.items() if names]
        if not self._is_named:
            taken = f"taken as {first_few(self._known_names.values())}" if self._known_names else "their names"
            notes.append(f"no file names the classes, so their numbers are {taken}. List the names in classes.txt.")
        return notes

    def _add_boxes(self, table: AnnotationTable, outlines: Outlines, file: Path, names: Names) -> None:
        self._seen.add(file)
        for row in self.rows.read(file):
            if not names:
                self._largest_unnamed = max(self._largest_unnamed, row.number)
            elif row.number not in names:
                raise DataError(
                    f"{row.place}: the class {row.number} has no name; the {len(names)} names are numbered from "
                    f"{min(names)} to {max(names)}. Correct the row, or add the name."
                )
            if row.has_confidence:
                self._confident.append(row.place)
            table.add_box(row.place, names.get(row.number) or str(row.number), row.box)
            self.has_polygons |= bool(row.polygon)
            if self.for_masks:
                outlines.add(polygon_outline([row.polygon]))

    def _names_for(self, folder: Path) -> Names:
        """Those of the description, or else the nearest: labelImg numbers the classes of each folder anew."""
        if self._description and self._description.names:
            return self._description.names
        if folder not in self._names:
            is_inside = folder != self._top and folder.is_relative_to(self._top)
            self._names[folder] = names_in(folder) or (self._names_for(folder.parent) if is_inside else {})
        return self._names[folder]


def _keep_validation_apart(sources: Sources, path: Path) -> None:
    """Small datasets often name their training images as val too, which would score what was learnt by heart."""
    train, val = (sources.splits.get(split, {}) for split in ("train", "val"))
    apart = {folder: rest for folder, names in val.items() if (rest := names - train.get(folder, set()))}
    if not (shared := sum(map(len, val.values())) - sum(map(len, apart.values()))):
        return
    sources.notes.append(f"{path}: {shared} val images are training images too, and are left out of val.")
    sources.splits["val"] = apart
    if not apart:
        del sources.splits["val"]
        if len(sources.splits) == 1:
            sources.splits = {None: train}


def _some_images(top: Path) -> Folders:
    """The images of the first few folders. A folder with a description of its own is another dataset."""
    found: Folders = {}
    waiting = deque([top])
    for _ in range(_FOLDERS_TRIED):
        if not waiting or ((folder := waiting.popleft()) != top and descriptions_in(folder)):
            continue
        entries = list(visible_entries(folder))
        if images := {entry.name for entry in entries if entry.name.lower().endswith(IMAGE_SUFFIXES)}:
            found[folder] = images
        # Depth first, so that many folders at one level cannot hide the images below them.
        waiting.extendleft(sorted((folder / entry.name for entry in entries if entry.is_dir()), reverse=True))
    return found


def _seen_labels(folders: Folders) -> str | None:
    labels = LabelFiles()
    for folder, images in folders.items():
        files = labels.of(folder, images)
        own = [file for image in sorted(images) if (file := label_file(image, files))] if files else []
        if any(map(starts_with_a_box, own[:: len(own) // _FILES_TRIED + 1])):
            return f"{len(own)} YOLO label files in {own[0].parent.name}/"
    return None


def _names_splits(file: Path) -> bool:
    """A damaged file counts, so that it is reported and not passed over."""
    try:
        return bool(read_description(file).entries)
    except DataError:
        return True


def _is_a_part(folder: Path) -> bool:
    return folder.name.lower() in IMAGE_FOLDERS or split_of(folder.name) is not None


def _absolute(path: Path) -> Path:
    """Without any `..`, since folders are compared and climbed by their parts."""
    return path.resolve() if ".." in path.parts else path.absolute()
