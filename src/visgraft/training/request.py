"""From a config file, arguments and overrides to one checked `Config`."""

import os
from collections.abc import Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from visgraft.config.load import Source, load_config, plain_values
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.errors import ConfigError

# What the recipe works out from each setting. A run's config.yaml holds both, so changing one leaves the others behind.
_RATES = ("optim.lr", "optim.lr_scales")
_FROM_WEIGHTS = ("model.fit_head", "model.batchnorm", "model.freeze_stages", *_RATES)
_FOLLOWERS = {
    "preset": ("epochs", "image_size", "early_size", "model.freeze_stages", *_RATES, "optim.layer_decay"),
    "epochs": ("early_epochs",),
    "image_size": ("early_size",),
    "data.path": ("data.val",),
    "model.name": ("model.weights", "image_size", "early_size", "model.freeze_stages", *_RATES),
    "model.pretrained": _FROM_WEIGHTS,
    "model.weights": _FROM_WEIGHTS,
    "model.freeze": ("model.freeze_stages", *_RATES),
    "model.freeze_stages": _RATES,
    "optim.lr": ("optim.lr_scales",),
    "optim.name": (*_RATES, "optim.weight_decay"),
}


def gather_config(
    source: Source, arguments: Mapping[str, Any], overrides: Iterable[str], *, has_tensors: bool = False
) -> Config:
    """Later ones win: the file, then `arguments` by dotted name (None is left out), then `overrides`."""
    in_file = load_config(source, schema=Config)
    values = in_file.model_dump(exclude_unset=True)
    for name, value in arguments.items():
        if value is not None:
            heading, _, field = name.rpartition(".")
            (values.setdefault(heading, {}) if heading else values)[field] = value
    # A run begins with the values that it will store, such as lists for tuples, since it continues with those.
    config = load_config(plain_values(values, "config"), overrides, Config)
    # The stored settings must mean the same from any working directory.
    for section, field in ((config.data, "path"), (config.data, "val"), (config.model, "weights")):
        if (path := getattr(section, field)) and os.path.exists(path := os.path.expanduser(path)):  # noqa: PTH110, PTH111
            setattr(section, field, os.path.abspath(path))  # noqa: PTH100 - resolve() would follow links
    # A bare name may be timm's, even beside a folder of that name.
    path = os.path.expanduser(config.model.name or "")  # noqa: PTH111
    if os.path.isfile(path) or (os.sep in path and os.path.isdir(path)):  # noqa: PTH112, PTH113
        config.model.name = os.path.abspath(path)  # noqa: PTH100
    if (config.model.weights or has_tensors) and not config.model.pretrained:
        raise ConfigError("model.pretrained is false, but weights are given too. Leave out one of the two.")
    # The other ranks are not quiet yet.
    if in_file.model_fields_set == set(Config.model_fields) and os.environ.get("RANK", "0") == "0":
        _warn_of_leftovers(in_file, config)
    return config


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


def as_text(value: Any) -> str | None:
    """A path or name as a setting holds it. A live object, such as a dataset, has no such form."""
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


def default_folder(config: Config) -> Path:
    """runs/flowers for data in flowers/ or flowers.csv."""
    path = Path(config.data.path or "run")
    return Path("runs", path.name if path.is_dir() else path.stem)
