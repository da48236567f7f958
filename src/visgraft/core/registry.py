"""From a name in a config to the function or class that it stands for."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, overload

from visgraft.core.errors import ConfigError, first_few, suggest

Factory = TypeVar("Factory", bound=Callable[..., Any])


class Registry:
    """Functions and classes of one kind, by name. `kind`, such as "optimizer", appears in the errors."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._factories: dict[str, Callable[..., Any]] = {}

    @overload
    def register(self, factory: Factory, /, name: str | None = None) -> Factory: ...
    @overload
    def register(self, factory: str | None = None, /, name: str | None = None) -> Callable[[Factory], Factory]: ...
    def register(self, factory: Any = None, /, name: str | None = None) -> Any:
        """Use as `@register`, `@register("name")` or `register(factory, name="name")`. A name can be taken once."""
        if factory is None or isinstance(factory, str):
            return lambda decorated: self.register(decorated, name=factory or name)
        if not callable(factory):
            raise ConfigError(f"cannot register {factory!r} as {self.kind}: it is not a function or class.")
        name = name or getattr(factory, "__name__", None)
        if not name:
            raise ConfigError(f"cannot register {factory!r} as {self.kind}: it has no name. Pass one with name=.")
        if name in self._factories:
            owner = getattr(self._factories[name], "__module__", "another module")
            raise ConfigError(f"the {self.kind} {name!r} is already registered, by {owner}. Choose another name.")
        self._factories[name] = factory
        return factory

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._factories

    def names(self) -> list[str]:
        """The registered names, sorted."""
        return sorted(self._factories)

    def get(self, name: str) -> Callable[..., Any]:
        """The function or class that was registered as `name`."""
        if name not in self:
            known = f" Choose from {first_few(self.names(), 20)}." if self._factories else " None is registered."
            raise ConfigError(f"unknown {self.kind} {name!r}.{suggest(str(name), self._factories) or known}")
        return self._factories[name]

    def build(self, name: str, mapping: Mapping[str, Any] | None = None, *args: Any) -> Any:
        """Call `factory(*args, **mapping)`, after checking the options against the factory's signature."""
        factory = self.get(name)
        options = {} if mapping is None else mapping
        title = f"the {self.kind} {name!r}"
        if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
            raise ConfigError(f"the options of {title} must map names to values, but they are {options!r}.")
        _check_call(title, factory, args, options)
        return factory(*args, **options)


def _check_call(title: str, factory: Callable[..., Any], args: tuple[Any, ...], options: Mapping[str, Any]) -> None:
    try:
        signature = inspect.signature(factory)
    except ValueError:  # Some built-in types do not state a signature.
        return
    parameters = signature.parameters.values()
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        for key in options:
            if key not in named:
                takes = f" It takes {first_few(named, 20) or 'none'}."
                raise ConfigError(f"{title} has no option {key!r}.{suggest(key, named) or takes}")
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        raise ConfigError(f"cannot build {title}: {error}. It takes {first_few(named, 20) or 'no options'}.") from None


def import_name(name: str) -> Any:
    """The object that "package.module:attribute" names. Modules in the working directory are found too."""
    module_name, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), *attribute.split(".")]):
        raise ConfigError(f"cannot import {name!r}: write it as package.module:attribute, with dots and no file path.")
    try:
        found = _import_module(module_name)
    except ImportError as error:
        fix = "Install it, or run the command in the folder that holds it."
        if module_name.endswith(".py"):
            fix = "Leave out the .py."
        raise ConfigError(f"cannot import {name!r}: {error}. {fix}") from error
    except SyntaxError as error:
        raise ConfigError(f"cannot import {name!r}: {error.filename}, line {error.lineno}: {error.msg}.") from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            near = suggest(part, (known for known in dir(found) if not known.startswith("_")))
            raise ConfigError(f"cannot import {name!r}: {getattr(found, '__name__', found)} has no {part!r}.{near}")
        found = getattr(found, part)
    return found


def _import_module(name: str) -> ModuleType:
    here = str(Path.cwd())
    importlib.invalidate_caches()
    if PathFinder.find_spec(name.partition(".")[0], [here]) is None:
        return importlib.import_module(name)
    # Unlike `python -m`, an installed script leaves the working directory off the path.
    sys.path.insert(0, here)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(here)
        if here not in sys.path:
            # The module may import its neighbours later. At the end of the path they shadow nothing.
            sys.path.append(here)
