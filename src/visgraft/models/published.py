"""Read what a model file, a folder or a Hub repository says about the model that its weights are for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from visgraft.core.errors import ModelError
from visgraft.models import detectors, timm_models, transformers_models
from visgraft.models.blueprint import Blueprint
from visgraft.models.spec import ModelSpec, Preprocessing, describe_fault
from visgraft.models.trust import check_trusted
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.sources import Location


def describe_published(location: Location, checkpoint: Checkpoint, *, trust_code: bool) -> Blueprint:
    """The description in one of our files, or else in timm's or transformers' files beside the weights."""
    if spec := ModelSpec.from_metadata(checkpoint.metadata, location.name):
        options = {"num_classes": len(spec.classes)} | spec.options if spec.classes else spec.options
        blueprint = Blueprint(spec.model, options, classes=spec.classes)
    else:
        config = location.read_json("config.json")
        if "architecture" not in config and "model_type" not in config:
            raise ModelError(
                f"{location.name} holds weights, but does not say which model they are for. Name the model, and give "
                f"this as its weights: visgraft weights convert {location.name} --into NAME --out FILE"
            )
        with _reading("config.json", location):
            library = timm_models if "architecture" in config else transformers_models
            blueprint = (detectors if _is_detector(config) else library).describe_repository(config)
    if not trust_code:
        check_trusted(blueprint.name, blueprint.options, location.name)
    return replace(blueprint, weights=checkpoint, preprocessing=published_preprocessing(location, checkpoint))


def published_preprocessing(location: Location | None, checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of `Preprocessing` that came with the weights."""
    if spec := ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name):
        return asdict(spec.preprocessing)
    if location is None:
        return {}
    config = location.read_json("config.json")
    file = "config.json" if "architecture" in config else "preprocessor_config.json"
    with _reading(file, location):
        if "architecture" in config:
            known = timm_models.read_preprocessing(config.get("pretrained_cfg", config))
        else:
            known = transformers_models.read_preprocessing(location.read_json(file))
            if _is_detector(config):
                known |= detectors.read_framing(location.read_json(file))
        Preprocessing(**known)
    return known


def _is_detector(config: dict[str, Any]) -> bool:
    return detectors.is_detector(f"{transformers_models.PREFIX}{config.get('model_type')}")


@contextmanager
def _reading(file: str, location: Location) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, ModelError) as error:
        detail = str(error) if isinstance(error, ModelError) else f"{describe_fault(error)}."
        raise ModelError(f"cannot use {file} of {location.name}: {detail}") from error
