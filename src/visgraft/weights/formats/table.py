"""The weight formats. A file's content tells its format, since `.ckpt`, `.bin` and `.pt` each stand for several."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

from visgraft.weights.conventions import Conventions
from visgraft.weights.formats import flax, mindspore, nnabla, npz, safetensors
from visgraft.weights.formats.keras import files as keras
from visgraft.weights.formats.onnx import files as onnx
from visgraft.weights.formats.pickles import pytorch
from visgraft.weights.formats.pickles.arrays import RESAVE_ADVICE
from visgraft.weights.formats.stored import Probe, Stored, Unreadable, WeightFormat, damaged

# The first that claims a file reads it. safetensors begins with a length, which can look like any other signature.
FORMATS: list[WeightFormat] = [
    safetensors.FORMAT,
    pytorch.TORCHSCRIPT,
    pytorch.TORCH,
    pytorch.PICKLE,
    keras.FORMAT,
    flax.FORMAT,
    onnx.FORMAT,
    mindspore.FORMAT,
    nnabla.FORMAT,
    npz.FORMAT,
]

_PARSE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    RuntimeError,
    OSError,
)


def read_file(path: Path) -> Stored:
    """Read one file of any known format, or raise `Unreadable`."""
    try:
        with path.open("rb") as file:
            probe = Probe(path, file.read(512))
    except OSError as error:
        raise Unreadable(f"{error.strerror}. Check the path and its permissions.") from error
    try:
        for each in FORMATS:
            if each.claims(probe):
                stored = each.read(probe)
                return replace(stored, format=stored.format or each.name)
    except _PARSE_ERRORS as error:
        raise damaged(error) from error
    except MemoryError as error:
        raise Unreadable("it does not fit in memory. Save it as safetensors, which is read from the disk.") from error
    raise Unreadable(_describe_other(probe))


def conventions_of(name: str) -> Conventions:
    """Those of the format `name`. Tensors from no file have PyTorch's."""
    return next((each.conventions for each in FORMATS if each.name == name), Conventions())


def _describe_other(probe: Probe) -> str:
    start = probe.start
    *others, last = (each.title for each in FORMATS)
    advice = f"Give a {', '.join(others)} or {last} file."
    if probe.members:
        return f"it is a zip archive, but not a checkpoint. Unpack it. {advice}"
    if not start:
        return "it is empty. Download or copy it again."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the weights themselves. Run `git lfs pull` in its repository."
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "it is a web page, not a checkpoint. Use the link that downloads the file itself."
    if start[257:262] == b"ustar":
        return f"it is a tar archive. Unpack it. The oldest PyTorch files are tar too: {RESAVE_ADVICE}"
    return f"it is not a checkpoint of a known format. {advice}"
