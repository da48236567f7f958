"""NNabla's parameter files: `.h5`, `.protobuf`, and either of them inside an `.nnp` archive."""

import math
import zipfile
from typing import IO

import numpy as np

from visgraft.weights.conventions import NNABLA
from visgraft.weights.formats.hdf5 import MAGIC, datasets_in, open_hdf5, tensor_of
from visgraft.weights.formats.protobuf import message_class, read_entries
from visgraft.weights.formats.stored import (
    Probe,
    Stored,
    Unreadable,
    WeightFormat,
    damaged,
    tensor_from_array,
)
from visgraft.weights.stated import Order, listed

_ENTRY_TAG = b"\xc2\x0c"
_IN_ARCHIVE = ("parameter.protobuf", "parameter.h5")

# `data` is a packed list of floats, which on the wire is the same as their little-endian bytes.
_PARAMETER = message_class(
    {"Parameter": {1: "bytes variable_name", 20: "Shape shape", 100: "bytes data"}, "Shape": {1: "int64s dim"}}
)


def _claims(probe: Probe) -> bool:
    return probe.start.startswith((MAGIC, _ENTRY_TAG)) or not probe.members.keys().isdisjoint(_IN_ARCHIVE)


def _read(probe: Probe) -> Stored:
    if "parameter.protobuf" in probe.members:
        member = probe.members["parameter.protobuf"]
        with zipfile.ZipFile(probe.path) as archive, archive.open(member) as packed:
            return _read_protobuf(packed, member.file_size)
    if probe.members or probe.start.startswith(MAGIC):
        return _read_h5(probe)
    with probe.path.open("rb") as file:
        return _read_protobuf(file, probe.path.stat().st_size)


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
    # NNabla makes a parameter when it is first used, which may have been in another network.
    return Stored(tensors, order=listed(tensors, is_run=False))


def _read_h5(probe: Probe) -> Stored:
    """HDF5 lists names alphabetically; the attribute `index` restores the order of creation."""
    with open_hdf5(probe, "parameter.h5" if probe.members else None) as file:
        datasets = datasets_in(file)
        if not all("need_grad" in item.attrs or "index" in item.attrs for item in datasets.values()):
            raise Unreadable(
                "it is an HDF5 file that Keras or NNabla did not write. Export the weights as safetensors."
            )
        ordered = all("index" in item.attrs for item in datasets.values())
        names = sorted(datasets, key=lambda name: int(datasets[name].attrs["index"])) if ordered else list(datasets)
        order = listed(names, is_run=False) if ordered else Order()
        return Stored({name: tensor_of(datasets[name]) for name in names}, order=order)


FORMAT = WeightFormat("nnabla", "NNabla", _claims, _read, NNABLA)
