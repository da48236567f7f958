"""Build a model by name and graft weights onto it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from visgraft.core.console import log
from visgraft.core.errors import ModelError, WeightsError
from visgraft.core.files import PathLike
from visgraft.models import detector_head, detectors, factories, timm_models, transformers_models
from visgraft.models.blueprint import Blueprint
from visgraft.models.channels import input_channels, with_channels
from visgraft.models.construct import construct, unknown_model
from visgraft.models.features import extract_features
from visgraft.models.head import head_names
from visgraft.models.published import describe_published, published_preprocessing
from visgraft.models.spec import ModelSpec, Preprocessing, describe_fault
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.download import DownloadError, is_url
from visgraft.weights.load import load_weights
from visgraft.weights.plan import WeightPlan
from visgraft.weights.read import Source, open_checkpoint
from visgraft.weights.sources import is_hub_id, locate

Size = int | Sequence[int]


@dataclass(frozen=True, eq=False)
class Graft:
    """A model with its weights, and all that a `ModelSpec` needs to describe it.

    Attributes:
        plan: How the weights were loaded; None without weights.
        preprocessing: The weights' own where known, else the model's, else ImageNet's.
        name, options: Rebuild the model without the network.
        classes: What the outputs stand for, where the head came from weights that name their classes.
    """

    module: nn.Module
    plan: WeightPlan | None
    preprocessing: Preprocessing
    name: str
    options: dict[str, Any]
    classes: list[str] | None = None


def build_model(
    name: PathLike,
    weights: bool | Source = True,
    num_classes: int | None = None,
    in_channels: int | None = None,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
    *,
    image_size: Size | None = None,
    options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    **load_options: Any,
) -> nn.Module:
    """Build a model that takes a batch of images and gives class scores, or feature maps.

    Args:
        name: A timm name, "hf:org/name", "package.module:factory", a name in `MODELS`, a run folder or a model file.
        weights: True for the model's own pretrained weights, False for none, or any source of `load_weights`.
        num_classes: None keeps the model's own count, and 0 leaves the head out. Another count gives a new head.
        in_channels: None keeps the model's own, which is 3 for nearly all.
        features_only: Give a list of NCHW maps. The model then has `channels` and `strides`, with one entry a map.
        out_indices: Which maps, from fine to coarse.
        image_size: For models of a fixed input size, such as ViT and Swin.
        options: Further arguments for the model's constructor.
        trust_code: Let a model file or repository name any import path and any option.
        load_options: For `load_weights`.
    """
    if out_indices is not None and not features_only:
        raise ModelError("out_indices chooses among feature maps. Pass features_only=True with it.")
    given = _given_options(options, num_classes=num_classes, in_channels=in_channels, image_size=image_size)
    blueprint = _resolve(name, weights, given, trust_code, load_options)
    module = construct(blueprint.name, blueprint.options)
    _load(module, blueprint, own=weights is True, load_options=load_options)
    return extract_features(module, blueprint, out_indices) if features_only else module


def graft_model(
    name: PathLike,
    *,
    weights: bool | Source = True,
    num_classes: int | None,
    image_size: Size | None = None,
    in_channels: int | None = None,
    options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    **load_options: Any,
) -> Graft:
    """As `build_model`, for training on classes of your own; it also gives the plan and the preprocessing.

    The model is built for the preprocessing's size. With `weights=True` and `num_classes` given, the head is new
    even if the pretrained one has as many classes, unless `keep_classes` picks rows of it.
    """
    given = _given_options(options, num_classes=num_classes, in_channels=in_channels, image_size=image_size)
    blueprint = _resolve(name, weights, given, trust_code, load_options)
    if detectors.is_detector(blueprint.name):
        raise ModelError(f"{name} is a detector, where a classifier is due. It trains only on data with boxes.")
    preprocessing = _preprocessing(blueprint, timm_models.with_common_names(given).get("image_size"))
    blueprint = replace(blueprint, options=blueprint.options | {"image_size": list(preprocessing.size)})
    module = construct(blueprint.name, blueprint.options)
    channels = blueprint.options.get("in_channels") or input_channels(module, preprocessing.size)
    own_classes = "num_classes" in given or load_options.get("keep_classes") is not None
    if weights is True and own_classes and load_options.get("keep_classes") is None:
        skip = load_options.get("skip") or []
        load_options["skip"] = [*([skip] if isinstance(skip, str) else skip), *head_names(module)]
    plan = _load(module, blueprint, own=weights is True, load_options=load_options)
    classes = blueprint.classes if weights is True and not own_classes else None
    return Graft(module, plan, with_channels(preprocessing, channels), blueprint.name, blueprint.options, classes)


def graft_detector(
    name: PathLike,
    *,
    classes: Sequence[str],
    weights: bool | Source = True,
    image_size: int | None = None,
    options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    **load_options: Any,
) -> Graft:
    """As `graft_model`, for a detector. `image_size` is the shorter side.

    A class that the model already knows by name keeps its row of the head.
    """
    blueprint = _resolve(name, weights, {}, trust_code, load_options)
    if not detectors.is_detector(blueprint.name):
        raise ModelError(
            f"the data has boxes, but {name} is not a detector. "
            "Leave out --model, or name a detector from transformers, such as hf:facebook/detr-resnet-50."
        )
    settings = blueprint.options | detectors.fine_tuning_options(blueprint.name) | dict(options or {})
    blueprint = replace(blueprint, options=settings | {"num_classes": len(classes)})
    own = Preprocessing(**detectors.read_framing({}) | blueprint.preprocessing)
    module = construct(blueprint.name, blueprint.options)
    plan = _load_detector(module, blueprint, classes, own=weights is True, load_options=load_options)
    return Graft(module, plan, detectors.resized(own, image_size), blueprint.name, blueprint.options)


def _load_detector(
    module: Any, blueprint: Blueprint, classes: Sequence[str], *, own: bool, load_options: dict[str, Any]
) -> WeightPlan | None:
    checkpoint = blueprint.weights
    if not isinstance(checkpoint, Checkpoint):
        return None
    spec = ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name)
    old = spec.classes if spec else blueprint.classes if own else None
    rows = load_options.pop("keep_classes", None) or detector_head.matching_rows(old or [], classes)
    if len(rows) != len(classes):
        raise WeightsError(
            f"keep_classes names {len(rows)} rows, but the data has {len(classes)} classes. Give one each."
        )
    tensors = detector_head.with_new_classes(checkpoint.tensors, rows, no_object=module.has_no_object_class)
    checkpoint = replace(checkpoint, tensors=tensors)
    plan = load_weights(module, detectors.with_present_names(module, checkpoint), **load_options)
    note = f"The class head is new; {len(rows) - rows.count(None)} of its {len(rows)} classes keep an old row."
    return replace(plan, notes=(*plan.notes, note), transformed=True)


def _given_options(options: Mapping[str, Any] | None, **common: Any) -> dict[str, Any]:
    given = dict(options or {}) | {key: value for key, value in common.items() if value is not None}
    for key, least in (("num_classes", 0), ("in_channels", 1)):
        if key in given and (not isinstance(given[key], int) or given[key] < least):
            raise ModelError(f"{key} is {given[key]!r}. Give a whole number of {least} or more.")
    return given


def _resolve(
    name: PathLike, weights: bool | Source, given: dict[str, Any], trust_code: bool, load_options: dict[str, Any]
) -> Blueprint:
    """The blueprint with the user's options and the opened weights. Takes `checksum` out of `load_options`."""
    reading = {"ema": load_options.get("ema", False), "checksum": load_options.pop("checksum", None)}
    blueprint = _describe(name, own_weights=weights is True, trust_code=trust_code)
    if timm_models.has_model(blueprint.name) and blueprint.name not in factories.MODELS:
        given = timm_models.with_common_names(given)
    blueprint = replace(blueprint, options=blueprint.options | given)
    if weights is True:
        return replace(blueprint, weights=_open_own_weights(blueprint, reading))
    if weights is False or weights is None:
        return replace(blueprint, weights=None)
    location = locate(weights) if isinstance(weights, str | os.PathLike) and not is_url(weights) else None
    checkpoint = open_checkpoint(location or weights, **reading)
    try:
        known = blueprint.preprocessing | published_preprocessing(location, checkpoint)
    except ModelError as error:
        log.warning("%s The model's own preprocessing stands in.", error)
        known = blueprint.preprocessing
    return replace(blueprint, weights=checkpoint, preprocessing=known)


def _describe(name: PathLike, *, own_weights: bool, trust_code: bool) -> Blueprint:
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model's name is text, not a {type(name).__name__}. For a module, use load_weights.")
    text = os.fspath(name)
    if text in factories.MODELS:
        return Blueprint(text)
    if isinstance(name, str) and timm_models.has_model(text):
        return timm_models.describe(text)
    if is_hub_id(text) or os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (these never raise)
        location = locate(text)
        # Only our own files keep their description inside the weights.
        needed = own_weights or "config.json" not in location.files
        checkpoint = open_checkpoint(location) if needed else Checkpoint({}, "mapping", text)
        return replace(describe_published(location, checkpoint, trust_code=trust_code), weights=location)
    if text.startswith(("hf-hub:", "hf_hub:")):
        raise ModelError(f"unknown model {text!r}. Write hf:{text.partition(':')[2]}.")
    if ":" in text:
        return factories.describe(text)
    if text.startswith(transformers_models.PREFIX):
        return Blueprint(text)
    raise unknown_model(text)


def _open_own_weights(blueprint: Blueprint, reading: Mapping[str, Any]) -> Checkpoint | None:
    if blueprint.weights is not None:
        try:
            return open_checkpoint(blueprint.weights, **reading)
        except DownloadError as error:
            raise DownloadError(
                f"{error} Give that with --weights FILE, or start from random weights with "
                "--set model.pretrained=false (weights=FILE or weights=False in Python)."
            ) from error
    if blueprint.name in factories.MODELS or ":" in blueprint.name:
        # A user's factory may well load weights itself.
        log.warning("no pretrained weights are known for %s; it starts as its factory made it.", blueprint.name)
        return None
    raise ModelError(
        f"{blueprint.name} has no pretrained weights. Give some with --weights SOURCE, "
        "or start from random ones with --set model.pretrained=false (weights=False in Python)."
    )


def _load(module: nn.Module, blueprint: Blueprint, *, own: bool, load_options: Mapping[str, Any]) -> WeightPlan | None:
    checkpoint = blueprint.weights
    if not isinstance(checkpoint, Checkpoint):
        return None
    if not (own and hasattr(module, "pretrained_cfg") and timm_models.has_model(blueprint.name)):
        return load_weights(module, detectors.with_present_names(module, checkpoint), **load_options)
    refusal = None
    heads = tuple(f"{name}." for name in head_names(module))
    if all(name in checkpoint.tensors or name.startswith(heads) for name, _ in module.named_parameters()):
        try:
            return load_weights(module, checkpoint, **load_options)
        except WeightsError as error:
            refusal = error
    try:
        converted = timm_models.convert_own_weights(blueprint.name, blueprint.options, checkpoint.tensors)
    except Exception as error:  # Each of timm's models has its own conversion, with its own errors.
        raise refusal or WeightsError(
            f"cannot load {checkpoint.name} into {blueprint.name}: {describe_fault(error)}. "
            "Leave out the options that change its layers."
        ) from error
    return load_weights(module, replace(checkpoint, tensors=converted), **load_options)


def _preprocessing(blueprint: Blueprint, given_size: Size | None) -> Preprocessing:
    known = dict(blueprint.preprocessing)
    size = given_size if given_size is not None else known.get("size") or blueprint.options.get("image_size")
    if size is not None:
        known["size"] = (size, size) if isinstance(size, int) else tuple(size)
    return Preprocessing(**known)
