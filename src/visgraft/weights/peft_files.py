"""The files that peft leaves in a folder: an adapter's config, and perhaps the adapter apart from its base model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath

from visgraft.core.errors import WeightsError
from visgraft.weights.checkpoint import ADAPTER_CONFIG, Checkpoint
from visgraft.weights.sources import INDEX_SUFFIX, Location, is_hub_id

_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_BASES = tuple(name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", INDEX_SUFFIX))


def with_adapter(checkpoint: Checkpoint, location: Location, read: Callable[[Location], Checkpoint]) -> Checkpoint:
    """Add the adapter's config and, to an adapter that the user named, the base model that lies beside it."""
    file = PurePosixPath(location.weight_file())

    def beside(*names: str) -> str | None:
        paths = (str(file.with_name(name)) for name in names)
        is_local = not is_hub_id(location.name)
        return next(
            (path for path in paths if path in location.files or (is_local and location.fetch(path).is_file())), None
        )

    if not any("lora_" in name for name in checkpoint.tensors):
        if location.chosen is None and file.name not in _ADAPTERS and (adapter := beside(*_ADAPTERS)):
            folder = location.name.rstrip("/")
            raise WeightsError(
                f"{location.name} holds {file} and {adapter}, and does not say whether the adapter is merged in. "
                f"Name {folder}/{adapter} to add it, or {folder}/{file} to go without."
            )
        return checkpoint
    if file.name in _ADAPTERS and (base := beside(*_BASES)):
        whole = read(replace(location, files=(base,), chosen=base))
        if not any("lora_" in name for name in whole.tensors):
            checkpoint = replace(checkpoint, tensors={**whole.tensors, **checkpoint.tensors})
    if config := beside(ADAPTER_CONFIG):
        return replace(checkpoint, adapter_config=replace(location, files=(config,)).read_json(config))
    return checkpoint
