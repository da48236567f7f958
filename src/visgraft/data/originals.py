"""What the images of a pack were before they were shrunk, so that a model knows its own.

Keys alone would not do: unrelated data has a 1.jpg too. The file has two little-endian uint64 for each sample, the
digests of its key and of its original file.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from visgraft.core.console import log
from visgraft.core.files import write_bytes
from visgraft.core.rng import text_digests
from visgraft.data.archives.path import through_archive
from visgraft.data.dataset import Dataset
from visgraft.data.passed import Digests

SUFFIX = ".originals"


def write_originals(path: Path, keys: Sequence[str], contents: Digests) -> None:
    write_bytes(path, np.column_stack([text_digests(keys), contents]).astype("<u8").tobytes())


def originals_of(dataset: Dataset) -> Digests:
    """The digest of each image's original, or 0."""
    source, none = Path(dataset.source), np.zeros(len(dataset), np.uint64)
    if dataset.format != "tsv" or not (path := through_archive(source.parent / (source.stem + SUFFIX))).is_file():
        return none
    try:
        by_key = dict(np.frombuffer(path.read_bytes(), "<u8").reshape(-1, 2).tolist())
    except (OSError, ValueError):
        log.warning("%s is damaged, so images that a model was trained on may pass for new ones. Pack again.", path)
        return none
    return np.array([by_key.get(name, 0) for name in text_digests(dataset.key_list()).tolist()], np.uint64)
