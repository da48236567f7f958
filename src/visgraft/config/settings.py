"""The mapping that `load_config` returns when there is no schema."""

from collections.abc import Mapping
from typing import Any

from visgraft.core.errors import ConfigError, first_few, suggest


class MissingSettingError(ConfigError, AttributeError, KeyError):
    """Also the two built-in errors, so that `hasattr` and `except KeyError` work as usual."""

    __str__ = Exception.__str__


class Settings(dict[Any, Any]):
    """A dict whose keys are also attributes, at every depth. Keys named like a dict's methods need brackets."""

    __slots__ = ("_prefix",)

    def __init__(self, values: Mapping[Any, Any] | None = None, prefix: str = "") -> None:
        object.__setattr__(self, "_prefix", prefix)
        self.update(values or {})

    def __missing__(self, key: Any) -> Any:
        names = [str(name) for name in self]
        section = self._prefix.removesuffix(".") or "The config"
        hint = suggest(str(key), names) or f" {section} has {first_few(names, 12) or 'no settings'}."
        raise MissingSettingError(f"there is no setting {self._prefix}{key}.{hint}")

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __setitem__(self, key: Any, value: Any) -> None:
        # Wrapping on the way in, not on each read, is what makes `config.a.b = 1` hold.
        super().__setitem__(key, _wrap(value, f"{self._prefix}{key}."))

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in self:
            self.__missing__(name)
        del self[name]

    def update(self, *args: Any, **values: Any) -> None:
        for key, value in dict(*args, **values).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def copy(self) -> "Settings":
        return Settings(self, self._prefix)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self if isinstance(key, str))]

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (dict(self), self._prefix)


def _wrap(value: Any, prefix: str) -> Any:
    if isinstance(value, Mapping):
        return Settings(value, prefix)
    if isinstance(value, list):
        return [_wrap(item, f"{prefix}{index}.") for index, item in enumerate(value)]
    return value
