"""From files to samples: image folders, label tables, TSV, COCO and VOC. Nothing here imports torch."""

from visgraft.core.pixel_rules import PixelRules
from visgraft.data.check import DataReport, check_data
from visgraft.data.dataset import Dataset
from visgraft.data.formats.tsv.file import TsvFile
from visgraft.data.formats.tsv.write import concat_tsv, remove_tsv, write_tsv
from visgraft.data.pack.write import pack_dataset
from visgraft.data.shapes import aspect_ratios

__all__ = [
    "DataReport",
    "Dataset",
    "PixelRules",
    "TsvFile",
    "aspect_ratios",
    "check_data",
    "concat_tsv",
    "pack_dataset",
    "remove_tsv",
    "write_tsv",
]
