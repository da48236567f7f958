"""Build a model by name and graft weights onto it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from visgraft.core.errors import ModelError
from visgraft.core.files import PathLike
from visgraft.models import detector_head
from visgraft.models.blueprint import Blueprint
from visgraft.models.channels import input_channels, with_channels
from visgraft.models.dense.provider import backbone_of
from visgraft.models.examples import Examples, as_inputs
from visgraft.models.given import is_given
from visgraft.models.head import head_names
from visgraft.models.known_classes import KnownClasses, keep_known_rows
from visgraft.models.licenses import warn_of_license
from visgraft.models.output_scale import OutputScale
from visgraft.models.outputs import give_units
from visgraft.models.pooling import OWN_HEAD
from visgraft.models.provider import Size
from visgraft.models.providers import construct, provider_of
from visgraft.models.published import task_of
from visgraft.models.resolving import given_options, load_again, load_blueprint, resolve
from visgraft.models.spec import ModelSpec, Preprocessing, describe_fault
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.load import load_weights
from visgraft.weights.plan import WeightPlan
from visgraft.weights.read import Source


@dataclass(frozen=True, eq=False)
class Graft:
    """A model with its weights, and all that a `ModelSpec` needs to describe it.

    Attributes:
        plan: How the weights were loaded; None without weights.
        preprocessing: The weights' own where known, else the model's, else ImageNet's.
        name, options: Rebuild the model without the network.
        classes: What the outputs stand for, where the head came from weights that name their classes.
        license: That of the weights, if they or their publisher state one.
        backbone: The model that `plan` is for, where `module` was built around its weights.
        came_trained: The user's own module has been trained before.
        known: The classes that have their rows from an earlier model of ours.
    """

    module: nn.Module
    plan: WeightPlan | None
    preprocessing: Preprocessing
    name: str
    options: dict[str, Any]
    classes: list[str] | None = None
    license: str | None = None
    backbone: nn.Module | None = None
    came_trained: bool = False
    known: KnownClasses | None = None

    @property
    def is_pretrained(self) -> bool:
        return self.plan is not None or self.came_trained

    @property
    def is_live(self) -> bool:
        """`module` is the user's own instance, which cannot be built again for another stage."""
        return is_given(self.name) and self.backbone is None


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
    given = given_options(options, num_classes=num_classes, in_channels=in_channels, image_size=image_size)
    blueprint = resolve(name, weights, given | (OWN_HEAD if features_only else {}), trust_code, load_options)
    module = construct(blueprint.name, blueprint.options)
    plan = load_blueprint(module, blueprint, own=weights is True, load_options=load_options)
    warn_of_license(blueprint.license, name if plan is None else plan.source)
    if features_only:
        return _features(module, blueprint, out_indices)
    # With a new head, or none, the outputs are not the values that the file's scale is for.
    if plan is not None and not plan.initialised and not plan.unused:
        give_units(module, _output_scale(blueprint, load_options.get("keep_classes")))
    return module


def graft_model(
    name: PathLike,
    *,
    weights: bool | Source = True,
    num_classes: int | None,
    image_size: Size | None = None,
    in_channels: int | None = None,
    options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    task: str = Blueprint.task,
    class_names: Sequence[str] = (),
    new_head: bool = False,
    examples: Examples | None = None,
    earlier: WeightPlan | None = None,
    reframe: Callable[[Blueprint, Preprocessing], Preprocessing] | None = None,
    **load_options: Any,
) -> Graft:
    """As `build_model`, for training on classes of your own; it also gives the plan and the preprocessing.

    The model is built for the preprocessing's size. With `num_classes` given, the head is new if the weights' has
    another size, and also if `weights` is True or they were made for another task, unless `keep_classes` picks rows.

    Args:
        task: What the outputs are for.
        class_names: Those that a model of ours for the same task knows keep their rows.
        new_head: Keep no other head, whatever its size and origin.
        examples: Gives a few of the user's RGB images, for `images` of `load_weights`.
        earlier: The plan of the same graft, made before. It is carried out again if it fits, and nothing is checked.
        reframe: Gives the preprocessing to build for, in place of the one that the model and its weights come with.
    """
    given = given_options(options, num_classes=num_classes, in_channels=in_channels, image_size=image_size)
    blueprint = resolve(name, weights, given, trust_code, load_options)
    provider = provider_of(blueprint.name)
    if provider.finds_boxes or backbone_of(blueprint.name):
        kind = "detector or segmenter" if backbone_of(blueprint.name) else "detector"
        raise ModelError(f"{name} is a {kind}, where a classifier is due. It trains only on data with boxes or masks.")
    preprocessing = provider.preprocessing(blueprint, given.get("image_size", given.get("img_size")))
    if reframe is not None:
        preprocessing = reframe(blueprint, preprocessing)
    blueprint = replace(blueprint, options=blueprint.options | {"image_size": list(preprocessing.size)})
    module = construct(blueprint.name, blueprint.options)
    channels = blueprint.options.get("in_channels") or input_channels(module, preprocessing.size)
    picks_rows = load_options.get("keep_classes") is not None
    if new_head and provider.may_load_weights:
        for head in head_names(module):
            module.get_submodule(head).reset_parameters()  # type: ignore[operator]
    own_classes = "num_classes" in given
    if not picks_rows and (new_head or (own_classes and (weights is True or task_of(blueprint.weights) != task))):
        skip = load_options.get("skip") or []
        load_options["skip"] = [*([skip] if isinstance(skip, str) else skip), *head_names(module)]
    if examples is not None and channels == 3:
        load_options["images"] = partial(as_inputs, examples, preprocessing)
    plan = load_again(module, blueprint, earlier, own=weights is True)
    plan = plan or load_blueprint(module, blueprint, own=weights is True, load_options=load_options)
    classes = blueprint.classes if weights is True and not (own_classes or picks_rows or new_head) else None
    known = keep_known_rows(module, blueprint, class_names, task) if weights is True and not picks_rows else None
    return Graft(
        module, plan, with_channels(preprocessing, channels), blueprint.name, blueprint.options, classes,
        blueprint.license, came_trained=blueprint.is_trained, known=known,
    )  # fmt: skip


def graft_detector(
    name: PathLike,
    *,
    classes: Sequence[str],
    weights: bool | Source = True,
    image_size: int | None = None,
    options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    examples: Examples | None = None,
    earlier: WeightPlan | None = None,
    **load_options: Any,
) -> Graft:
    """As `graft_model`, for a name whose provider `finds_boxes`. `image_size` is the shorter side.

    A class that the model already knows by name keeps its row of the head.
    """
    blueprint = resolve(name, weights, {}, trust_code, load_options)
    provider = provider_of(blueprint.name)
    settings = blueprint.options | provider.fine_tuning_options(blueprint) | dict(options or {})
    blueprint = replace(blueprint, options=settings | {"num_classes": len(classes)})
    preprocessing = provider.preprocessing(blueprint, image_size)
    module = construct(blueprint.name, blueprint.options)
    if earlier is not None:
        load_options["check"] = False
    plan = _load_detector(module, blueprint, classes, own=weights is True, load_options=load_options)
    if plan is not None and earlier is not None:
        plan = replace(plan, evidence=earlier.evidence, grounds=earlier.grounds)
    return Graft(module, plan, preprocessing, blueprint.name, blueprint.options, license=blueprint.license)


def _load_detector(
    module: Any, blueprint: Blueprint, classes: Sequence[str], *, own: bool, load_options: dict[str, Any]
) -> WeightPlan | None:
    checkpoint = blueprint.weights
    if not isinstance(checkpoint, Checkpoint):
        return None
    spec = ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name)
    old = spec.classes if spec else blueprint.classes if own else None
    rows = detector_head.kept_rows(old or [], classes, load_options.pop("keep_classes", None))
    names = detector_head.class_tensors(checkpoint.tensors)
    tensors = detector_head.with_new_classes(checkpoint.tensors, names, rows, no_object=module.has_no_object_class)
    # With a new head these are no longer the tensors that the config describes.
    checkpoint = replace(checkpoint, tensors=tensors, read_config=dict)
    plan = load_weights(module, provider_of(blueprint.name).with_present_names(module, checkpoint), **load_options)
    return replace(plan, notes=(*plan.notes, detector_head.note_on(rows)), transformed=True)


def _output_scale(blueprint: Blueprint, rows: Sequence[int] | None) -> OutputScale | None:
    checkpoint = blueprint.weights
    spec = ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name) if isinstance(checkpoint, Checkpoint) else None
    if spec is None or spec.output_scale is None:
        return None
    columns = astuple(spec.output_scale)
    return OutputScale(*(tuple(column[row] for row in rows or range(len(column))) for column in columns))


def _features(module: nn.Module, blueprint: Blueprint, out_indices: Sequence[int] | None) -> nn.Module:
    try:
        return provider_of(blueprint.name).features(module, blueprint, out_indices)
    except ModelError:
        raise
    except Exception as error:  # Tracing runs the model's own code.
        raise ModelError(
            f"cannot take feature maps from {blueprint.name}: {describe_fault(error)}. "
            "Build timm's model of this architecture, with these weights."
        ) from error
