"""Checks of plain arguments, made when an object is built and not when it is first used."""

from collections.abc import Collection
from numbers import Integral

from visgraft.core.errors import ConfigError, VisgraftError, suggest


def whole_number(name: str, value: object, minimum: int, error: type[VisgraftError] = ConfigError) -> int:
    """Return `value` as an int, or raise `error` if it is no whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise error(f"{name} must be a whole number of {minimum} or more, not {value!r}.")
    return int(value)


def one_of(name: str, value: object, options: Collection[str], error: type[VisgraftError] = ConfigError) -> str:
    """Return the option that `value` names in any letter case, or raise `error`."""
    text = str(value).lower()
    if text not in options:
        raise error(f"{name} must be one of {', '.join(options)}, not {value!r}.{suggest(text, options)}")
    return text
