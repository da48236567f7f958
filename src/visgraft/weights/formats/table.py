"""Tell a file's format from its first bytes, since `.ckpt`, `.bin` and `.pt` each stand for several."""

import shutil
import zipfile
import zlib
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from safetensors import SafetensorError, safe_open

from visgraft.weights.formats import mindspore, nnabla, pytorch
from visgraft.weights.formats.stored import Stored, Unreadable, check_unpacked_size, damaged

_FORMATS = "Give a safetensors, PyTorch, MindSpore, NNabla or .npz file."
_PARSE_ERRORS = (SafetensorError, zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, OSError)


def read_file(path: Path) -> Stored:
    """Read one file of any known format, or raise `Unreadable`."""
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise Unreadable(f"{error.strerror}. Check the path and its permissions.") from error
    try:
        return _read_by_signature(path, start)
    except _PARSE_ERRORS as error:
        raise damaged(error) from error
    except MemoryError as error:
        raise Unreadable("it does not fit in memory. Save it as safetensors, which is read from the disk.") from error


def _read_by_signature(path: Path, start: bytes) -> Stored:
    # First, because safetensors begins with a length, which can look like any other signature.
    if start[4:9] == b"\0\0\0\0{":
        return _read_safetensors(path)
    if start.startswith(b"PK\x03\x04"):
        return _read_archive(path)
    if start.startswith(b"\x80") and pytorch.LEGACY_MAGIC in start[:32]:
        return pytorch.read_torch(path, zipped=False)
    if start.startswith(b"\x89HDF"):
        with path.open("rb") as file:
            return nnabla.read_nnabla_h5(file)
    if start.startswith(nnabla.ENTRY_TAG):
        with path.open("rb") as file:
            return nnabla.read_nnabla_protobuf(file, path.stat().st_size)
    # The tag is a line feed, which also starts many text files; the tensor's tag, 0x12, is in none of them.
    if start.startswith(mindspore.ENTRY_TAG) and b"\x12" in start:
        return mindspore.read_mindspore(path)
    raise Unreadable(_describe_other(start))


def _describe_other(start: bytes) -> str:
    if not start:
        return "it is empty. Download or copy it again."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the weights themselves. Run `git lfs pull` in its repository."
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "it is a web page, not a checkpoint. Use the link that downloads the file itself."
    if start.startswith(b"\x80"):
        return f"it is a plain pickle, and unpickling it could run code. {pytorch.RESAVE_ADVICE}"
    if start[257:262] == b"ustar":
        return f"it is a tar archive. Unpack it. The oldest PyTorch files are tar too: {pytorch.RESAVE_ADVICE}"
    return f"it is not a checkpoint of a known format. {_FORMATS}"


def _read_safetensors(path: Path) -> Stored:
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not iterable)
    return Stored(tensors, "mindspore" if metadata.get("format") == "ms" else "safetensors", metadata=metadata)


def _read_archive(path: Path) -> Stored:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.rpartition("/")[2]: member for member in archive.infolist()}
        check_unpacked_size(sum(item.file_size for item in archive.infolist() if item.compress_type))
        if "constants.pkl" in members:
            raise Unreadable(f"it is a TorchScript program, and loading it would run code. {pytorch.RESAVE_ADVICE}")
        if "data.pkl" in members:
            pytorch.check_crcs(archive)
            return pytorch.read_torch(path, zipped=True)
        if "parameter.protobuf" in members:
            with archive.open(members["parameter.protobuf"]) as file:
                return nnabla.read_nnabla_protobuf(file, members["parameter.protobuf"].file_size)
        if "parameter.h5" in members:
            # HDF5 jumps about, which is slow inside an archive and skips the CRC.
            with TemporaryFile() as unpacked, archive.open(members["parameter.h5"]) as file:
                shutil.copyfileobj(file, unpacked)
                return nnabla.read_nnabla_h5(unpacked)
        if not all(name.endswith(".npy") for name in members):
            raise Unreadable(f"it is a zip archive, but not a checkpoint. Unpack it. {_FORMATS}")
    return _read_npz(path)


def _read_npz(path: Path) -> Stored:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return Stored(dict(arrays), "npz")
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise Unreadable("it holds pickled objects, which could run code. Use numpy.savez(path, **arrays).") from error
