"""Lets a config name a user's own code where it could name a registered factory."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from visgraft.core.errors import ConfigError
from visgraft.core.registry import Registry, import_name


def registry_for(name: str, registry: Registry) -> Registry:
    """`registry`, or, if `name` is "package.module:attribute", one of the same kind that holds that attribute."""
    if name in registry or ":" not in name:
        return registry
    own = Registry(registry.kind)
    own.register(import_name(name), name=name)
    return own


def function_named(name: str, options: Mapping[str, Any], registry: Registry) -> Callable[..., Any]:
    """What the factory of that name makes of `options`. The name may also be that of a function of two arguments."""
    registry = registry_for(name, registry)
    parameters = inspect.signature(found := registry.get(name)).parameters.values()
    needed = [each for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
    if not inspect.isclass(found) and sum(each.name not in options for each in needed) == 2:
        return partial(found, **options)
    try:
        made = registry.build(name, options)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot build the {registry.kind} {name!r} with {dict(options)}: {error}.") from error
    if not callable(made):
        raise ConfigError(f"the {registry.kind} {name!r} makes a {type(made).__name__}. It must make a function.")
    return made
