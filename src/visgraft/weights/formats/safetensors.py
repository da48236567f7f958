"""safetensors, mapped from the disk."""

from safetensors import SafetensorError

from visgraft.core.tensor_files import open_safetensors
from visgraft.weights.checksum import fails_checksum
from visgraft.weights.formats import mindspore
from visgraft.weights.formats.stored import Probe, Stored, Unreadable, WeightFormat, damaged


def _read(probe: Probe) -> Stored:
    try:
        with open_safetensors(probe.path) as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not iterable)
    except SafetensorError as error:
        raise damaged(error) from error
    if fails_checksum(metadata, tensors):
        raise Unreadable(
            "it is damaged: its weights do not match their checksum. Copy it again, or repeat the train command of its "
            "run, which makes it again. To change weights on purpose, write them with save_model."
        )
    return Stored(tensors, mindspore.FORMAT.name if metadata.get("format") == "ms" else "", metadata=metadata)


FORMAT = WeightFormat("safetensors", "safetensors", lambda probe: probe.start[4:9] == b"\0\0\0\0{", _read)
