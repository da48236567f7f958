"""Completes a user's list of ops with what the model needs."""

from collections.abc import Iterable, Sequence

from visgraft.augment import (
    CutOut,
    Normalize,
    Pipeline,
    RandomApply,
    RandomChoice,
    RandomErasing,
    RandomResize,
    RandomResizedCrop,
    Rescale,
    Resize,
)
from visgraft.augment.ops.base import Op
from visgraft.core.errors import ConfigError
from visgraft.models.spec import Preprocessing


def resizes(ops: Iterable[Op]) -> bool:
    """Whether one of the ops, or one nested in them, resamples."""
    return any(
        isinstance(op, Resize | RandomResize | RandomResizedCrop)
        or (isinstance(op, RandomApply) and resizes(op.ops))
        or (isinstance(op, RandomChoice) and any(map(resizes, op.choices)))
        for op in ops
    )


def normalised(ops: Sequence[Op], own: Preprocessing, layout: str) -> Pipeline:
    """`ops` with the model's own normalisation."""
    if any(isinstance(op, Normalize | Rescale) for op in ops):
        raise ConfigError("leave Normalize and Rescale out of `augment`: the model's own normalisation is added.")
    # Erasing fills with the mean colour or with noise, so it comes after the normalisation.
    at = next((position for position, op in enumerate(ops) if isinstance(op, RandomErasing | CutOut)), len(ops))
    return Pipeline([*ops[:at], Rescale(), Normalize(own.mean, own.std), *ops[at:]], layout=layout)
