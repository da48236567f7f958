"""Completes a user's list of ops with what the model needs."""

from collections.abc import Sequence

from visgraft.augment import Normalize, Pipeline, Rescale
from visgraft.augment.ops.base import Op
from visgraft.core.errors import ConfigError
from visgraft.models.spec import Preprocessing


def normalised(ops: Sequence[Op], own: Preprocessing, layout: str) -> Pipeline:
    """`ops` with the model's own normalisation."""
    if any(op.scales for op in ops):
        raise ConfigError("leave Normalize and Rescale out of `augment`: the model's own normalisation is added.")
    # Erasing fills with the mean colour or with noise, so it comes after the normalisation.
    at = next((position for position, op in enumerate(ops) if op.erases), len(ops))
    return Pipeline([*ops[:at], Rescale(), Normalize(own.mean, own.std), *ops[at:]], layout=layout)
