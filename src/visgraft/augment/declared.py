"""Ops from plain data, such as a config's `[HorizontalFlip, {name: ColorJitter, brightness: 0.4}]`."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from visgraft.augment.ops import affine, color, compose, crop, erase, mix, policy, resize, scale
from visgraft.augment.ops.base import Op
from visgraft.core.errors import PipelineError
from visgraft.core.plugins import registry_for
from visgraft.core.registry import Registry

OPS = Registry("op")

for _module in (affine, color, compose, crop, erase, mix, policy, resize, scale):
    for _name, _value in vars(_module).items():
        if isinstance(_value, type) and _value.__module__ == _module.__name__ and not _name.startswith("_"):
            OPS.register(_value)


def build_ops(entries: Iterable[str | Mapping[str, Any]], defaults: Mapping[str, Any]) -> list[Op]:
    """Build each entry: a name, or a mapping of `name` and options. An op that takes one of `defaults` gets it."""
    ops: list[Op] = []
    for entry in entries:
        options = {"name": entry} if isinstance(entry, str) else dict(entry)
        name = options.pop("name", None)
        if not isinstance(name, str):
            raise PipelineError(f"the op {entry!r} has no name. Write it like {{name: HorizontalFlip, p: 0.5}}.")
        registry = registry_for(name, OPS)
        takes = inspect.signature(registry.get(name)).parameters
        built = registry.build(name, {key: value for key, value in defaults.items() if key in takes} | options)
        ops += built if isinstance(built, list | tuple) else [built]
    return ops
