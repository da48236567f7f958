"""Files written by `torch.save` and by TorchScript, and plain pickles such as detectron2's."""

import io
import zipfile
from functools import cache
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from visgraft.weights.conventions import Conventions
from visgraft.weights.formats.pickles.arrays import Arrays, read_unzipped, typed
from visgraft.weights.formats.pickles.content import content_of
from visgraft.weights.formats.pickles.inert import read_pickle
from visgraft.weights.formats.pickles.torchscript import read_program
from visgraft.weights.formats.stored import Probe, Stored, Unreadable, WeightFormat

# The number that follows the pickle protocol's mark in files from before torch 1.6.
_UNZIPPED_MAGIC = b"\x8a\x0a" + torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_ZIP_HEADER_BYTES = 30


def _claims_torch(probe: Probe) -> bool:
    is_unzipped = probe.start.startswith(b"\x80") and _UNZIPPED_MAGIC in probe.start[:32]
    return is_unzipped or "data.pkl" in probe.members


def _read_torch(probe: Probe) -> Stored:
    if not probe.members:
        with probe.path.open("rb") as file:
            root, fetch_unzipped = read_unzipped(file, probe.path.stat().st_size)
        return content_of(root, Arrays(fetch_unzipped))
    with zipfile.ZipFile(probe.path) as archive:
        _check_crcs(archive)
        mapped = np.memmap(probe.path, np.uint8, "c")
        folder = probe.members["data.pkl"].filename.removesuffix("data.pkl")

        def values(name: str) -> Tensor:
            return _member_bytes(archive, mapped, archive.getinfo(folder + name))

        is_swapped = "byteorder" in probe.members and values("byteorder").numpy().tobytes() == b"big"

        @cache
        def fetch(key: str, dtype: torch.dtype) -> Tensor:
            data = values(f"data/{key}")
            return typed(data.view(-1, dtype.to_real().itemsize).flip(1).flatten() if is_swapped else data, dtype)

        root = read_pickle(io.BytesIO(values("data.pkl").numpy().tobytes()))
        if "constants.pkl" in probe.members:
            return read_program(root, Arrays(fetch), archive, folder)
        return content_of(root, Arrays(fetch))


def _check_crcs(archive: zipfile.ZipFile) -> None:
    """Otherwise a flipped bit would become a wrong weight."""
    for member in archive.infolist():
        # torch can be told to leave the CRCs out, and then writes zeros.
        if member.CRC:
            with archive.open(member) as file:
                while file.read(2**20):
                    pass


def _member_bytes(archive: zipfile.ZipFile, mapped: np.memmap, member: zipfile.ZipInfo) -> Tensor:
    """Mapped from the disk, unless the archive was packed again."""
    if member.compress_type != zipfile.ZIP_STORED:
        return torch.from_numpy(np.frombuffer(archive.read(member), np.uint8).copy())
    start = member.header_offset + _ZIP_HEADER_BYTES
    # The header ends with the lengths of the name and of the padding, which come before the data.
    start += sum(mapped[start - 4 : start].view("<u2").tolist())
    data = torch.from_numpy(mapped[start : start + member.file_size])
    return data.clone() if start % 16 else data


def _claims_plain(probe: Probe) -> bool:
    return probe.start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def _read_plain(probe: Probe) -> Stored:
    with probe.path.open("rb") as file:
        return content_of(read_pickle(file), Arrays(_fetch_nothing))


def _fetch_nothing(key: str, dtype: torch.dtype) -> NoReturn:
    raise Unreadable("its tensors lie outside it. Give the whole file that torch.save wrote.")


TORCH = WeightFormat("torch", "PyTorch", _claims_torch, _read_torch)
TORCHSCRIPT = WeightFormat(
    "torchscript",
    "TorchScript",
    lambda probe: {"data.pkl", "constants.pkl"} <= probe.members.keys(),
    _read_torch,
)
PICKLE = WeightFormat("pickle", "pickle", _claims_plain, _read_plain, Conventions(counters=r".*_momentum"))
