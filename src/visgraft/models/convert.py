"""Turn any checkpoint into a model file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from visgraft.core.console import log
from visgraft.core.errors import ModelError
from visgraft.core.files import PathLike, expanded
from visgraft.core.outputs import require_replaceable
from visgraft.core.pixel_rules import PUBLISHED_RULES
from visgraft.core.urls import is_url
from visgraft.models.build import Graft, graft_model
from visgraft.models.file import save_model
from visgraft.models.head import find_head, head_names
from visgraft.models.licenses import warn_of_license
from visgraft.models.published import describe_published, task_of
from visgraft.models.spec import ModelSpec
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.plan import WeightPlan
from visgraft.weights.read import open_checkpoint
from visgraft.weights.sources import locate


def convert_weights(
    source: PathLike,
    into: str,
    out: PathLike,
    *,
    num_classes: int | None = None,
    overwrite: bool = False,
    **graft_options: Any,
) -> WeightPlan:
    """Load `source` into the model `into`, and save that with the source's task, classes and preprocessing where known.

    Without `num_classes` the model gets the source's head, or none, so that no random head is saved unasked.
    """
    out = expanded(out)
    # Its source may be gone, so even a model that an earlier conversion wrote is kept.
    require_replaceable([out], None, inputs=[source, into], overwrite=overwrite)
    checkpoint = open_checkpoint(source, ema=graft_options.get("ema", False), checksum=graft_options.get("checksum"))
    described = _described(source, checkpoint) or ModelSpec(model=into, classes=[], pixel_rules=PUBLISHED_RULES)
    graft_with = partial(graft_model, into, weights=source, task=task_of(checkpoint), **graft_options)
    names = described.classes
    with _quiet_log():
        graft = graft_with(num_classes=len(names) if num_classes is None and names else num_classes)
        if num_classes is None and _has_new_head(graft):
            graft = graft_with(num_classes=_classes_left_over(graft, checkpoint))
    assert graft.plan is not None

    head = find_head(graft.module)
    count = graft.options.get(
        "num_classes", getattr(graft.module, "num_classes", 0) if head is None else len(head.weight)
    )
    if len(names) != count or _has_new_head(graft):
        described = ModelSpec(
            model=into, classes=[str(index) for index in range(count)], pixel_rules=described.pixel_rules
        )
    spec = replace(described, model=graft.name, options=graft.options, preprocessing=graft.preprocessing)
    save_model(graft.module, replace(spec, license=graft.license), out)
    warn_of_license(graft.license, checkpoint.name)
    return graft.plan


def _described(source: PathLike, checkpoint: Checkpoint) -> ModelSpec | None:
    """What a model file, or a library's files beside the weights, say about their outputs."""
    if spec := ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name):
        return spec
    if not is_url(source):
        # Nothing is built from this description, so it needs no trust.
        with suppress(ModelError):
            blueprint = describe_published(locate(source), checkpoint, trust_code=True)
            return ModelSpec(
                model=blueprint.name, task=blueprint.task, classes=blueprint.classes or [], pixel_rules=PUBLISHED_RULES
            )
    return None


def _has_new_head(graft: Graft) -> bool:
    return graft.plan is not None and any(
        f"{name}.weight" in graft.plan.initialised for name in head_names(graft.module)
    )


def _classes_left_over(graft: Graft, checkpoint: Checkpoint) -> int:
    """The size of the one unused layer that reads the same features as the model's head, or else 0."""
    assert graft.plan is not None
    width = graft.module.get_parameter(f"{head_names(graft.module)[0]}.weight").shape[1]
    shapes = [tuple(checkpoint.tensors[name].shape) for name in graft.plan.unused]
    if checkpoint.conventions.transposed or checkpoint.conventions.kernels_last:
        shapes = [shape[::-1] if len(shape) == 2 else shape for shape in shapes]
    counts = [shape[0] for shape in shapes if shape[1:] in ((width,), (width, 1, 1))]
    return counts[0] if len(counts) == 1 else 0


@contextmanager
def _quiet_log() -> Iterator[None]:
    """The plan that is returned holds the notes, and those of a first try would mislead."""
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)
