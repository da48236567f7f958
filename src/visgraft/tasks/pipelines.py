"""Completes a user's list of ops with what the model needs."""

from collections.abc import Sequence

from visgraft.augment import Normalize, Pipeline, Rescale, SingleChannel
from visgraft.augment.ops.base import Op
from visgraft.core.errors import ConfigError
from visgraft.models.channels import with_channels
from visgraft.models.spec import Preprocessing


def normalised(ops: Sequence[Op], own: Preprocessing, layout: str, channels: int = 3) -> Pipeline:
    """`ops` with the model's own normalisation, after a turn to grey if the model takes 1 of `channels`."""
    if any(op.scales for op in ops):
        raise ConfigError("leave Normalize and Rescale out of `augment`: the model's own normalisation is added.")
    if channels == 1:
        ops, own = [SingleChannel(), *ops], with_channels(own, 1)
    # Erasing fills with the mean colour or with noise, so it comes after the normalisation.
    at = next((position for position, op in enumerate(ops) if op.erases), len(ops))
    return Pipeline([*ops[:at], Rescale(), Normalize(own.mean, own.std), *ops[at:]], layout=layout)
