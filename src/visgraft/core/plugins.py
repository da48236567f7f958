"""Lets a config name a user's own code where it could name a registered factory."""

from visgraft.core.registry import Registry, import_name


def registry_for(name: str, registry: Registry) -> Registry:
    """`registry`, or, if `name` is "package.module:attribute", one of the same kind that holds that attribute."""
    if name in registry or ":" not in name:
        return registry
    own = Registry(registry.kind)
    own.register(import_name(name), name=name)
    return own
