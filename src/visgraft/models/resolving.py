"""From a name and a source of weights to a blueprint, and its weights into a module."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from visgraft.core.console import log
from visgraft.core.errors import ModelError, WeightsError
from visgraft.core.files import PathLike
from visgraft.core.urls import is_url
from visgraft.models.blueprint import Blueprint
from visgraft.models.given import is_given
from visgraft.models.licenses import license_of
from visgraft.models.pooling import Pooling, without_pooling
from visgraft.models.provider import Options
from visgraft.models.providers import PROVIDERS, provider_of
from visgraft.models.published import describe_published, published_preprocessing
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.download import DownloadError
from visgraft.weights.load import load_weights
from visgraft.weights.plan import WeightPlan
from visgraft.weights.read import Source, open_checkpoint
from visgraft.weights.sources import is_hub_id, locate


def given_options(options: Mapping[str, Any] | None, **common: Any) -> dict[str, Any]:
    given = dict(options or {}) | {key: value for key, value in common.items() if value is not None}
    for key, least in (("num_classes", 0), ("in_channels", 1)):
        if key in given and (not isinstance(given[key], int) or given[key] < least):
            raise ModelError(f"{key} is {given[key]!r}. Give a whole number of {least} or more.")
    return given


def resolve(
    name: PathLike, weights: bool | Source, given: dict[str, Any], trust_code: bool, load_options: dict[str, Any]
) -> Blueprint:
    """The blueprint with the user's options and the opened weights. Takes `checksum` out of `load_options`."""
    reading = {"ema": load_options.get("ema", False), "checksum": load_options.pop("checksum", None)}
    blueprint = describe_model(name, own_weights=weights is True, trust_code=trust_code)
    given = provider_of(blueprint.name).with_common_names(given)
    options = blueprint.options | given
    blueprint = replace(blueprint, options=options if Pooling.from_options(options) else without_pooling(options))
    if weights is True:
        own = _open_own_weights(blueprint, reading)
        own = own and _with_shape(own, blueprint.preprocessing)
        return replace(blueprint, weights=own, license=license_of(own, blueprint.license) if own else None)
    if weights is False or weights is None:
        return replace(blueprint, weights=None, license=None)
    location = locate(weights) if isinstance(weights, str | os.PathLike) and not is_url(weights) else None
    checkpoint = open_checkpoint(location or weights, **reading)
    try:
        published = published_preprocessing(location, checkpoint)
    except ModelError as error:
        log.warning("%s The model's own preprocessing stands in.", error)
        published = {}
    checkpoint, known = _with_shape(checkpoint, published), blueprint.preprocessing | published
    return replace(blueprint, weights=checkpoint, preprocessing=known, license=license_of(checkpoint))


def _with_shape(checkpoint: Checkpoint, known: Mapping[str, Any]) -> Checkpoint:
    """A detector's sizes are only bounds."""
    if "size" not in known or known.get("crop_mode") in ("bounded", "within", "none"):
        return checkpoint
    return replace(checkpoint, aspect=known["size"][1] / known["size"][0])


def describe_model(name: PathLike, *, own_weights: bool, trust_code: bool) -> Blueprint:
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model's name is text, not a {type(name).__name__}. For a module, use load_weights.")
    text = os.fspath(name)
    # A folder that happens to be called resnet18 must not change what that name means. "./resnet18" is the folder.
    exists = os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 (these never raise)
    if is_known_word(name) or not (exists or is_hub_id(text)):
        return provider_of(text).describe(text)
    location = locate(text)
    # Only our own files keep their description inside the weights.
    needed = own_weights or "config.json" not in location.files
    checkpoint = open_checkpoint(location) if needed else Checkpoint({}, "mapping", text)
    return replace(describe_published(location, checkpoint, trust_code=trust_code), weights=location)


def is_known_word(name: PathLike) -> bool:
    return isinstance(name, str) and not set(name) & set(":/\\") and any(each.owns(name) for each in PROVIDERS)


def _open_own_weights(blueprint: Blueprint, reading: Mapping[str, Any]) -> Checkpoint | None:
    if blueprint.weights is not None:
        try:
            return open_checkpoint(blueprint.weights, **reading)
        except DownloadError as error:
            raise DownloadError(
                f"{error} Give that with --weights FILE, or start from random weights with "
                "--set model.pretrained=false (weights=FILE or weights=False in Python)."
            ) from error
    if is_given(blueprint.name):
        return None
    if provider_of(blueprint.name).may_load_weights:
        log.warning("no pretrained weights are known for %s; it starts as its factory made it.", blueprint.name)
        return None
    raise ModelError(
        f"{blueprint.name} has no pretrained weights. Give some with --weights SOURCE, "
        "or start from random ones with --set model.pretrained=false (weights=False in Python)."
    )


def load_blueprint(module: nn.Module, blueprint: Blueprint, *, own: bool, load_options: Options) -> WeightPlan | None:
    """`own` says that they are the weights which were published for this model."""
    checkpoint, provider = blueprint.weights, provider_of(blueprint.name)
    if not isinstance(checkpoint, Checkpoint):
        return None
    if own:
        return provider.load_own(module, blueprint, checkpoint, load_options)
    return load_weights(module, provider.with_present_names(module, checkpoint), **load_options)


def load_again(module: nn.Module, blueprint: Blueprint, earlier: WeightPlan | None, *, own: bool) -> WeightPlan | None:
    with suppress(WeightsError):
        if earlier is not None and load_blueprint(module, blueprint, own=own, load_options={"plan": earlier}):
            return earlier
    return None
