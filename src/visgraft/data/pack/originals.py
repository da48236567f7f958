"""What the images of a pack were before they were shrunk or their masks were packed, so that a run knows its own.

Keys alone would not do: unrelated data has a 1.jpg too. The file has two little-endian uint64 for each sample, the
digests of its key and of its original content.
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


def with_originals(dataset: Dataset, found: Digests, known: Digests) -> Digests:
    """The contents `found` in `dataset`, with the original's in the place of each that is not `known`."""
    source = Path(dataset.source)
    if dataset.format != "tsv" or not (path := through_archive(source.parent / (source.stem + SUFFIX))).is_file():
        return found
    try:
        rows = np.frombuffer(path.read_bytes(), "<u8").reshape(-1, 2)
    except (OSError, ValueError):
        log.warning("%s is damaged, so images that the run was trained on may pass for new ones. Pack again.", path)
        return found
    by_key, names = dict(rows[np.isin(rows[:, 1], known)].tolist()), text_digests(dataset.key_list()).tolist()
    originals = np.array([by_key.get(name, 0) for name in names], np.uint64)
    return np.where(np.isin(found, known) | (found == 0) | (originals == 0), found, originals)
