"""COCO JSON, and MDETR's form of it, which has one `images` entry a caption."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.core.sample import TARGET_FIELDS
from visgraft.data.dataset import Paired
from visgraft.data.formats.coco.categories import Category, Id, class_names
from visgraft.data.formats.coco.parsed import CocoFile, parsed_once
from visgraft.data.formats.coco.paths import find_files
from visgraft.data.formats.coco.segmentations import IS_PAINTED, Segmentations, outline_of
from visgraft.data.formats.delimited.names import named_splits
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.split_files import choose_split_files, files_in, first_bytes, subfolder
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.images import Images
from visgraft.data.images.listing import list_images, visible_entries
from visgraft.data.splits import split_name
from visgraft.data.targets.annotation import AnnotationTable, Verified, is_set
from visgraft.data.targets.box_classes import LITERAL, settle_classes
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.class_column import spelling_key
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.outlines import Outlines
from visgraft.data.targets.polygons import map_classes, outlines_note, painted, require_outlines
from visgraft.data.targets.targets import Targets

MAX_JSON_BYTES = 8 * 2**30

_COCO_LIST = re.compile(rb'"(?:images|annotations)"\s*:\s*\[\s*\{')
_LVIS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")
_MOST_TRIED = 30
# The one class of grounding data that has no categories.
_ANY_OBJECT = "object"
# A caption's other fields go into its sample's `extras`.
_NOT_EXTRAS = {"id", "file_name", "height", "width", "caption", "license", "date_captured", "coco_url", "flickr_url"}


class _CocoImages(ImageFiles):
    def __init__(self, content: CocoFile, top: Path | None, *, as_written: bool) -> None:
        folder, files = find_files(content.path, content.files, top, as_written=as_written)
        super().__init__(content.path, folder, files, range(1, len(files) + 1), "image")
        self._caption_ids = content.image_ids if content.is_grounding else None

    def key(self, index: int) -> str:
        # Several captions share one image file.
        return super().key(index) + ("" if self._caption_ids is None else f"#{self._caption_ids[index]}")

    def key_list(self, indices: NDArray[np.intp] | None = None) -> list[str]:
        return super().key_list(indices) if self._caption_ids is None else Images.key_list(self, indices)


class CocoDataset(Paired):
    """The images of one COCO file, in its order.

    Attributes:
        image_ids: The file's id of each image.
        category_ids: The file's id of each class, or None for a class that it does not list.
    """

    image_ids: list[Id]
    category_ids: list[Id | None]


def is_coco(path: Path, options: DataOptions = NO_OPTIONS) -> bool:
    """Whether `path` is a JSON file, or a folder with COCO files in a usual place."""
    return bool(_coco_files(path)) if path.is_dir() else path.suffix.lower() == ".json"


def search_coco(path: Path, images: Sequence[str], files: Sequence[str], options: DataOptions) -> str | None:
    found = _coco_among(path, files) if images else {}
    return next((f"COCO annotations in {file.relative_to(path)}" for file in found), None)


def open_coco_splits(path: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open one COCO file under the key None, or each split of a folder. No image is read."""
    paths: dict[str | None, Path] = {None: path}
    if path.is_dir():
        if not (found := _coco_files(path) or _coco_among(path, list_images(path)[1])):
            raise DataError(f"{path} holds no COCO file. Name the JSON file itself.")
        paths = choose_split_files(found, path)
    is_literal = options.variant("coco", LITERAL) == LITERAL or options.version == 1
    with_outlines = options.task == ClassMaps.task
    contents = {split: parsed_once(file, is_literal, with_outlines, _read_coco) for split, file in paths.items()}
    contents = {split: content for split, content in contents.items() if content.files}
    if not contents:
        raise _no_images(next(iter(paths.values())))
    names = _name_boxes(contents, options, is_literal)
    first = next(iter(contents))
    declared = list(names[first].values()) or list(contents[first].table.names.first_places)
    tables = {split: content.table for split, content in contents.items()}
    classes, notes = settle_classes(tables, declared, options.names, None if is_literal else f"coco:{LITERAL}")
    notes = [f"{path}: {note}" for note in notes]
    if with_outlines:
        notes += _settle_outlines([content.outlines for content in contents.values() if content.outlines], path)
    elif options.task is None and any(content.has_outlines for content in contents.values()):
        notes.append(outlines_note(path))
    listed = map_classes(classes, options.names) if with_outlines else classes
    origin = f"the categories of {contents[first].path}"

    splits: Splits = {}
    for split, content in contents.items():
        # Competitions withhold the boxes of their test images, which does not make those background.
        is_withheld = not content.has_annotations or (split == "test" and not content.table.names.codes)
        images = _CocoImages(content, path if path.is_dir() else None, as_written=is_literal)
        truth: Targets | None = None
        own_notes: list[str] = []
        if content.outlines and not is_withheld:
            truth, own_notes = painted(images, content.table, content.outlines, classes, options.names, origin)
        elif not with_outlines and (is_literal or not is_withheld):
            truth = Boxes.from_table(content.table, classes, origin)
        splits[split] = dataset = CocoDataset(images, truth, classes=listed, notes=[*own_notes, *notes])
        id_of = {spelling_key(name): number for number, name in names[split].items()}
        id_of |= {name: number for number, name in names[split].items()}
        dataset.image_ids = content.image_ids
        dataset.category_ids = [id_of.get(name, id_of.get(spelling_key(name))) for name in listed]
    return splits


def _settle_outlines(splits: list[Outlines], path: Path) -> list[str]:
    """Some tools set `iscrowd` to say that an object is given as run lengths."""
    require_outlines(splits, path, 'Export it with a "segmentation" for each annotation.')
    if any((each.are_drawn() & ~each.are_crowds()).any() for each in splits):
        return []
    for each in splits:
        each.forget_crowds()
    return [f'{path}: every outline has "iscrowd" set, so none is taken for a crowd.']


def _name_boxes(
    contents: dict[str | None, CocoFile], options: DataOptions, is_literal: bool
) -> dict[str | None, dict[Id, str]]:
    """Give the boxes the names of their classes, and return those of each file."""
    files = [content.categories for content in contents.values()]
    names = [{number: category.name for number, category in file.items()} for file in files]
    if not is_literal:
        used = [
            category
            for content in contents.values()
            for number, category in content.categories.items()
            if _token(number) in content.table.names.first_places
        ]
        names = class_names(files, used, options.names)
    for content, own in zip(contents.values(), names, strict=True):
        content.table.rename({_token(number): name for number, name in own.items()})
    return dict(zip(contents, names, strict=True))


def _token(category: Id) -> str:
    return repr(category)


def _coco_files(folder: Path) -> dict[Path, str]:
    """The COCO files of a folder, each with the name that tells its split."""
    annotations = subfolder(folder, "annotations")
    names = {file: file.stem for home in (folder, annotations) if home for file in files_in(home, ".json")}
    for entry in visible_entries(folder):
        if split_name(entry.name) and entry.is_dir():
            names |= dict.fromkeys(files_in(folder / entry.name, ".json"), entry.name)
    names = {file: name for file, name in sorted(names.items()) if _looks_like_coco(file)}
    # The official download has captions and keypoints beside the boxes.
    return {file: name for file, name in names.items() if name.startswith("instances_")} or names


def _coco_among(folder: Path, files: Sequence[str]) -> dict[Path, str]:
    """As `_coco_files`, in any place. Where there is a JSON file for each image, they are not COCO's."""
    paths = [Path(file) for file in files if file.lower().endswith(".json")]
    counts = Counter(path.parent for path in paths)
    found = [path for path in paths if counts[path.parent] <= _MOST_TRIED and _looks_like_coco(folder / path)]
    found = [path for path in found if path.name.startswith("instances_")] or found
    return {folder / path: path.stem if named_splits(path.stem) else str(path) for path in found}


def _looks_like_coco(path: Path) -> bool:
    # The usual names count even for a damaged file, so that it is reported and not passed over.
    named = path.name.startswith("instances_") or path.name.endswith(".coco.json")
    return named or _COCO_LIST.search(first_bytes(path)) is not None


def _no_images(path: Path) -> DataError:
    return DataError(f'{path} is not a COCO file: it lists no "images". Give the file of annotations.')


def _read_coco(path: Path, is_literal: bool, with_outlines: bool) -> CocoFile:
    segmentations = Segmentations(are_kept=with_outlines)
    document = _read_json(path, segmentations)
    if not isinstance(document, dict) or "images" not in document:
        raise _no_images(path)
    categories = _read_categories(document, path)
    by_image: dict[Id, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for number, place, entry in _entries(document, "annotations", path):
        by_image[_id(entry, "image_id", place)].append((number, entry))

    table, files, outlines = AnnotationTable(), [], Outlines() if with_outlines else None
    numbers: dict[Id, int] = {}
    for number, place, image in _entries(document, "images", path):
        image_id = _id(image, "id", place)
        if numbers.setdefault(image_id, number) != number:
            raise DataError(f"{place}: image {numbers[image_id]} has the id {image_id!r} too. Give each its own id.")
        files.append(_file_name(image, place))
        table.add_image(place, image.get("height"), image.get("width"), image.get("caption"), _extras(image, image_id))
        if "neg_category_ids" in image:
            lists = (_category_list(image, field, place) for field in _LVIS_LISTS)
            table.verified[number - 1] = Verified(*lists)
        for box_number, entry in by_image.pop(image_id, ()):
            _add_box(table, outlines, entry, categories, f"{path}, annotation {box_number}", is_literal)
    for image_id, entries in by_image.items():
        raise DataError(
            f"{path}, annotation {entries[0][0]}: no image has the id {image_id!r}. "
            "Add the image, or remove its annotations."
        )
    is_grounding = any("caption" in image for image in document["images"] or ())
    has_annotations = document.get("annotations") is not None or is_grounding
    flags = is_grounding, has_annotations, segmentations.are_seen
    return CocoFile(path, table, files, list(numbers), categories, *flags, outlines)


def _category_list(image: dict[str, Any], field: str, place: str) -> tuple[str, ...]:
    if not isinstance(numbers := image.get(field) or [], list):
        raise DataError(f'{place}: "{field}" must be a list of category ids. Correct it, or remove it.')
    return tuple(_token(_id({field: number}, field, place)) for number in numbers)


def _extras(image: dict[str, Any], image_id: Id) -> dict[str, Any]:
    if "caption" not in image:
        return {}
    further = (name for name in image if name not in _NOT_EXTRAS and name not in TARGET_FIELDS)
    return {name: image[name] for name in further if image[name] is not None} | {"image_id": image_id}


def _add_box(
    table: AnnotationTable,
    outlines: Outlines | None,
    entry: dict[str, Any],
    categories: dict[Id, Category],
    place: str,
    is_literal: bool,
) -> None:
    if is_set(entry.get("empty")) or str(entry.get("iscrowd")) == "-1":
        return  # A placeholder for a caption that names nothing in its image.
    outline = outline_of(entry, place) if outlines else b""
    if "bbox" not in entry and not outline:
        if outlines:
            raise DataError(f'{place} has no "segmentation" and no "bbox". Give it an outline, or remove it.')
        raise DataError(
            f'{place} has no "bbox". Give a file of boxes, such as instances_val2017.json, or pass --task segment '
            "for a file of outlines."
        )
    if not categories and "tokens_positive" in entry:
        name = _ANY_OBJECT
    elif (category := _id(entry, "category_id", place)) in categories:
        name = _token(category)
    else:
        raise DataError(f'{place}: the category_id {category!r} is unknown. Add it to "categories", or correct it.')
    # CVAT gives a turned box as it was before the turn. The box around a mask is right as it is.
    attributes = None if is_literal or IS_PAINTED in entry else entry.get("attributes")
    table.add_box(
        place,
        name,
        [0, 0, 0, 0] if outline else entry["bbox"],
        xywh=True,
        degrees=attributes.get("rotation") if isinstance(attributes, dict) else None,
        crowd=is_set(entry.get("iscrowd")),
        area=entry.get("area"),
        spans=entry.get("tokens_positive"),
    )
    if outlines:  # CVAT calls whatever was painted a crowd.
        outlines.add(outline, crowd=is_set(entry.get("iscrowd")) and IS_PAINTED not in entry)


def _read_categories(document: dict[str, Any], path: Path) -> dict[Id, Category]:
    """In the order of the ids."""
    found: dict[Id, Category] = {}
    for _, place, entry in _entries(document, "categories", path):
        number = _id(entry, "id", place)
        name = ("" if entry.get("name") is None else str(entry["name"]).strip()) or str(number)
        parent = str(entry.get("supercategory") or "").strip()
        category = Category(name, "" if parent.lower() == "none" else parent)
        if found.setdefault(number, category).name != name:
            raise DataError(f"{place}: the id {number!r} is both {found[number].name!r} and {name!r}. Renumber one.")
    return dict(sorted(found.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def _entries(document: dict[str, Any], section: str, path: Path) -> Iterator[tuple[int, str, dict[str, Any]]]:
    entries = document.get(section) or []
    if not isinstance(entries, list):
        raise DataError(f'{path} is not a COCO file: "{section}" must be a list.')
    noun = {"images": "image", "annotations": "annotation", "categories": "category"}[section]
    prefix = f"{path}, {noun} "
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise DataError(f"{prefix}{number} is not a JSON object. Is this a COCO file?")
        yield number, f"{prefix}{number}", entry


def _id(entry: dict[str, Any], field: str, place: str) -> Id:
    """An id, with 5, 5.0 and "5" the same."""
    value = entry.get(field)
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*-?[0-9]{1,30}\s*", value) else value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise DataError(f'{place} has no "{field}" that is a whole number or text. Add it.')


def _file_name(image: dict[str, Any], place: str) -> str:
    name = image.get("file_name")
    if name is None and isinstance(image.get("coco_url"), str):  # LVIS gives only this, ending in val2017/name.jpg.
        name = "/".join(image["coco_url"].split("/")[-2:])
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise DataError(f'{place} has no "file_name". Add the path of its image.')
    return name.strip().replace("\\", "/")


def _read_json(path: Path, segmentations: Segmentations) -> Any:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise DataError(f"{path} is past the limit of 8 GiB for a COCO file. Split it, or convert it to TSV.")
        return json.loads(path.read_bytes(), object_hook=segmentations.take)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}. Check the path and permissions.") from error
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). Mend the file."
        ) from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be a COCO file. Give the file of annotations.") from None
    except ValueError as error:
        raise DataError(f"cannot read {path}: {error}. It must be JSON, saved as UTF-8.") from None
