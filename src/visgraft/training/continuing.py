"""Decides whether a command continues the run that is already in its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from visgraft.config.load import load_config
from visgraft.config.schema import Config
from visgraft.core.errors import RunError
from visgraft.runs.record import RunRecord

# These change how fast a run goes or where its files lie. The data and weights themselves are fingerprinted.
_HARMLESS = (
    "workers", "device", "deterministic", "tensorboard", "data.path", "data.val", "data.cache", "data.cache_gib",
    "checkpoint.every_steps", "checkpoint.every_seconds", "checkpoint.keep",
)  # fmt: skip
# For these, null is a choice. For the others it leaves the choice to the recipe.
_NULL_MEANS_OFF = ("early_size", "model.freeze_stages", "optim.clip")
_WAY_OUT = "Nothing was changed. Use {} to continue it, or another --out to start a new run."


def given_names(config: Config) -> list[str]:
    """The dotted names of the settings that the user chose."""
    return [
        name
        for name, (section, field) in _places(config).items()
        if field in section.model_fields_set and (getattr(section, field) is not None or name in _NULL_MEANS_OFF)
    ]


def continued_config(config: Config, record: RunRecord, folder: Path) -> Config:
    """The stored settings with `config`'s harmless ones. Raises if `config` asks for a different run.

    A setting that the user chose neither then nor now keeps its stored value, so new defaults never strand a run.
    """
    stored = load_config(record.settings, schema=Config)
    chosen, stored_places = {*record.given, *given_names(config)}, _places(stored)
    changes = []
    for name, (section, field) in _places(config).items():
        now, then = getattr(section, field), getattr(*stored_places[name])
        is_open = name == "seed" and now is None
        # Weights may move as data may, since they too are known by their fingerprint.
        if name in _HARMLESS or (name == "model.weights" and now and then):
            setattr(stored_places[name][0], field, now)
        elif name in chosen and now != then and not is_open:
            changes.append(f"{name} was {then!r} and is now {'not set' if now is None else repr(now)}")
    if changes:
        raise RunError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. {_WAY_OUT.format('the same settings')}"
        )
    return stored


def require_same_inputs(
    record: RunRecord, fingerprints: Mapping[str, str], counts: Mapping[str, int], folder: Path
) -> None:
    """Raise if the data or the starting weights are not those that the run began with."""
    for name, fingerprint in fingerprints.items():
        if fingerprint == record.fingerprints.get(name, fingerprint):
            continue
        if name == "weights":
            change = "the starting weights have changed"
        elif name == "normalisation":
            change = "the mean or std that comes with the starting weights has changed"
        else:
            then, now = record.counts[name], counts[name]
            how = f"it had {then} images and now has {now}" if then != now else "an image, name or label differs"
            change = f"the {'training' if name == 'train' else 'validation'} data has changed ({how})"
        raise RunError(f"{folder} holds a run, but {change} since it began. {_WAY_OUT.format('the originals')}")


def _places(section: BaseModel, prefix: str = "") -> dict[str, tuple[BaseModel, str]]:
    """For each dotted name, the section that holds it and its field there."""
    places: dict[str, tuple[Any, str]] = {}
    for field, value in section:
        places |= _places(value, f"{field}.") if isinstance(value, BaseModel) else {prefix + field: (section, field)}
    return places
