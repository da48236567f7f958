"""From the XML files and the lists of splits to datasets."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from visgraft.core.errors import DataError, first_few
from visgraft.data.dataset import Paired
from visgraft.data.formats.delimited.names import named_splits
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.split_files import files_in, read_lines, subfolder
from visgraft.data.formats.voc.search import FILES_TRIED, annotation_files, is_cvat_xml, is_voc_xml, pair
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.listing import IMAGE_SUFFIXES, list_images, visible_entries
from visgraft.data.splits import SPLITS, split_name
from visgraft.data.targets.annotation import AnnotationTable, is_set, read_number
from visgraft.data.targets.box_classes import LITERAL, settle_classes
from visgraft.data.targets.boxes import Boxes

MAX_XML_BYTES = 16 * 2**20

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FROM_ONE = "from-1"
_OFFICIAL = re.compile(r"\s*PASCAL VOC ?20[01][0-9]", re.IGNORECASE)
_DEPTH = 6


def is_voc(path: Path, options: DataOptions = NO_OPTIONS) -> bool:
    """Whether `path` is a folder with VOC XML in `Annotations`, beside its images, or in split folders."""
    return path.is_dir() and bool(_find_roots(path))


def open_voc_splits(path: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open each split, or everything under the key None if there are no splits. No image is read."""
    variant = LITERAL if options.version == 1 else options.variant("voc", LITERAL, _FROM_ONE)
    splits: dict[str | None, _Split] = {}
    notes = []
    for name, root in _roots(path, is_literal=variant == LITERAL).items():
        for part, stems in ({name: list(root.annotations)} if name else root.splits()).items():
            splits[part] = _Split(root, stems, variant)
        notes += root.notes()
    tables = {name: split.table for name, split in splits.items()}
    classes, respelt = settle_classes(tables, (), options.names, None if variant == LITERAL else f"voc:{LITERAL}")
    notes += [f"{path}: {note}" for note in respelt]
    datasets: Splits = {}
    for name, split in splits.items():
        images = ImageFiles(path, split.folder.absolute(), split.files, range(1, len(split.files) + 1), "image")
        # The official test lists name images whose boxes are withheld.
        is_withheld = name == "test" and not split.table.names.codes and variant != LITERAL
        truth = None if is_withheld else Boxes.from_table(split.table, classes, "the training split")
        datasets[name] = Paired(images, truth, classes=classes, notes=notes)
    return datasets


class _Root:
    """A folder's XML files and images, each by its path without the ending."""

    def __init__(self, folder: Path, *, is_literal: bool) -> None:
        self.folder, xml_folder = folder, _xml_folder(folder)
        self.image_folder = subfolder(folder, "jpegimages") or subfolder(folder, "images") or folder
        # CVAT keeps the folders in which the images were uploaded.
        depth = 0 if is_literal else _DEPTH
        xml_names = _names_under(xml_folder, (".xml",), depth * (xml_folder != folder))
        self.annotations = {name[:-4]: xml_folder / name for name in xml_names}
        self.present = set(_names_under(self.image_folder, IMAGE_SUFFIXES, depth * (self.image_folder != folder)))
        self.images = {name.rpartition(".")[0]: name for name in sorted(self.present)}
        self.used: set[str] = set()

    def splits(self) -> dict[str | None, list[str]]:
        """The stems in each list, or else in each split's folder of XML files, or else all."""
        splits: dict[str | None, list[str]] = {}
        for split, list_file in (lists := _split_lists(self.folder)).items():
            stems = [self._stem(line, f"{list_file}, line {number}") for number, line in read_lines(list_file)]
            if annotated := [stem for stem in stems if stem in self.annotations] or (stems if split == "test" else []):
                splits[split] = annotated
            elif split == "train" or len(lists) == 1:
                raise DataError(f"{list_file} is empty, or no image in it has an XML file. Mend or remove the list.")
        for stem in () if splits else self.annotations:
            splits.setdefault(self._split_of(stem), []).append(stem)
        return {None: list(self.annotations)} if None in splits else splits

    def _split_of(self, stem: str) -> str | None:
        top, is_nested, _ = stem.partition("/")
        return split_name(top) if is_nested else None

    def image_of(self, stem: str, stated: str) -> str:
        """<filename> goes stale when files are renamed, so an image named like the XML file comes first."""
        name = stem.rpartition("/")[2]
        beside = stem.removesuffix(name) + stated
        if beside in self.present and beside.rpartition(".")[0] == stem:
            return beside
        return self.images.get(stem) or self.images.get(name) or (beside if beside in self.present else stated)

    def notes(self) -> list[str]:
        unused = [name for stem, name in self.images.items() if name not in self.used and stem not in self.annotations]
        if not unused:
            return []
        return [
            f"{self.folder}: left out images without an XML file ({len(unused)}): {first_few(unused, 3)}. "
            "To train on one as background, give it an XML file without objects."
        ]

    def _stem(self, line: str, place: str) -> str:
        """A line is a stem or, as some tools write, a file name or path."""
        parts = line.replace("\\", "/").split("/")[-_DEPTH - 1 :]
        ends = ["/".join(parts[start:]) for start in range(len(parts))]
        for known in (self.annotations, self.images):
            for stem in (stem for end in ends for stem in (end, end.rpartition(".")[0]) if stem in known):
                return stem
        raise DataError(f"{place}: there is no XML file for {line[:200]!r}. Add it, or remove the line.")


class _SearchedRoot(_Root):
    """XML files in any folders. Each goes by the path of its image, or by its own if that is missing."""

    def __init__(self, folder: Path, files: Sequence[str], images: Sequence[str]) -> None:
        self.folder = self.image_folder = folder
        self.annotations, self.used = {}, set()
        self.present = set(images)
        self.images = {name.rpartition(".")[0]: name for name in images}
        self._by_name: dict[str, list[str]] = {}
        for file, image in pair(folder, files, images).items():
            stem = (image or file).rpartition(".")[0]
            if (other := self.annotations.setdefault(stem, folder / file)) != folder / file:
                raise DataError(f"{other} and {folder / file} both describe {image}. Keep one of them.")
            self._by_name.setdefault(stem.rpartition("/")[2], []).append(stem)

    def splits(self) -> dict[str | None, list[str]]:
        """Beside the folders of splits, images in other folders are left out."""
        splits = super().splits()
        if None in splits and "train" in (names := [self._split_of(stem) for stem in self.annotations]):
            pairs = list(zip(names, self.annotations, strict=True))
            return {split: [stem for name, stem in pairs if name == split] for split in SPLITS if split in names}
        return splits

    def _split_of(self, stem: str) -> str | None:
        folders = [*stem.split("/")[:-1], *self.annotations[stem].parts[len(self.folder.parts) : -1]]
        return next((min(splits) for splits in map(named_splits, folders) if len(splits) == 1), None)

    def _stem(self, line: str, place: str) -> str:
        name = line.replace("\\", "/").rpartition("/")[2]
        stems = self._by_name.get(name) or self._by_name.get(name.rpartition(".")[0], [])
        return stems[0] if len(stems) == 1 else super()._stem(line, place)


def _roots(path: Path, *, is_literal: bool) -> dict[str | None, _Root]:
    """Those in the usual places, unless their images are elsewhere."""
    roots = {name: _Root(folder, is_literal=is_literal) for name, folder in _find_roots(path).items()}
    if roots and (is_literal or any(root.present for root in roots.values())):
        return roots
    images, files = list_images(path)
    if found := annotation_files(path, images, files):
        return {None: _SearchedRoot(path, found, images)}
    if roots:
        return roots
    for file in (path / file for file in files if file.lower().endswith(".xml") and is_cvat_xml(path / file)):
        raise DataError(f"{file} is in CVAT's own format, which is not read. Export the task as COCO, VOC or YOLO.")
    raise DataError(f"{path} holds no VOC annotations. Give the folder that has Annotations and JPEGImages.")


class _Split:
    def __init__(self, root: _Root, stems: Sequence[str], variant: str) -> None:
        self.folder, self.table, self._variant = root.image_folder, AnnotationTable(), variant
        self.files: list[str] = []
        for stem in stems:
            path = root.annotations.get(stem)
            tree = _read_xml(path) if path else ElementTree.Element("annotation")
            stated = (tree.findtext("filename") or "").strip().replace("\\", "/").rpartition("/")[2]
            self.files.append(root.image_of(stem, stated) or f"{stem}.jpg")
            self.table.add_image(str(path), tree.findtext("size/height"), tree.findtext("size/width"))
            is_official = _OFFICIAL.match(tree.findtext("source/annotation") or "") is not None
            for number, element in enumerate(tree.iterfind("object"), 1):
                self._add_object(element, f"{path}, object {number}", is_official or variant == _FROM_ONE)
        root.used.update(self.files)

    def _add_object(self, element: ElementTree.Element, place: str, counts_from_one: bool) -> None:
        name = (element.findtext("name") or "").strip()
        texts = [element.findtext(f"bndbox/{corner}") for corner in _CORNERS]
        if missing := [tag for tag, text in zip(("name", *_CORNERS), (name, *texts), strict=True) if not text]:
            raise DataError(f"{place} has no {first_few(missing)}. Complete the object, or remove it.")
        corners, degrees = [read_number(text, "box coordinate", place) for text in texts], None
        if self._variant != LITERAL:
            corners = _as_edges(corners, counts_from_one)
            degrees = element.findtext("attributes/attribute[name='rotation']/value")
        self.table.add_box(place, name, corners, degrees=degrees, difficult=is_set(element.findtext("difficult")))


def _as_edges(corners: list[float], counts_from_one: bool) -> list[float]:
    """PASCAL's own files number the first and the last pixel from 1. Labelling tools write the edges, from 0.

    Equal numbers make sense only in the first way, so they are one pixel wherever they stand. Four zeros are no box.
    """
    for axis in (0, 1) if any(corners) else ():
        near, far = corners[axis::2]
        if near == far or (counts_from_one and 1 <= near < far):
            corners[axis::2] = (near - 1, far) if near >= 1 else (near, far + 1)
    return corners


def _names_under(folder: Path, suffixes: tuple[str, ...], depth: int) -> list[str]:
    """The files with these endings, down to `depth` folders below."""
    names = []
    for entry in sorted(visible_entries(folder), key=lambda entry: entry.name):
        if entry.is_dir() and depth:
            names += [f"{entry.name}/{name}" for name in _names_under(folder / entry.name, suffixes, depth - 1)]
        elif entry.name.lower().endswith(suffixes) and entry.is_file():
            names.append(entry.name)
    return names


def _find_roots(folder: Path) -> dict[str | None, Path]:
    """The folder of each split that has its own, or one folder under None."""
    if _has_voc_xml(folder):
        return {None: folder}
    children = sorted(folder / entry.name for entry in visible_entries(folder) if entry.is_dir())
    by_split = {split_name(child.name): child for child in children if split_name(child.name) and _has_voc_xml(child)}
    if by_split:
        return by_split
    # The official archives unpack to VOCdevkit/VOC2012.
    kits = [child for child in children if child.name.upper().startswith("VOC")]
    found = [roots for kit in kits if (roots := _find_roots(kit))]
    if len(found) > 1:
        raise DataError(f"{folder} holds several VOC datasets: {first_few(kit.name for kit in kits)}. Name one.")
    return found[0] if found else {}


def _xml_folder(root: Path) -> Path:
    return subfolder(root, "annotations") or root


def _has_voc_xml(root: Path) -> bool:
    folder = _xml_folder(root)
    names = _names_under(folder, (".xml",), _DEPTH * (folder != root))
    return any(is_voc_xml(folder / name) for name in names[:FILES_TRIED])


def _split_lists(root: Path) -> dict[str, Path]:
    if (sets := subfolder(root, "imagesets")) is None:
        return {}
    files = {file.stem.lower(): file for file in files_in(subfolder(sets, "main") or sets, ".txt")}
    lists = {split_name(stem): file for stem, file in files.items()}
    if "train" not in lists and "val" not in lists and "trainval" in files:
        lists["train"] = files["trainval"]
    return {split: lists[split] for split in SPLITS if split in lists}


class _PlainTree(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ElementTree.ParseError("it has a DOCTYPE, whose entities could expand without bound")


def _read_xml(path: Path) -> ElementTree.Element:
    try:
        if path.stat().st_size > MAX_XML_BYTES:
            raise DataError(f"{path} is past the limit of 16 MiB for a VOC annotation. Move it out of the dataset.")
        tree = ElementTree.fromstring(path.read_bytes(), ElementTree.XMLParser(target=_PlainTree()))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}. Check its permissions.") from error
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"cannot read {path}: {error}. It must be plain XML in UTF-8. Mend or remove it.") from None
    if tree.tag != "annotation":
        raise DataError(f"{path} is not a VOC annotation: it starts with <{tree.tag}>. Move it out of the dataset.")
    return tree
