"""Read what a model file, a folder or a Hub repository says about the model that its weights are for."""

from dataclasses import asdict, replace
from typing import Any

from visgraft.core.errors import ModelError
from visgraft.models.blueprint import Blueprint
from visgraft.models.providers import PROVIDERS, provider_of
from visgraft.models.spec import ModelSpec
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.read import Source
from visgraft.weights.sources import Location

_ADVICE = "If you trust whoever made it, pass --trust-code (trust_code=True in Python)."


def describe_published(location: Location, checkpoint: Checkpoint, *, trust_code: bool) -> Blueprint:
    """The description in one of our files, or else in a library's files beside the weights."""
    if spec := ModelSpec.from_metadata(checkpoint.metadata, location.name):
        options = {"num_classes": len(spec.classes)} | spec.options if spec.classes else spec.options
        blueprint = Blueprint(spec.model, options, None, asdict(spec.preprocessing), spec.classes, spec.task)
        blueprint = replace(blueprint, is_stored=True)
    else:
        blueprint = _describe_repository(location)
    if not trust_code:
        _require_harmless(blueprint, location.name)
    return replace(blueprint, weights=checkpoint)


def published_preprocessing(location: Location | None, checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of `Preprocessing` that came with the weights."""
    if spec := ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name):
        return asdict(spec.preprocessing)
    beside = next(filter(None, (each.read_preprocessing(location) for each in PROVIDERS)), {}) if location else {}
    if checkpoint.network and checkpoint.network.normalisation:
        mean, std = checkpoint.network.normalisation
        return beside | {"mean": mean, "std": std}
    return beside


def task_of(weights: Source | None) -> str:
    """What opened weights were made for. Only a model file says so; any others count as a plain classifier's."""
    spec = ModelSpec.from_metadata(weights.metadata, weights.name) if isinstance(weights, Checkpoint) else None
    return spec.task if spec else Blueprint.task


def _describe_repository(location: Location) -> Blueprint:
    for provider in PROVIDERS:
        if blueprint := provider.describe_repository(location):
            return blueprint
    raise ModelError(
        f"{location.name} holds weights, but does not say which model they are for. Name the model, and give "
        f"this as its weights: visgraft weights convert {location.name} --into NAME --out FILE"
    )


def _require_harmless(blueprint: Blueprint, origin: str) -> None:
    """Raise unless building the model only makes layers: no import, no file, no download."""
    provider = provider_of(blueprint.name)
    if provider.imports_code(blueprint.name):
        raise ModelError(f"{origin} asks to import and call {blueprint.name!r}, which could run any code. {_ADVICE}")
    for key, value in blueprint.options.items():
        if not provider.is_harmless(key, value):
            raise ModelError(
                f"{origin} sets the option {key!r}, which could make the model read, download or run something. "
                + _ADVICE
            )
