"""NNabla's parameter files: `.h5`, `.protobuf`, and either of them inside an `.nnp` archive."""

import math
from typing import IO, Any

import numpy as np

from visgraft.core.errors import WeightsError
from visgraft.core.extras import require_extra
from visgraft.weights.formats.protobuf import message_class, read_entries
from visgraft.weights.formats.stored import Stored, Unreadable, check_unpacked_size, damaged, tensor_from_array

ENTRY_TAG = b"\xc2\x0c"

# `data` is a packed list of floats, which on the wire is the same as their little-endian bytes.
_PARAMETER = message_class(
    {"Parameter": {1: "bytes variable_name", 20: "Shape shape", 100: "bytes data"}, "Shape": {1: "int64s dim"}}
)


def read_nnabla_protobuf(file: IO[bytes], size: int) -> Stored:
    """The file lists the parameters in the order of their creation."""
    tensors = {}
    for message in read_entries(file, size, ENTRY_TAG, _PARAMETER):
        name, shape, data = message.variable_name.decode(), tuple(message.shape.dim), message.data
        del message
        if len(data) != 4 * math.prod(shape):
            raise damaged(f"{name!r} has {len(data)} bytes for the shape {list(shape)}")
        tensors[name] = tensor_from_array(np.frombuffer(data, "<f4").reshape(shape))
        del data
    return Stored(tensors, "nnabla", ordered=True)


def read_nnabla_h5(file: IO[bytes]) -> Stored:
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
        return Stored({name: tensor_from_array(datasets[name][...]) for name in names}, "nnabla", ordered=ordered)
