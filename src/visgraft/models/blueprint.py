"""All that is known about a model before it is built."""

from dataclasses import dataclass, field
from typing import Any

from visgraft.weights.read import Source


@dataclass(frozen=True)
class Blueprint:
    """A model's name and options, and what its publisher says about its pretrained weights.

    Attributes:
        name: Builds without the network.
        options: For the constructor, with `num_classes`, `in_channels` and `image_size` under those names.
        weights: Where its pretrained weights are, if it has any.
        preprocessing: The fields of `Preprocessing` that are known.
        classes: What the pretrained head's outputs stand for, if known.
        task: What the pretrained head was made for.
        license: That of `weights`, if known.
        is_stored: One of our own model files describes it.
        is_trained: It has trained weights as it is built.
        inexact: Why `preprocessing` is not quite the publisher's, if it is not. Only fine-tuning makes up for that.
    """

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    weights: Source | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None
    task: str = "classify"
    license: str | None = None
    is_stored: bool = False
    is_trained: bool = False
    inexact: str | None = None
