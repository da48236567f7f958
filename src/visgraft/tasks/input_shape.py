"""What a run's model gets to see: the whole image or a crop, and in which shape. docs/training.md has the rules."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from visgraft.config.request import Request
from visgraft.config.schema import Config
from visgraft.core.errors import DataError
from visgraft.core.rng import uniform
from visgraft.data.dataset import Dataset
from visgraft.models.blueprint import Blueprint
from visgraft.models.input_sizes import size_of_shape
from visgraft.models.spec import Preprocessing
from visgraft.tasks.op_framing import framing_of_ops, stated_size

_SAMPLE = 256
# Photos of 4:3 lose little in a square, which is the shape that the weights were trained on.
_LEAST_ASPECT, _MOST_ASPECT = 1.4, 8
_DEGREES = 5
_WARP = {"translate": [0.04, 0.04], "scale": [0.88, 1.06], "interpolation": "bilinear", "fill": 114}


def chosen_input(request: Request, train: Dataset, blueprint: Blueprint, own: Preprocessing) -> Preprocessing:
    """For a new run. `own` is the preprocessing of the model and its weights, at the size of the settings."""
    settings = request.settings
    of_ops = framing_of_ops(settings.augment or (), own)
    keeps_own = settings.model.keep_classes is not None or (
        blueprint.is_stored and bool(blueprint.classes) and (own.is_whole or blueprint.task == settings.task)
    )
    framing = settings.framing or (of_ops.framing if of_ops else framing_name(own) if keeps_own else "whole")
    is_sized = "image_size" in request.given or not {"image_size", "img_size"}.isdisjoint(settings.model.options)
    size = own.size
    if stated := stated_size(settings.augment or (), own):
        size = size if is_sized else stated
    elif not (is_sized or keeps_own or settings.early_size) and framing == "whole" and size[0] == size[1]:
        aspect = typical_aspect(train)
        if max(aspect, 1 / aspect) >= _LEAST_ASPECT:
            size = size_of_shape(blueprint, size, aspect)
    return stored_input(settings.model_copy(update={"framing": framing}), blueprint, replace(own, size=size))


def stored_input(settings: Config, blueprint: Blueprint, own: Preprocessing) -> Preprocessing:
    """For a run whose settings are resolved. One of the first release has no `framing`, and uses the model's own."""
    if settings.framing is None:
        return own
    of_ops = framing_of_ops(settings.augment or (), own)
    if settings.framing == "whole":
        size = of_ops.size if of_ops and of_ops.framing == "whole" else None
        return replace(own, size=size or own.size, crop_mode="squash", crop_fraction=1.0, crop_rounding=None)
    if own.is_whole:
        own = replace(own, crop_mode=Preprocessing.crop_mode, crop_fraction=Preprocessing.crop_fraction)
    return of_ops.applied_to(own) if of_ops else own


def input_settings(preprocessing: Preprocessing) -> dict[str, object]:
    """The settings from which `stored_input` gives the same again."""
    height, width = preprocessing.size
    return {"framing": framing_name(preprocessing), "image_size": height if height == width else [height, width]}


def framing_name(preprocessing: Preprocessing) -> str:
    return "whole" if preprocessing.is_whole else "crop"


def slight_warp(preprocessing: Preprocessing) -> dict[str, object]:
    """An op that turns, scales and shifts the whole image a little, so that no end of it goes out of view."""
    # A turn moves the ends of a long strip far.
    degrees = round(_DEGREES * min(preprocessing.size) / max(preprocessing.size), 1)
    return {"name": "RandomAffine", "degrees": degrees, **_WARP}


def typical_aspect(dataset: Dataset) -> float:
    """Width over height of the upright images, from the headers of a sample.

    It is a mean, so that photos held both ways give a square, and leaves out the tenth at each end.
    """
    logs = [math.log(width / height) for height, width in sampled_sizes(dataset)]
    ends = len(logs) // 10
    middle = sorted(logs)[ends : len(logs) - ends] or [0.0]
    return float(np.clip(math.exp(sum(middle) / len(middle)), 1 / _MOST_ASPECT, _MOST_ASPECT))


def sampled_sizes(dataset: Dataset) -> list[tuple[int, int]]:
    """The height and width of some images, which are always the same ones."""
    count, sizes = len(dataset), []
    # Every nth image could be the same view of each subject.
    drawn = (uniform(0, 0, range(_SAMPLE), "typical shape")[:, 0] * count).astype(int)
    for index in range(count) if count <= _SAMPLE else sorted(drawn.tolist()):
        # A preview has not checked its images, and may never come to this one.
        with suppress(DataError):
            sizes.append(dataset.image_size(index))
    return sizes
