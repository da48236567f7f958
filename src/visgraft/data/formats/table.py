"""The data formats, and working out which one a path or an object is."""

import gc
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from visgraft.core.errors import ConfigError, DataError, suggest
from visgraft.core.files import PathLike, expanded
from visgraft.core.pixel_rules import PixelRules
from visgraft.data.archives.path import exists, through_archive
from visgraft.data.dataset import Dataset
from visgraft.data.formats.box_table.dataset import open_box_tables
from visgraft.data.formats.box_table.in_folder import BOX_SUFFIXES, claims_box_table
from visgraft.data.formats.choice import choose_reading
from visgraft.data.formats.coco.dataset import is_coco, open_coco_splits, search_coco
from visgraft.data.formats.demo import demo_folder
from visgraft.data.formats.folder.dataset import claims_folder, open_folder_splits
from visgraft.data.formats.format import COLUMN_OPTIONS, ColumnOption, DataFormat, DataOptions, Splits, given_columns
from visgraft.data.formats.in_memory.samples import adapt
from visgraft.data.formats.joining import for_task, join_sources, without_classes
from visgraft.data.formats.label_table.format import claims_table, open_table_splits
from visgraft.data.formats.label_table.in_folder import TABLE_SUFFIXES
from visgraft.data.formats.masks.dataset import MASKS
from visgraft.data.formats.shards.find import is_pattern
from visgraft.data.formats.shards.format import PARQUET, WEBDATASET
from visgraft.data.formats.tsv.dataset import is_tsv_dataset, open_tsv_splits
from visgraft.data.formats.voc.dataset import is_voc, open_voc_splits
from visgraft.data.formats.voc.search import search_voc
from visgraft.data.formats.yolo.dataset import YOLO_SUFFIXES, is_yolo, open_yolo_splits
from visgraft.data.group_column import NO_COLUMN
from visgraft.data.images.listing import packed_folder, visible_entries
from visgraft.data.images.survey import Survey
from visgraft.data.splits import SPLITS
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.legend import Unlabelled
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.values import Values


def _seeing(test: Callable[[Path, DataOptions], object], phrase: str) -> Callable[[Path, DataOptions], str | None]:
    return lambda path, options: phrase if test(path, options) else None


_CLASSES, _BOXES = (ClassLabels.task, Tags.task), (Boxes.task,)
_OUTLINES = (Boxes.task, ClassMaps.task)
# Every format is asked. Of two readings that give the same samples, the earlier is taken.
FORMATS = [
    DataFormat("folder", "a folder of images", claims_folder, open_folder_splits, tasks=_CLASSES),
    MASKS,

    DataFormat(
        "table", "a label table (.csv)", claims_table, open_table_splits, TABLE_SUFFIXES,
        (*_CLASSES, Values.task), has_columns=True,
    ),
    DataFormat(
        "boxes", "a table of boxes (.csv)", claims_box_table, open_box_tables, BOX_SUFFIXES, _BOXES, has_columns=True
    ),

    DataFormat(
        "coco", "a COCO .json", _seeing(is_coco, "COCO annotations"), open_coco_splits, (".json",), _OUTLINES,
        search=search_coco,
    ),
    DataFormat(
        "voc", "a Pascal VOC folder", _seeing(is_voc, "VOC annotations"), open_voc_splits, (".xml", ".txt"), _BOXES,
        search=search_voc,
    ),
    DataFormat("yolo", "a YOLO folder or YAML file", is_yolo, open_yolo_splits, YOLO_SUFFIXES, _OUTLINES),

    DataFormat(
        "tsv", "a TSV dataset (.tsv or .yaml)", _seeing(is_tsv_dataset, "a TSV dataset"), open_tsv_splits,
        (".tsv", ".yaml", ".yml", ".lineidx", ".8b", ".originals", ".txt", ".json"),
    ),
    PARQUET,
    WEBDATASET,
]  # fmt: skip

_OPTIONS = ("format", "unlabelled", *COLUMN_OPTIONS)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Reading makes millions of objects and no garbage. Python's searches for some would take a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def read_splits(
    data: Any, task: str | None = None, names: Sequence[str] = (), **columns: ColumnOption | PixelRules | Unlabelled
) -> Splits:
    """The splits that `data` itself names, in the order train, val, test. The rest is as in `DataOptions`."""
    rules = columns.pop("pixel_rules", None)
    for name in columns.keys() - {*_OPTIONS, "prefer", "version"}:
        known = [*_OPTIONS, "split", "task", "val_fraction", "pixel_rules"]
        raise ConfigError(f"there is no option {name!r}.{suggest(name, known)}")
    if columns.get("group_column") is False:
        columns["group_column"] = NO_COLUMN
    options = DataOptions(task, names, **columns)  # type: ignore[arg-type]
    splits: Splits
    if isinstance(data, Dataset):
        splits = {None: data}
    elif isinstance(data, str | os.PathLike):
        splits = _read_path(_existing_path(data), options)
    elif (
        isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike | Dataset) for each in data)
    ):
        splits = _read_several(data, options)
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        splits = {None: adapt(data, options)}
    else:
        raise DataError(f"cannot read a {type(data).__name__} as a dataset. Give {_kinds()}, or a map-style dataset.")
    filled = {split: splits[split] for split in (*SPLITS, None) if split in splits and len(splits[split])}
    if not filled:
        raise DataError(f"{next(iter(splits.values())).source if splits else data} holds no samples.")
    for truth in (dataset.truth for dataset in filled.values()):
        if isinstance(truth, Boxes) and options.version == 1:
            truth.keep_version(options.version)
    filled = {split: for_task(dataset, task) for split, dataset in filled.items()}
    return _with_one_survey(filled if options.unlabelled is None else without_classes(filled, options), rules)


def require_columns_used(options: Mapping[str, object], datasets: Iterable[Dataset | None]) -> None:
    """A column option that none of the data has a use for shows that another reading was meant. A run's are exempt."""
    names = {each.format for each in datasets if each is not None}
    given = given_columns(options)
    if given and "version" not in options and names <= {each.name for each in FORMATS if not each.has_columns}:
        raise ConfigError(
            f"{given[0]} is set, but the data is read in the format {' and '.join(sorted(names))}, which has no "
            "columns. Give the table itself as the data, or leave the option out."
        )


def _with_one_survey(splits: Splits, rules: object) -> Splits:
    """Every split is decoded by the rules that are given, or else by those that suit the first."""
    if not isinstance(rules, PixelRules | None):
        raise ConfigError(f"pixel_rules is {rules!r}. Give a visgraft.data.PixelRules, such as another dataset's.")
    survey = next(iter(splits.values())).survey if rules is None else Survey(rules)
    # Two names for one dataset stay so.
    ruled = {id(each): each.with_survey(survey) for each in splits.values()}
    return {split: ruled[id(each)] for split, each in splits.items()}


def _existing_path(data: str | os.PathLike[str]) -> Path:
    text = os.fspath(data)
    if not text:
        raise DataError(f"the path of the data is empty. Give {_kinds()}.")
    path = through_archive(expanded(text))
    if exists(path):
        return packed_folder(path)
    if is_pattern(path):
        return path
    if text == "demo":
        return demo_folder()
    try:
        near = suggest(path.name, (entry.name for entry in visible_entries(path.parent)))
    except (DataError, ValueError):
        near = ""
    raise DataError(f"{text} does not exist.{near} Give {_kinds()}.")


def _read_path(path: Path, options: DataOptions) -> Splits:
    with _without_collection():
        reading = choose_reading(path, FORMATS, options)
    if reading:
        return reading.splits
    raise DataError(f"cannot read {path} as a dataset. Give {_kinds()}. Save a workbook as CSV.")


def _read_several(sources: Sequence[PathLike | Dataset], options: DataOptions) -> Splits:
    places = [each.source if isinstance(each, Dataset) else os.fspath(each) for each in sources]
    names = [expanded(place).absolute().name for place in places]
    if len(set(names)) < len(names):
        names = [f"{number}/{name}" for number, name in enumerate(names, 1)]
    if twice := [path for path, count in Counter(_real_paths(sources)).items() if count > 1]:
        raise DataError(f"{twice[0]} is given twice, so its images could be on both sides of a split. Give it once.")
    read: list[Splits] = [
        {None: each} if isinstance(each, Dataset) else _read_path(_existing_path(each), options) for each in sources
    ]
    return join_sources(list(zip(names, read, strict=True)), " + ".join(places))


def _real_paths(sources: Sequence[PathLike | Dataset]) -> list[str]:
    return [os.path.realpath(expanded(each)) for each in sources if not isinstance(each, Dataset)]


def _kinds() -> str:
    *first, last = (data_format.description for data_format in FORMATS)
    return f"{', '.join(first)} or {last}"
