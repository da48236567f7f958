"""The model file: safetensors, with a `ModelSpec` in its metadata."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace

import torch
from safetensors.torch import save
from torch import Tensor, nn

from visgraft.core.errors import ModelError, first_few
from visgraft.core.files import PathLike, expanded, write_bytes
from visgraft.core.modules import plain_name, unwrap
from visgraft.core.pixel_rules import PUBLISHED_RULES
from visgraft.models.build import graft_model
from visgraft.models.given import is_given
from visgraft.models.licenses import license_of, warn_of_license
from visgraft.models.outputs import give_units
from visgraft.models.providers import construct, provider_of
from visgraft.models.published import describe_published
from visgraft.models.resolving import is_known_word
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.runs.saved_model import MODEL_FILE, model_so_far
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.checksum import with_checksum
from visgraft.weights.load import load_weights
from visgraft.weights.read import open_checkpoint
from visgraft.weights.sources import Location, is_hub_id, locate
from visgraft.weights.trust import size_limited


def save_model(module: nn.Module, spec: ModelSpec, path: PathLike) -> None:
    """Write the model and its description atomically. Equal weights and descriptions give equal bytes."""
    write_model(unwrap(module).state_dict(), spec.to_metadata(), path)


def write_model(weights: Mapping[str, object], metadata: Mapping[str, str], path: PathLike) -> None:
    """As `save_model`, from a state dict and the metadata of a `ModelSpec`."""
    tensors, storages = {}, set()
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise ModelError(f"cannot save {name} in {path}: it is not a tensor. Keep it in a buffer.")
        tensor = value.cpu().contiguous()
        # safetensors refuses tensors that share memory, and each name must be there for load_state_dict.
        storage = tensor.untyped_storage().data_ptr()
        tensors[plain_name(name)] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    write_bytes(path, save(tensors, with_checksum(metadata, tensors)))


def read_model(
    source: PathLike, *, trust_code: bool = False, takes_backbones: bool = False
) -> tuple[nn.Module, ModelSpec]:
    """Rebuild a model, in eval mode on the CPU, from a run folder, a model file or "hf:org/name".

    An unfinished run gives its model so far. A timm or transformers model comes with its own labels and preprocessing.
    Without `trust_code`, a description that would import a module, or open or download anything, is refused.
    With `takes_backbones`, a model without classes is read too, and so is one that is given by its name.
    """
    if takes_backbones and is_known_word(source) and not expanded(source).exists():
        with torch.random.fork_rng(devices=[]):
            bare = graft_model(source, num_classes=0)
        warn_of_license(bare.license, source)
        return bare.module.eval(), ModelSpec(
            model=bare.name, options=bare.options, classes=[], preprocessing=bare.preprocessing,
            pixel_rules=PUBLISHED_RULES, license=bare.license,
        )  # fmt: skip
    location = locate(source)
    checkpoint = _of_unfinished_run(location) or open_checkpoint(location)
    blueprint = describe_published(location, checkpoint, trust_code=trust_code)
    spec = ModelSpec.from_metadata(checkpoint.metadata, location.name)
    if spec is None and not blueprint.options["num_classes"] and not takes_backbones:
        raise without_classes(location.name)
    if blueprint.inexact:
        raise ModelError(
            f"cannot show {location.name} its images as its publisher does: {blueprint.inexact}. Run it with its own "
            f"library, or fine-tune it first: visgraft train DATA --model {location.name}"
        )
    if not {"size", "mean", "std"} <= blueprint.preprocessing.keys():
        raise ModelError(
            f"{location.name} does not say how to size and normalise images. "
            "Save its processor beside it, as preprocessor_config.json."
        )
    # Initialising draws random numbers, and reading a file should not move the caller's generator.
    limit = nullcontext() if trust_code else size_limited(checkpoint.tensors, location.name)
    with torch.random.fork_rng(devices=[]), limit:
        module = construct(blueprint.name, blueprint.options)
    if is_given(blueprint.name):
        _require_alike(module, checkpoint)
    _fill(module, provider_of(blueprint.name).with_present_names(module, checkpoint))
    if spec is None:
        spec = ModelSpec(
            model=blueprint.name,
            options=blueprint.options,
            task=blueprint.task,
            classes=blueprint.classes or [str(index) for index in range(blueprint.options["num_classes"])],
            preprocessing=Preprocessing(**blueprint.preprocessing),
            pixel_rules=PUBLISHED_RULES,
        )
    if spec.classes and len(spec.classes) != blueprint.options["num_classes"]:
        raise ModelError(
            f"{location.name} names {len(spec.classes)} classes, but its model has {blueprint.options['num_classes']} "
            "outputs. Save it again with one name an output."
        )
    if spec.output_scale and is_given(spec.model):
        module = deepcopy(module)  # The user's own must stay fit to be trained or loaded again.
    give_units(module, spec.output_scale)
    spec = replace(spec, license=license_of(checkpoint))
    warn_of_license(spec.license, location.name)
    return module.eval(), spec


def without_classes(name: object) -> ModelError:
    return ModelError(f"{name} is a backbone with no classes. Train it first: visgraft train DATA --model {name}")


def _of_unfinished_run(location: Location) -> Checkpoint | None:
    if is_hub_id(location.name) or location.chosen or MODEL_FILE in location.files:
        return None
    saved = model_so_far(expanded(location.name))
    if saved is None:
        return None
    tensors = {plain_name(name): value for name, value in saved.weights.items()}
    return Checkpoint(tensors, "safetensors", location.name, metadata=saved.metadata)


def _require_alike(module: nn.Module, checkpoint: Checkpoint) -> None:
    own, stored = (
        {(name, each.shape) for name, each in found.items()} for found in (module.state_dict(), checkpoint.tensors)
    )
    if others := sorted({name for name, _ in own ^ stored}):
        raise ModelError(
            f"the module differs from that of {checkpoint.name} in {first_few(others)}. Build it as for training."
        )


def _fill(module: nn.Module, checkpoint: Checkpoint) -> None:
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if shapes == {name: tensor.shape for name, tensor in checkpoint.tensors.items()}:
        module.load_state_dict(checkpoint.tensors)
    # Libraries rename their layers between versions.
    elif missing := load_weights(module, checkpoint).initialised:
        raise ModelError(
            f"{checkpoint.name} has no weights for {first_few(missing)} of the model that it describes. "
            "Download or copy it again, or restore the model's code as it was when the file was written."
        )
