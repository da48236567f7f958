"""Pascal VOC: one XML file an image, and the splits in `ImageSets`."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from visgraft.core.errors import DataError, first_few
from visgraft.data.dataset import Paired
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.split_files import files_in, first_bytes, read_lines, subfolder
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.listing import IMAGE_SUFFIXES, visible_entries
from visgraft.data.splits import SPLITS, split_name
from visgraft.data.targets.annotation import AnnotationTable, is_set
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.class_column import found_classes

MAX_XML_BYTES = 16 * 2**20

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def is_voc(path: Path, options: DataOptions = NO_OPTIONS) -> bool:
    """Whether `path` is a folder with VOC XML in `Annotations`, beside its images, or in split folders."""
    return path.is_dir() and bool(_find_roots(path))


def open_voc_splits(path: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open each split, or everything under the key None if there are no splits. No image is read."""
    roots = _find_roots(path)
    if not roots:
        raise DataError(f"{path} holds no VOC annotations. Give the folder that has Annotations and JPEGImages.")
    splits: dict[str | None, _Split] = {}
    for name, root in roots.items():
        annotations = {file.stem: file for file in files_in(_xml_folder(root), ".xml")}
        lists = _split_lists(root) if name is None else {}
        for split, list_file in lists.items():
            if listed := _listed(list_file, annotations):
                splits[split] = _Split(root, listed)
            elif split == "train" or len(lists) == 1:
                raise DataError(f"{list_file} is empty. List the images of the split, or remove the file.")
        if not splits:
            splits[name] = _Split(root, list(annotations.values()))
    classes = found_classes({name: split.table.names for name, split in splits.items()})
    return {name: split.dataset(path, classes) for name, split in splits.items()}


class _Split:
    def __init__(self, root: Path, xml_files: Sequence[Path]) -> None:
        self.images = subfolder(root, "jpegimages") or subfolder(root, "images") or root
        self.table = AnnotationTable()
        self.files: list[str] = []
        present = {file.name for file in files_in(self.images, *IMAGE_SUFFIXES)}
        by_stem = {name.rpartition(".")[0]: name for name in sorted(present)}
        for path in xml_files:
            tree = _read_xml(path)
            stated = (tree.findtext("filename") or "").strip().replace("\\", "/").rpartition("/")[2]
            # <filename> goes stale when files are renamed, so an image named like the XML file comes first.
            agrees = stated in present and stated.rpartition(".")[0] == path.stem
            self.files.append(stated if agrees else by_stem.get(path.stem) or stated or f"{path.stem}.jpg")
            self.table.add_image(str(path), tree.findtext("size/height"), tree.findtext("size/width"))
            for number, element in enumerate(tree.iterfind("object"), 1):
                self._add_object(element, f"{path}, object {number}")

    def dataset(self, source: Path, classes: list[str]) -> Paired:
        """Coordinates are kept as the XML gives them."""
        images = ImageFiles(source, self.images.absolute(), self.files, range(1, len(self.files) + 1), "image")
        return Paired(images, Boxes.from_table(self.table, classes, "the training split"))

    def _add_object(self, element: ElementTree.Element, place: str) -> None:
        name = (element.findtext("name") or "").strip()
        corners = [element.findtext(f"bndbox/{corner}") for corner in _CORNERS]
        if missing := [tag for tag, text in zip(("name", *_CORNERS), (name, *corners), strict=True) if not text]:
            raise DataError(f"{place} has no {first_few(missing)}. Complete the object, or remove it.")
        self.table.add_box(place, name, corners, difficult=is_set(element.findtext("difficult")))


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
    # Without its zero bytes, UTF-16 shows the tag as well.
    starts = (first_bytes(file, 4096).replace(b"\0", b"") for file in files_in(_xml_folder(root), ".xml")[:20])
    return any(b"<annotation>" in start or b"<annotation " in start for start in starts)


def _split_lists(root: Path) -> dict[str, Path]:
    if (sets := subfolder(root, "imagesets")) is None:
        return {}
    files = {file.stem.lower(): file for file in files_in(subfolder(sets, "main") or sets, ".txt")}
    lists = {split_name(stem): file for stem, file in files.items()}
    if "train" not in lists and "val" not in lists and "trainval" in files:
        lists["train"] = files["trainval"]
    return {split: lists[split] for split in SPLITS if split in lists}


def _listed(list_file: Path, annotations: dict[str, Path]) -> list[Path]:
    """The XML file of each line, which is a stem or, as some tools write, a file name or path."""
    found = []
    for number, line in read_lines(list_file):
        name = line.replace("\\", "/").rpartition("/")[2]
        path = annotations.get(name) or annotations.get(name.rpartition(".")[0])
        if path is None:
            raise DataError(
                f"{list_file}, line {number}: there is no XML file for {line[:200]!r}. Add it, or remove the line."
            )
        found.append(path)
    return found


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
