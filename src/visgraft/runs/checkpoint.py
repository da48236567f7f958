"""One checkpoint file: safetensors, with a checksum of the whole file in its header."""

import errno
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from visgraft.core.errors import RunError
from visgraft.core.files import atomic_path
from visgraft.core.tensor_files import open_safetensors
from visgraft.runs.tree import flatten, unflatten

FORMAT_VERSION = 1

_TREE = ".tree.json"  # The leading dot keeps this name apart from the dotted paths.
_CHECKSUM_KEY = b'"crc32":"'
_BLANK_CHECKSUM = b"00000000"
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.
_CHUNK_BYTES = 2**18  # Small enough to be summed while it is still in the processor's cache.


class DamagedCheckpointError(Exception):
    """The file is not as it was written. The message says how, in a few words."""


def write_checkpoint(path: Path, state: Mapping[str, Any], facts: Mapping[str, int]) -> None:
    """Write named states atomically. `facts` go into the header."""
    tree, tensors = flatten(state)
    tensors[_TREE] = torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)
    metadata = {name: str(number) for name, number in facts.items()}
    metadata |= {"visgraft_checkpoint": str(FORMAT_VERSION), "crc32": _BLANK_CHECKSUM.decode()}
    with atomic_path(path) as partial:
        partial.touch()
        usual_mode = partial.stat().st_mode
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error).removeprefix("Error while serializing: ")) from error
        if partial.stat().st_mode != usual_mode:
            partial.chmod(usual_mode)  # safetensors writes through a temporary file that only its owner can read.
        with partial.open("rb+") as file:
            position, _, checksum = _checksums(file)
            file.seek(position)
            file.write(checksum)


def verify_checkpoint(path: Path) -> dict[str, int]:
    """Check every byte of a checkpoint, and return its facts."""
    with _reading():
        with path.open("rb") as file:
            _, stated, actual = _checksums(file)
        if stated != actual:
            raise DamagedCheckpointError("its checksum does not match")
        facts = read_facts(path)
        # Only now is the version believed: a flipped bit must lead to a fallback, not to a refusal.
        version = facts.pop("visgraft_checkpoint")
    if version > FORMAT_VERSION:
        raise RunError(
            f"{path} has checkpoint format {version}, and this visgraft reads up to {FORMAT_VERSION}. Upgrade visgraft."
        )
    return facts


def read_facts(path: Path) -> dict[str, int]:
    """As the header states them."""
    with _reading(), open_safetensors(path) as file:
        metadata = file.metadata() or {}
        return {name: int(text) for name, text in metadata.items() if text.isdecimal() and name != "crc32"}


def read_checkpoint(path: Path, names: list[str]) -> dict[str, Any]:
    """The states of a verified checkpoint, by name. Those not in `names` are left unread, and come as None."""
    with _reading(), open_safetensors(path) as file:
        tensors = file.get_tensors()
        tree = json.loads(tensors[_TREE].numpy().tobytes())
        return {name: unflatten(node, tensors) if name in names else None for name, node in tree.items()}


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError) as error:
        raise DamagedCheckpointError("it is not a file") from error
    except OSError as error:
        if error.errno == errno.EIO:
            raise DamagedCheckpointError(error.strerror) from error
        raise RunError(f"cannot read a checkpoint: {error}. Mend that and start again.") from error
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(f"it cannot be parsed: {error}") from error


def _checksums(file: BinaryIO) -> tuple[int, bytes, bytes]:
    """Where the checksum stands, what it says, and what it should say: the file's CRC-32 with those digits blank."""
    length = file.read(8)
    header = length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))
    before, key, after = header.partition(_CHECKSUM_KEY)
    if not key:
        raise DamagedCheckpointError("it has no checksum")
    digits = len(_BLANK_CHECKSUM)
    checksum = zlib.crc32(before + key + _BLANK_CHECKSUM + after[digits:])
    while chunk := file.read(_CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return len(before + key), after[:digits], b"%08x" % checksum
