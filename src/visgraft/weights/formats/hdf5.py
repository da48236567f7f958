"""What the formats in HDF5 files share."""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from visgraft.core.errors import WeightsError
from visgraft.core.extras import require_extra
from visgraft.weights.formats.stored import Probe, Unreadable, check_unpacked_size, damaged, tensor_from_bytes

if TYPE_CHECKING:
    import h5py

MAGIC = b"\x89HDF"


@contextmanager
def open_hdf5(probe: Probe, member: str | None = None) -> Iterator["h5py.File"]:
    """The file, or that member of it if it is a zip archive."""
    require_extra("hdf5", "reading Keras's and NNabla's files", "h5py", error=WeightsError)
    import h5py

    with probe.path.open("rb") if member is None else TemporaryFile() as file:
        if member is not None:
            # HDF5 jumps about, which is slow inside an archive and skips the CRC.
            with zipfile.ZipFile(probe.path) as archive, archive.open(probe.members[member]) as packed:
                shutil.copyfileobj(packed, file)
        with h5py.File(file, "r") as opened:
            yield opened


def datasets_in(file: "h5py.File") -> dict[str, "h5py.Dataset"]:
    """By their paths. Links are not followed, since they can lead to any other file."""
    import h5py

    datasets = {}

    def collect(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            datasets[name] = item

    file.visititems(collect)
    if any(item.external or item.is_virtual for item in datasets.values()):
        raise Unreadable("its data lies in other files. Save it again from the framework that it came from.")
    check_unpacked_size(sum(item.nbytes for item in datasets.values()))
    return datasets


def tensor_of(dataset: "h5py.Dataset") -> Tensor:
    is_bfloat16 = dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2
    if dataset.dtype.kind not in "biufc" and not is_bfloat16:
        raise damaged(f"{dataset.name} holds no numbers")
    values = np.asarray(dataset[...])
    return tensor_from_bytes(
        values.reshape(-1).view(np.uint8).data, "bfloat16" if is_bfloat16 else values.dtype.str, values.shape
    )


def text_of(value: object) -> str:
    """An attribute, which h5py gives as text or as bytes."""
    return value.decode() if isinstance(value, bytes) else str(value)
