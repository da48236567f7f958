"""What a user asks for: a config file, arguments and overrides, as checked settings."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from visgraft.config.load import Source, load_config, plain_values
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.errors import ConfigError
from visgraft.core.urls import is_url

Section = TypeVar("Section", bound=BaseModel)

# For these, null is a choice. For the others it leaves the choice to the recipe.
_NULL_MEANS_OFF = ("early_size", "stages", "model.freeze_stages", "optim.clip")
# Every release writes these to a run's config.yaml, and nobody types them all.
_MARKS_OF_A_RUN = {"preset", "early_epochs", "drop_last", "deterministic", "compile", "checkpoint"}
# What the recipe works out from each setting. A run's config.yaml holds both, so changing one leaves the others behind.
_RATES = ("optim.lr", "optim.lr_scales")
_FROM_WEIGHTS = ("model.fit_head", "model.batchnorm", "model.freeze_stages", *_RATES)
_FOLLOWERS = {
    "preset": ("stages", "epochs", "image_size", "early_size", "model.freeze_stages", *_RATES, "optim.layer_decay"),
    "epochs": ("early_epochs", "stages"),
    "image_size": ("early_size",),
    "framing": ("augment",),
    "augment": ("framing",),
    "data.path": ("data.val",),
    "model.name": ("model.weights", "image_size", "early_size", "model.freeze_stages", *_RATES),
    "model.pretrained": _FROM_WEIGHTS,
    "model.weights": _FROM_WEIGHTS,
    "model.freeze": ("model.freeze_stages", *_RATES),
    "model.freeze_stages": _RATES,
    "optim.lr": ("optim.lr_scales",),
    "optim.name": (*_RATES, "optim.weight_decay"),
}


@dataclass(frozen=True)
class Request:
    """Settings, and the dotted names of those that the user chose."""

    settings: Config
    given: frozenset[str]

    def with_defaults(self, values: Mapping[str, object]) -> Self:
        """With those of `values`, by dotted name, that the user left open."""
        left_open = {name: value for name, value in values.items() if name not in self.given}
        return replace(self, settings=with_values(self.settings, left_open))


def gather_request(
    source: Source, arguments: Mapping[str, object], overrides: Iterable[str], *, has_tensors: bool = False
) -> Request:
    """Later ones win: the file, then `arguments` by dotted name (None is left out), then `overrides`."""
    in_file = load_config(source, schema=Config)
    values = in_file.model_dump(exclude_unset=True)
    if _is_of_a_classifier_of_version_1(in_file):
        values["task"] = "classify"
    for name, value in arguments.items():
        if value is not None:
            heading, _, field = name.rpartition(".")
            (values.setdefault(heading, {}) if heading else values)[field] = value
    # A run begins with the values that it will store, such as lists for tuples, since it continues with those.
    typed = load_config(plain_values(values, "config"), overrides, Config)
    settings = with_values(typed, _absolute_paths(typed))
    if (settings.model.weights or has_tensors) and not settings.model.pretrained:
        raise ConfigError("model.pretrained is false, but weights are given too. Leave out one of the two.")
    # The other ranks are not quiet yet.
    if in_file.model_fields_set >= _MARKS_OF_A_RUN and os.environ.get("RANK", "0") == "0":
        _warn_of_leftovers(in_file, settings)
    chosen = by_dotted_name(typed, only_set=True)
    given = frozenset(name for name, value in chosen.items() if value is not None or name in _NULL_MEANS_OFF)
    return Request(settings, given)


def by_dotted_name(section: BaseModel, prefix: str = "", *, only_set: bool = False) -> dict[str, object]:
    """Each setting's value, in the schema's order."""
    values: dict[str, object] = {}
    for field, value in section:
        if isinstance(value, BaseModel):
            values |= by_dotted_name(value, f"{prefix}{field}.", only_set=only_set)
        elif not only_set or field in section.model_fields_set:
            values[prefix + field] = value
    return values


def with_values(section: Section, values: Mapping[str, object]) -> Section:
    """A copy with other values under those dotted names."""
    for name, value in values.items():
        field, _, rest = name.partition(".")
        present = getattr(section, field)
        section = section.model_copy(update={field: with_values(present, {rest: value}) if rest else value})
    return section


def _is_of_a_classifier_of_version_1(config: Config) -> bool:
    """That version stored no task, and read every label as a class. Only a classifier's recipe filled in these two."""
    is_filled = config.early_epochs is not None and config.optim.class_weights is not None
    return is_filled and config.model_fields_set >= _MARKS_OF_A_RUN and "task" not in config.model_fields_set


def _absolute_paths(settings: Config) -> dict[str, str]:
    """The stored settings must mean the same from any working directory."""
    names = ("data.path", "data.val", "model.weights", "model.name")
    paths = {name: os.path.expanduser(attrgetter(name)(settings) or "") for name in names}  # noqa: PTH111
    # A bare name may be timm's, even beside a folder of that name.
    if os.sep not in paths["model.name"] and os.path.isdir(paths["model.name"]):  # noqa: PTH112
        del paths["model.name"]
    # resolve() would follow links.
    return {name: os.path.abspath(path) for name, path in paths.items() if _is_on_disk(path)}  # noqa: PTH100


def _is_on_disk(path: str) -> bool:
    """Data may also be a path into an archive, or a pattern for shards."""
    if is_url(path):
        return False
    return os.path.exists(path) or "{" in path or "*" in path or any(map(os.path.isfile, Path(path).parents))  # noqa: PTH110


def _warn_of_leftovers(resolved: Config, config: Config) -> None:
    def has_changed(name: str) -> bool:
        return bool(attrgetter(name)(resolved) != attrgetter(name)(config))

    for name in filter(has_changed, _FOLLOWERS):
        kept = {other: attrgetter(other)(config) for other in _FOLLOWERS[name] if not has_changed(other)}
        if listed := ", ".join(f"{other}={value}" for other, value in kept.items() if value):
            log.warning(
                "%s differs from the config's, but the config still sets %s. "
                "Delete those lines from a copy of it to have them chosen anew.", name, listed,
            )  # fmt: skip


def as_text(value: object) -> str | None:
    """A path or name as a setting holds it. A live object, such as a dataset, has no such form."""
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None
