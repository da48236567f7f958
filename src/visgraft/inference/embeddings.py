"""Features in an .npz file, written as they come."""

import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from visgraft.core.errors import ConfigError
from visgraft.core.files import PathLike
from visgraft.core.outputs import Output


def features_file(path: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()) -> Output:
    """Raises unless features may go to `path`."""
    if Path(path).suffix.lower() != ".npz":
        raise ConfigError(f"cannot write features to {path}. Give --out a file that ends in .npz.")
    return Output(path, "embed", inputs=inputs, overwrite=overwrite)


def write_features(output: Output, paths: Sequence[str], batches: Iterable[NDArray[np.float32]]) -> None:
    """`batches` have a row for each of `paths`. Neither array needs `allow_pickle`."""
    with output.writing() as partial, zipfile.ZipFile(partial, "w") as archive:
        with archive.open("paths.npy", "w", force_zip64=True) as file:
            npy.write_array(file, np.array(paths, dtype=str))
        with archive.open("features.npy", "w", force_zip64=True) as file:
            for position, rows in enumerate(batches):
                if not position:
                    shape = (len(paths), rows.shape[1])
                    npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
                file.write(rows.astype("<f4", copy=False).tobytes())
