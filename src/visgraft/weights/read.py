"""Read the weights of any source into named tensors."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from torch import Tensor

from visgraft.core.errors import WeightsError, first_few
from visgraft.core.files import PathLike
from visgraft.core.urls import bare_url, is_url
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.download import download, verify_checksum
from visgraft.weights.formats.containers import choose_weights
from visgraft.weights.formats.stored import Stored, Unreadable, settings_by_name
from visgraft.weights.formats.table import conventions_of, read_file
from visgraft.weights.peft_files import with_adapter
from visgraft.weights.sources import INDEX_SUFFIX, Location, locate

Source = PathLike | Mapping[str, Any] | Checkpoint | Location


def read_weights(source: Source, ema: bool = False, *, checksum: str | None = None) -> dict[str, Tensor]:
    """Read a model's tensors, under the names and shapes that the file gives them.

    Args:
        source: A file, a folder, an http(s) URL, "hf:org/name" or a mapping of tensors.
        ema: Take the averaged weights of a training checkpoint, and raise if it has none.
        checksum: The file's SHA-256 in hex, or at least its first 8 digits.

    Raises:
        WeightsError: The source is missing, damaged or not a checkpoint, or only its own code could read it.
    """
    checkpoint = open_checkpoint(source, ema=ema, checksum=checksum)
    if isinstance(source, Mapping):
        return dict(checkpoint.tensors)
    # Copies, because saving memory-mapped tensors back over their own file would crash and destroy it.
    return {name: tensor.clone() for name, tensor in checkpoint.tensors.items()}


def open_checkpoint(source: Source, *, ema: bool = False, checksum: str | None = None) -> Checkpoint:
    """As `read_weights`, memory-mapped, with the format and what was set aside. A `Checkpoint` passes through."""
    if isinstance(source, Checkpoint):
        return source
    name = _name_of(source)
    if not isinstance(source, Mapping | Location) and not is_url(source):
        source = locate(source)
    try:
        stored = _read(source, checksum)
        conventions = stored.conventions or conventions_of(stored.format)
        tensors, aside, beside = choose_weights(stored, conventions, ema=ema)
    except Unreadable as error:
        raise WeightsError(f"cannot read {name}: {error}") from error
    checkpoint = Checkpoint(
        tensors, stored.format, name, tuple(aside), stored.order, stored.metadata, conventions, stored.network
    )
    checkpoint = replace(checkpoint, beside=beside, settings=settings_by_name(stored, tensors))
    if not isinstance(source, Location):
        return checkpoint
    checkpoint = with_adapter(checkpoint, source, open_checkpoint)
    return replace(checkpoint, read_config=source.read_config, read_card=source.read_card)


def _name_of(source: object) -> str:
    if isinstance(source, Mapping):
        return "the given tensors"
    if isinstance(source, Location):
        return source.name
    if isinstance(source, str | os.PathLike):
        return bare_url(str(source)) if is_url(source) else os.fspath(source)
    raise WeightsError(
        f"cannot read weights from a {type(source).__name__}. "
        'Give a path, a URL, "hf:org/name" or a mapping of tensors, such as a model\'s state_dict().'
    )


def _read(source: PathLike | Mapping[str, Any] | Location, checksum: str | None) -> Stored:
    if isinstance(source, Mapping):
        if checksum is not None:
            raise Unreadable("only a file has a checksum. Leave `checksum` out.")
        return Stored(source, "mapping")
    if not isinstance(source, Location):
        path = download(str(source), checksum)
        try:
            return read_file(path)
        except Unreadable:
            # A login page, or a body cut short by a server that stated no length, must not be served again.
            path.unlink(missing_ok=True)
            raise
    location = source
    file = location.weight_file()
    if file.endswith(INDEX_SUFFIX):
        if checksum is not None:
            raise Unreadable("one checksum cannot cover its several shards. Leave `checksum` out.")
        return _read_shards(location, file)
    path = location.fetch(file)
    verify_checksum(path, checksum, location.name)
    # A large ONNX model keeps its weights in a second file, and Keras its config.
    companions = {"config.json"} if file == "model.weights.h5" else {f"{file}.data", f"{file}_data"}
    for companion in companions & set(location.files):
        location.fetch(companion)
    return read_file(path)


def _read_shards(location: Location, index: str) -> Stored:
    homes = location.read_json(index).get("weight_map")
    if not homes or not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise Unreadable(f"{index} has no weight_map that names each tensor's shard. Download or copy it again.")
    shards = {}
    for shard in dict.fromkeys(homes.values()):
        if any(mark in shard for mark in "/\\:"):
            raise Unreadable(f"{index} names {shard!r}, which is outside its folder. Put the shards beside it.")
        try:
            shards[shard] = read_file(location.fetch(str(PurePosixPath(index).parent / shard)))
        except Unreadable as error:
            raise Unreadable(f"its shard {shard}: {error}") from error
    if missing := [name for name, shard in homes.items() if name not in shards[shard].content]:
        raise Unreadable(f"its shards lack {first_few(missing)}, which {index} lists. Download or copy them again.")
    tensors = {name: shards[shard].content[name] for name, shard in homes.items()}
    return replace(next(iter(shards.values())), content=tensors)
