"""NNabla's parameter files: `.h5`, `.protobuf`, and either of them inside an `.nnp` archive."""

import math
import shutil
import zipfile
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from visgraft.core.errors import WeightsError
from visgraft.core.extras import require_extra
from visgraft.weights.conventions import NNABLA
from visgraft.weights.formats.protobuf import message_class, read_entries
from visgraft.weights.formats.stored import (
    Probe,
    Stored,
    Unreadable,
    WeightFormat,
    check_unpacked_size,
    damaged,
    tensor_from_array,
)

_ENTRY_TAG = b"\xc2\x0c"
_HDF5_MAGIC = b"\x89HDF"
_IN_ARCHIVE = ("parameter.protobuf", "parameter.h5")

# `data` is a packed list of floats, which on the wire is the same as their little-endian bytes.
_PARAMETER = message_class(
    {"Parameter": {1: "bytes variable_name", 20: "Shape shape", 100: "bytes data"}, "Shape": {1: "int64s dim"}}
)


def _claims(probe: Probe) -> bool:
    return probe.start.startswith((_HDF5_MAGIC, _ENTRY_TAG)) or not probe.members.keys().isdisjoint(_IN_ARCHIVE)


def _read(probe: Probe) -> Stored:
    if not probe.members:
        with probe.path.open("rb") as file:
            is_hdf5 = probe.start.startswith(_HDF5_MAGIC)
            return _read_h5(file) if is_hdf5 else _read_protobuf(file, probe.path.stat().st_size)
    member = next(probe.members[name] for name in _IN_ARCHIVE if name in probe.members)
    with zipfile.ZipFile(probe.path) as archive, archive.open(member) as packed:
        if member.filename.endswith(".protobuf"):
            return _read_protobuf(packed, member.file_size)
        # HDF5 jumps about, which is slow inside an archive and skips the CRC.
        with TemporaryFile() as unpacked:
            shutil.copyfileobj(packed, unpacked)
            return _read_h5(unpacked)


def _read_protobuf(file: IO[bytes], size: int) -> Stored:
    """The file lists the parameters in the order of their creation."""
    tensors = {}
    for message in read_entries(file, size, _ENTRY_TAG, _PARAMETER):
        name, shape, data = message.variable_name.decode(), tuple(message.shape.dim), message.data
        del message
        if len(data) != 4 * math.prod(shape):
            raise damaged(f"{name!r} has {len(data)} bytes for the shape {list(shape)}")
        tensors[name] = tensor_from_array(np.frombuffer(data, "<f4").reshape(shape))
        del data
    return Stored(tensors, ordered=True)


def _read_h5(file: IO[bytes]) -> Stored:
    """HDF5 lists names alphabetically; the attribute `index` restores the order of creation."""
    require_extra("nnabla", "reading NNabla's HDF5 files", "h5py", error=WeightsError)
    import h5py

    datasets: dict[str, Any] = {}

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            datasets[name] = item

    with h5py.File(file, "r") as archive:
        archive.visititems(collect)
        # Keras also writes .h5, with its kernels in another layout.
        if not all("need_grad" in item.attrs or "index" in item.attrs for item in datasets.values()):
            raise Unreadable("it is an HDF5 file that NNabla did not write. Export the weights as safetensors.")
        if any(item.external or item.is_virtual for item in datasets.values()):
            raise Unreadable("its data lies in other files. Save it again with NNabla's save_parameters.")
        check_unpacked_size(sum(item.nbytes for item in datasets.values()))
        ordered = all("index" in item.attrs for item in datasets.values())
        names = sorted(datasets, key=lambda name: int(datasets[name].attrs["index"])) if ordered else list(datasets)
        return Stored({name: tensor_from_array(datasets[name][...]) for name in names}, ordered=ordered)


FORMAT = WeightFormat("nnabla", "NNabla", _claims, _read, NNABLA)
