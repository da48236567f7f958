"""From files to samples: image folders, label tables, TSV, COCO and VOC. Nothing here imports torch."""

from visgraft.data.check import DataReport, check_data, screen
from visgraft.data.dataset import Dataset
from visgraft.data.decode import decode_image, read_image
from visgraft.data.open import open_dataset, open_splits
from visgraft.data.pack import pack_dataset
from visgraft.data.shapes import aspect_ratios
from visgraft.data.tsv import TsvFile, concat_tsv, remove_tsv, write_tsv
from visgraft.data.views import Subset

__all__ = [
    "DataReport",
    "Dataset",
    "Subset",
    "TsvFile",
    "aspect_ratios",
    "check_data",
    "concat_tsv",
    "decode_image",
    "open_dataset",
    "open_splits",
    "pack_dataset",
    "read_image",
    "remove_tsv",
    "screen",
    "write_tsv",
]
