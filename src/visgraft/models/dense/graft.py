"""Our neck and head around a backbone with any weights, or on from a model of ours."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.files import PathLike
from visgraft.models import detector_head
from visgraft.models.blueprint import Blueprint
from visgraft.models.build import Graft
from visgraft.models.channels import input_channels, with_channels
from visgraft.models.dense.provider import ENDINGS, backbone_of, backbone_options
from visgraft.models.dense.tiles import Size, tile_corners
from visgraft.models.examples import Examples, as_inputs
from visgraft.models.input_sizes import nearest_taken
from visgraft.models.pooling import OWN_HEAD
from visgraft.models.providers import DENSE, construct, provider_of
from visgraft.models.resolving import given_options, load_again, load_blueprint, resolve
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.load import load_weights
from visgraft.weights.plan import WeightPlan
from visgraft.weights.read import Source


def graft_dense(
    name: PathLike,
    *,
    task: str,
    classes: Sequence[str],
    image_size: Size,
    tile_size: Size | None = None,
    weights: bool | Source = True,
    options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    examples: Examples | None = None,
    earlier: WeightPlan | None = None,
    **load_options: Any,
) -> Graft:
    """As `graft_model`. What the backbone sees, the image or a tile, gets the nearest size that it takes."""
    if isinstance(name, str) and DENSE.owns(name):
        name = name.rpartition("+")[0]
    found = resolve(name, weights, given_options(options) | OWN_HEAD, trust_code, load_options)
    base = backbone_of(found.name) or found.name
    if provider_of(base).finds_boxes:
        raise ModelError(f"{name} is a detector, but the data has masks. Name a backbone, such as resnet50.")
    blueprint = replace(found, name=base, options=backbone_options(found.options))
    seen = nearest_taken(blueprint, tile_size or image_size)
    size = (max(image_size[0], seen[0]), max(image_size[1], seen[1])) if tile_size else seen
    tile_corners(size, seen)

    blueprint = replace(blueprint, options=blueprint.options | {"image_size": list(seen)})
    classifier = construct(base, blueprint.options)
    channels = blueprint.options.get("in_channels") or input_channels(classifier, seen)
    own = provider_of(base).preprocessing(blueprint, seen)
    preprocessing = with_channels(Preprocessing(size, 1.0, "squash", mean=own.mean, std=own.std), channels)
    whole = blueprint.options | {"num_classes": len(classes), "image_size": list(size)}
    whole |= ({"tile_size": list(seen)} if size != seen else {}) | ({"in_channels": channels} if channels != 3 else {})
    dense_name = base + ENDINGS[task]

    if stored := _dense_spec(blueprint):
        module = DENSE.around(classifier, dense_name, whole)
        own_plan = _load_ours(module, blueprint, stored, task, classes, load_options)
        return Graft(module, own_plan, preprocessing, dense_name, whole, license=blueprint.license)
    if "keep_classes" in load_options:
        raise ConfigError(f"keep_classes picks rows of a head, but {name} is only the backbone here. Leave it out.")
    if examples is not None and channels == 3:
        load_options["images"] = partial(as_inputs, examples, replace(preprocessing, size=seen))
    plan = load_again(classifier, blueprint, earlier, own=weights is True)
    plan = plan or load_blueprint(classifier, blueprint, own=weights is True, load_options=load_options)
    module = DENSE.around(classifier, dense_name, whole)
    return Graft(
        module, plan, preprocessing, dense_name, whole, license=blueprint.license, backbone=classifier,
        came_trained=blueprint.is_trained,
    )  # fmt: skip


def _dense_spec(blueprint: Blueprint) -> ModelSpec | None:
    weights = blueprint.weights
    spec = ModelSpec.from_metadata(weights.metadata, weights.name) if isinstance(weights, Checkpoint) else None
    return spec if spec and backbone_of(spec.model) else None


def _load_ours(
    module: nn.Module, blueprint: Blueprint, stored: ModelSpec, task: str, classes: Sequence[str], options: Any
) -> WeightPlan:
    """Known classes keep their rows. A model of the other task gives its backbone alone."""
    checkpoint = blueprint.weights
    assert isinstance(checkpoint, Checkpoint)
    rows = detector_head.kept_rows(stored.classes, classes, options.pop("keep_classes", None))
    tensors = detector_head.with_new_classes(checkpoint.tensors, ["head.weight", "head.bias"], rows)
    own, notes = module.state_dict(), [detector_head.note_on(rows)]
    if stored.task != task or tensors["head.weight"].shape != own["head.weight"].shape:
        tensors, notes = {name: value for name, value in tensors.items() if name.startswith("backbone.")}, []
        new = {name.partition(".")[0] for name in own} - {"backbone"}
        options["skip"] = [*options.get("skip", ()), *sorted(new)]
    height, width = backbone_options(stored.options).get("image_size") or stored.preprocessing.size
    plan = load_weights(module, replace(checkpoint, tensors=tensors, aspect=width / height), **options)
    return replace(plan, notes=(*plan.notes, *notes), transformed=True)
