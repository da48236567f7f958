"""Overrides of the form `dotted.key=value`."""

from collections.abc import Mapping, Set
from typing import Any

from visgraft.config.shape import Shape
from visgraft.core.console import log
from visgraft.core.documents import MAX_DEPTH, parse_scalar, parse_yaml
from visgraft.core.errors import ConfigError, suggest


def apply_override(values: dict[Any, Any], override: str, shape: Shape) -> None:
    """Set one value in place, making the sections on the way. A number in the key picks an item of a list."""
    key, equals, text = str(override).partition("=")
    may_be_new = key.startswith("+")
    parts = key.strip().removeprefix("+").split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise ConfigError(f"cannot apply the override {override!r}: write it as dotted.key=value.")
    has_schema = shape.is_known
    holder: Any = values
    for depth, part in enumerate(parts):
        place = _place(holder, part, ".".join(parts[:depth]), override)
        is_new = isinstance(holder, dict) and place not in holder
        if is_new and holder and not has_schema and not may_be_new:
            _question_new_key(part, holder, override)
        shape = shape.child(place)
        if depth == len(parts) - 1:
            holder[place] = _parse(text, shape, override)
        elif is_new or holder[place] is None:
            holder[place] = {}
        holder = holder[place]


def _place(holder: Any, part: str, parent: str, override: str) -> Any:
    if isinstance(holder, dict):
        return next((key for key in holder if str(key) == part), part)
    if not isinstance(holder, list):
        raise ConfigError(f"cannot apply the override {override!r}: {parent} is {holder!r}, not a section.")
    if part not in map(str, range(len(holder))):
        raise ConfigError(
            f"cannot apply the override {override!r}: {parent} is a list of {len(holder)}, counted from 0."
        )
    return int(part)


def _question_new_key(part: str, siblings: dict[Any, Any], override: str) -> None:
    """Without a schema, the file's own keys are all there is to tell a typo by."""
    if near := suggest(part, map(str, siblings)):
        raise ConfigError(
            f"cannot apply the override {override!r}: the config has no {part!r} there.{near} "
            f"To add it as a new setting, write +{override}"
        )
    log.warning("the override %r adds a setting that the config did not have. Start it with + if so meant.", override)


def _parse(text: str, shape: Shape, override: str) -> Any:
    stripped = text.strip()
    source = f"the override {override!r}"
    if not shape.takes_text:
        # Other text is not given to the YAML parser, for which `#fff`, `*.jpg` and `a: b` are syntax.
        return parse_yaml(stripped, source) if stripped.startswith(("[", "{", "'", '"')) else parse_scalar(stripped)
    if (stripped.startswith("[") and shape.allows(list, tuple, Set)) or (
        stripped.startswith("{") and (shape.fields or shape.allows(Mapping))
    ):
        return parse_yaml(stripped, source)
    value = parse_scalar(stripped)
    kinds = (int, float) if type(value) is int else (type(value),)
    return value if not isinstance(value, str) and shape.allows(*kinds) else text
