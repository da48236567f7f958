"""The errors that a user can mend. Each message says what went wrong, where, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches

from visgraft.core.urls import hide_secrets


class VisgraftError(Exception):
    """The base of every error that stems from a user's input. The command line prints it and exits with 2."""

    def __init__(self, *words: object) -> None:
        super().__init__(*(hide_secrets(each) if isinstance(each, str) else each for each in words))


class ConfigError(VisgraftError):
    """A setting or argument is unknown or has a value that cannot work."""


class DataError(VisgraftError):
    """A dataset, or a file in it, cannot be read."""


class PipelineError(VisgraftError):
    """An augmentation pipeline is ill-formed, or got images that it cannot take."""


class ModelError(VisgraftError):
    """A model cannot be built, read or changed as asked."""


class WeightsError(VisgraftError):
    """Weights cannot be read, or do not fit the model. The model is unchanged."""


class RunError(VisgraftError):
    """A run cannot start, go on or be continued."""


class WriteError(VisgraftError):
    """A file could not be written. Whatever stood at its path is still there."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean a or b?" for the names nearest to `name`, or "" when none is near."""
    by_folded = {option.casefold(): option for option in known}
    near = [by_folded[match] for match in get_close_matches(name.casefold(), by_folded, n=3)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """Join names for a message: "a, b, c and 4 more"."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
