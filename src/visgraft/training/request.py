"""From a config file, arguments and overrides to one checked `Config`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from visgraft.config.load import Source, load_config
from visgraft.config.schema import Config
from visgraft.core.errors import ConfigError


def gather_config(source: Source, arguments: Mapping[str, Any], overrides: Iterable[str]) -> Config:
    """Later ones win: the file, then `arguments` by dotted name (None is left out), then `overrides`."""
    values = load_config(source, schema=Config).model_dump(exclude_unset=True)
    for name, value in arguments.items():
        if value is not None:
            section, _, field = name.rpartition(".")
            (values.setdefault(section, {}) if section else values)[field] = value
    config = load_config(values, overrides, Config)
    # The stored settings must mean the same from any working directory.
    for section, field in ((config.data, "path"), (config.data, "val"), (config.model, "weights")):
        if (path := getattr(section, field)) and os.path.exists(path := os.path.expanduser(path)):  # noqa: PTH110, PTH111
            setattr(section, field, os.path.abspath(path))  # noqa: PTH100 - resolve() would follow links
    if config.model.weights and "pretrained" in config.model.model_fields_set and not config.model.pretrained:
        raise ConfigError("model.pretrained is false, but weights are given too. Leave out one of the two.")
    return config


def as_text(value: Any) -> str | None:
    """A path or name as a setting holds it. A live object, such as a dataset, has no such form."""
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


def default_folder(config: Config) -> Path:
    """runs/flowers for data in flowers/ or flowers.csv."""
    path = Path(config.data.path or "run")
    return Path("runs", path.name if path.is_dir() else path.stem)
