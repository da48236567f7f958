"""Checking plain values against a schema, with errors that give the whole dotted key."""

import reprlib
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from visgraft.config.shape import Shape
from visgraft.core.errors import ConfigError, first_few, suggest

_MOST_PROBLEMS = 8


def check_against(schema: Any, values: dict[Any, Any], source: str) -> Any:
    """Return an instance of `schema`, or raise one `ConfigError` that lists what is wrong with `values`."""
    root = Shape(schema)
    problems = []
    for problem in _mistakes(values, root, "", root):
        problems.append(problem)
        if len(problems) > _MOST_PROBLEMS:
            break
    if not problems:
        try:
            return TypeAdapter(schema).validate_python(values)
        except ValidationError as error:
            problems = _explain(error, values)
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = ["There are more."]
    separator = "\n  " if len(problems) > 1 else " "
    raise ConfigError(separator.join([f"in {source}:", *problems]))


def _mistakes(values: Any, shape: Shape, prefix: str, root: Shape) -> Iterator[str]:
    """What pydantic lets through by default: unknown keys, and `true` for a number."""
    if not shape.is_known or not isinstance(values, dict | list):
        return
    known = shape.fields if isinstance(values, dict) and shape.is_closed else None
    for key in list(values) if isinstance(values, dict) else range(len(values)):
        child = shape.child(key)
        if known is not None and key not in known:
            yield f"unknown setting {prefix}{key}.{_hint(str(key), prefix, list(known), root)}"
        elif isinstance(values[key], bool) and child.is_known and child.allows(int, float) and not child.allows(bool):
            yield f"{prefix}{key} is {str(values[key]).lower()}, but it should be a number."
        else:
            if values[key] is None and child.is_closed and not child.allows(NoneType):
                values[key] = {}  # A heading whose lines are all commented out.
            yield from _mistakes(values[key], child, f"{prefix}{key}.", root)


def _hint(key: str, prefix: str, siblings: list[str], root: Shape) -> str:
    everywhere = list(root.dotted_keys())
    if prefix + key in everywhere:
        return " Write each part of a dotted key as a section of its own."
    elsewhere = [dotted for dotted in everywhere if dotted.rpartition(".")[2] == key.casefold().replace("-", "_")]
    if elsewhere:
        return f" Did you mean {' or '.join(elsewhere[:3])}?"
    for candidates in ([prefix + name for name in siblings], everywhere):
        # Only last parts are compared: a shared section name would make every key look near.
        near = [dotted for dotted in candidates if suggest(key, [dotted.rpartition(".")[2]])]
        if near:
            return suggest(prefix + key, near) or f" Did you mean {' or '.join(near[:3])}?"
    return f" {prefix.removesuffix('.') or 'The top level'} has {first_few(siblings, 20)}."


def _explain(error: ValidationError, values: dict[Any, Any]) -> list[str]:
    """One line a key. A union fails once for each of its members, and those are joined."""
    reasons: dict[str, list[str]] = {}
    for detail in error.errors():
        parts, value = _locate(detail["loc"], values)
        key = ".".join(parts)
        reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
        if detail["type"] == "missing":
            subject, reason = ".".join([*parts, str(detail["loc"][-1])]), "is missing. It has no default"
        elif detail["type"] in ("model_type", "dataclass_type"):
            subject, reason = f"{key} is {reprlib.repr(value)}:", "should be a section of keys and values"
        elif isinstance(value, Mapping):
            subject = f"{key}:" if key else ""
        else:
            subject = f"{key} is {reprlib.repr(value)}:"
            if detail["type"] == "string_type" and isinstance(value, int | float):
                reason = "should be text, so put it in quotes"
        reasons.setdefault(subject, []).append(reason)
    return [f"{subject} {'; or '.join(dict.fromkeys(found))}.".lstrip() for subject, found in reasons.items()]


def _locate(location: tuple[int | str, ...], value: Any) -> tuple[list[str], Any]:
    """Follow pydantic's location through the values, leaving out the names of union members."""
    parts = []
    for part in location:
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            parts.append(str(part))
            value = value[part]
    return parts, value
