"""Working out what kind of dataset a path or an object is."""

import os
from pathlib import Path
from typing import Any

from visgraft.core.errors import ConfigError, DataError, suggest
from visgraft.core.files import expanded
from visgraft.data.dataset import Dataset
from visgraft.data.formats import coco, voc
from visgraft.data.formats.demo import demo_folder
from visgraft.data.formats.folder import open_folder_splits
from visgraft.data.formats.in_memory.samples import adapt
from visgraft.data.formats.label_table.dataset import TABLE_SUFFIXES, open_table_splits
from visgraft.data.formats.tsv import dataset as tsv_dataset
from visgraft.data.images.listing import visible_entries
from visgraft.data.splits import SPLITS

Splits = dict[str | None, Dataset]

_COLUMN_OPTIONS = ("path_column", "label_column", "split_column")
_KINDS = "a folder of images, a label table (.csv), a TSV dataset (.tsv or .yaml), a COCO .json or a Pascal VOC folder"


def read_splits(data: Any, **columns: str | None) -> Splits:
    """The splits that `data` itself names, in the order train, val, test. Data without splits is under None."""
    for name in columns.keys() - set(_COLUMN_OPTIONS):
        raise ConfigError(f"there is no option {name!r}.{suggest(name, [*_COLUMN_OPTIONS, 'split', 'val_fraction'])}")
    splits: Splits
    if isinstance(data, Dataset):
        splits = {None: data}
    elif isinstance(data, str | os.PathLike):
        splits = _read_path(_existing_path(data), columns)
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        splits = {None: adapt(data)}
    else:
        raise DataError(f"cannot read a {type(data).__name__} as a dataset. Give {_KINDS}, or a map-style dataset.")
    filled = {split: splits[split] for split in (*SPLITS, None) if split in splits and len(splits[split])}
    if not filled:
        raise DataError(f"{next(iter(splits.values())).source if splits else data} holds no samples.")
    return filled


def _existing_path(data: str | os.PathLike[str]) -> Path:
    text = os.fspath(data)
    if not text:
        raise DataError(f"the path of the data is empty. Give {_KINDS}.")
    path = expanded(text)
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
        return path
    if text == "demo":
        return demo_folder()
    try:
        near = suggest(path.name, (entry.name for entry in visible_entries(path.parent)))
    except (DataError, ValueError):
        near = ""
    raise DataError(f"{text} does not exist.{near} Give {_KINDS}.")


def _read_path(path: Path, columns: dict[str, str | None]) -> Splits:
    if tsv_dataset.is_tsv_dataset(path):
        return tsv_dataset.open_tsv_splits(path)
    if coco.is_coco(path):
        return coco.open_coco_splits(path)
    if voc.is_voc(path):
        return voc.open_voc_splits(path)
    if path.is_dir():
        return open_folder_splits(path)
    if path.suffix.lower() in TABLE_SUFFIXES and path.is_file():
        return open_table_splits(path, **columns)
    raise DataError(f"cannot read {path} as a dataset. Give {_KINDS}. Unpack an archive; save a workbook as CSV.")
