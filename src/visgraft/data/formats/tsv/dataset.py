"""TSV files of base64 images as datasets."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from visgraft.core.errors import DataError
from visgraft.core.sample import Pixels, Sample
from visgraft.data.dataset import Paired
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.split_files import choose_split_files, files_in, first_bytes
from visgraft.data.formats.tsv.labels import ImageLabels, read_box_labels, read_image_labels
from visgraft.data.formats.tsv.layout import companions, read_labelmap, read_layout
from visgraft.data.formats.tsv.pack_folder import finish_pack, has_unfinished_pack
from visgraft.data.formats.tsv.rows import TsvRows
from visgraft.data.images.header import Size
from visgraft.data.images.survey import Survey
from visgraft.data.targets.annotation import AnnotationTable
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.class_column import found_classes

_YAML_SUFFIXES = (".yaml", ".yml")
_IMG_KEY = re.compile(rb"""(?:^|[{,]|\xef\xbb\xbf)[ "']*img["']? *:[^\n#]*[A-Za-z]""", re.MULTILINE)
# A file that the user names counts with a misspelt or missing `img` too, so that the mistake is reported.
_OWN_KEY = re.compile(
    rb"""(?:^|[{,\r\xbf\xfe\xff])[ "']*(?:img|hw|line.?list|label.?map|visgraft_format)s?["']?[ \t]*:""",
    re.MULTILINE | re.IGNORECASE,
)
# A cell that starts as the base64 of a JPEG, PNG, GIF, WebP, BMP or TIFF file does, or is too long to be a path.
_BASE64_CELL = re.compile(rb"\t *(?:(?:/9j/|_9j_|iVBORw|R0lGOD|UklGR|Qk[0-3]|SUkqA|TU0AK)[\w+/=-]{24}|[\w+/=-]{1024})")
_ROWS_TRIED = 3


class TsvDataset(Paired):
    """Images with a class, tags, values, a class map or no label, and perhaps a caption."""

    def __init__(self, rows: TsvRows, labels: ImageLabels, classes: list[str], classes_origin: str) -> None:
        super().__init__(rows, labels.targets(rows, classes, classes_origin), classes=classes)
        self.survey = Survey(rows.stated_rules or rows)
        self.captions = labels.captions or None
        self._extras = labels.extras

    def sample(self, index: int, image: Pixels) -> Sample:
        text = None if self.captions is None else self.captions[index]
        extras = json.loads(self._extras.get(range(len(self))[index], "{}"))
        return replace(super().sample(index, image), text=text, extras=extras)


class TsvBoxDataset(Paired):
    """Images with boxes, and perhaps a caption that names them."""

    def __init__(self, rows: TsvRows, table: AnnotationTable, tags: int, classes: list[str], origin: str) -> None:
        self._boxes = Boxes.from_table(table, classes, origin)
        notes = [f'{rows.source}: {tags} of the labels have no "rect" and are left out.'] if tags else []
        super().__init__(rows, self._boxes, notes=notes)
        self.survey = Survey(rows.stated_rules or rows)

    def image_size(self, index: int) -> Size:
        # An image's header costs as much as its whole row.
        return self._boxes.stated_size(index) or super().image_size(index)


def is_tsv_dataset(path: Path, options: DataOptions = NO_OPTIONS) -> bool:
    """Whether `path` is a YAML file with this format's keys, a TSV file of base64 images, or a folder with either."""
    if path.is_dir():
        return has_unfinished_pack(path) or bool(_descriptions(path))
    if path.suffix.lower() in _YAML_SUFFIXES:
        return _OWN_KEY.search(first_bytes(path).replace(b"\0", b"")) is not None
    return path.suffix.lower() == ".tsv" and _holds_images(path)


def open_tsv_splits(path: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open one YAML or image TSV under the key None, or each split of a folder. Every label is read and checked."""
    paths: dict[str | None, Path] = {None: path}
    if path.is_dir():
        finish_pack(path)
        if not (found := _descriptions(path)):
            raise DataError(f"{path} holds no TSV dataset. Name its YAML file, or its TSV file of images.")
        paths = choose_split_files({file: file.stem for file in found}, path)
    layouts = {split: read_layout(file) for split, file in paths.items()}
    rows = {split: TsvRows(layout) for split, layout in layouts.items()}
    for part in rows.values():
        _refuse_features(part)

    # The first labelmap, which is the training split's if it has one, gives the classes of every split.
    labelmap = next((layout.labelmap for layout in layouts.values() if layout.labelmap), None)
    first_names = read_labelmap(labelmap) if labelmap else {}
    names = {split: read_labelmap(own) if (own := layouts[split].labelmap) else first_names for split in layouts}
    origin = str(labelmap or "the training split")

    read = {split: read_image_labels(rows[split], names[split], layouts[split].task, options.task) for split in rows}
    labels = {split: each for split, each in read.items() if each is not None}
    if len(labels) == len(rows):
        classes = list(first_names.values()) or sorted(
            {name for each in labels.values() for name in each.names.first_places}
        )
        return {split: TsvDataset(rows[split], labels[split], classes, origin) for split in rows}
    boxes = {split: read_box_labels(rows[split], names[split]) for split in rows if rows[split].label_files()}
    classes = list(first_names.values()) or found_classes({split: table.names for split, (table, _) in boxes.items()})
    return {
        split: TsvBoxDataset(part, *boxes[split], classes, origin)
        if split in boxes
        else TsvDataset(part, labels[split], classes, origin)
        for split, part in rows.items()
    }


def _descriptions(folder: Path) -> list[Path]:
    files = files_in(folder, *_YAML_SUFFIXES, ".tsv")
    tables = [file for file in files if file.suffix.lower() == ".tsv"]
    yamls = [file for file in files if file.suffix.lower() != ".tsv" and _IMG_KEY.search(first_bytes(file))]
    return yamls or list(filter(_holds_images, tables))


def _holds_images(path: Path) -> bool:
    return bool(companions(path, "label")) or _BASE64_CELL.search(first_bytes(path)) is not None


def _refuse_features(rows: TsvRows) -> None:
    """Oscar keeps region features where the others keep images. One odd row is left to the check of the images."""
    for index in range(min(len(rows), _ROWS_TRIED)):
        try:
            content = rows.encoded(index)
        except DataError:
            return
        if len(content) % 4 or len(content) < 1024:
            return
        # The bytes of an image, read as floats, are of every magnitude.
        with np.errstate(invalid="ignore"):
            if not (np.abs(np.frombuffer(content, "<f4")) < 1e5).all() or content.startswith((b"BM", b"II", b"MM")):
                return
    raise DataError(f"{rows.location(0)} holds float32 features, not an image. Give the TSV file of the images.")
