"""What a schema's annotations allow at each key."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import AliasChoices, BaseModel
from pydantic.fields import FieldInfo


class Shape:
    """The types that one place in a config may take. A union is several; `Any` says that nothing is known."""

    def __init__(self, *annotations: Any) -> None:
        self._types = [member for annotation in annotations for member in _members(annotation)]

    def allows(self, *kinds: type) -> bool:
        """Whether one of `kinds` is named outright, or is the base of a class that is. bool is not an int here."""
        classes = [get_origin(member) or member for member in self._types]
        return any(
            member in kinds if member is bool else isinstance(member, type) and issubclass(member, kinds)
            for member in classes
        )

    @property
    def is_known(self) -> bool:
        return bool(self._types) and Any not in self._types and object not in self._types

    @property
    def takes_text(self) -> bool:
        return self.allows(str, PurePath)

    @property
    def fields(self) -> dict[str, "Shape"]:
        """The keys of the sections that may stand here."""
        annotations: dict[str, list[Any]] = {}
        for member in self._types:
            for name, annotation in _fields(member).items():
                annotations.setdefault(name, []).append(annotation)
        return {name: Shape(*found) for name, found in annotations.items()}

    @property
    def is_closed(self) -> bool:
        """Whether `fields` are the only keys allowed."""
        takes_extras = any(_options(member).get("extra") == "allow" for member in self._types)
        return self.is_known and bool(self.fields) and not takes_extras and not self.allows(Mapping)

    def child(self, key: object) -> "Shape":
        """The shape of a section's field, a mapping's value or a list's item."""
        if isinstance(key, str) and key in (fields := self.fields):
            return fields[key]
        items: list[Any] = []
        for member in self._types:
            origin, arguments = get_origin(member), get_args(member)
            if isinstance(origin, type) and issubclass(origin, Mapping):
                items += arguments[1:]
            elif isinstance(origin, type) and issubclass(origin, Sequence):
                items += [argument for argument in arguments if argument is not Ellipsis]
        return Shape(*items)

    def dotted_keys(self, depth: int = 5) -> Iterator[str]:
        """Every key of nested sections. `depth` ends the walk through a schema that refers to itself."""
        for name, shape in self.fields.items() if depth else ():
            yield name
            yield from (f"{name}.{rest}" for rest in shape.dotted_keys(depth - 1))


def _members(annotation: Any) -> list[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _members(arguments[0])
    if origin is Literal:
        return [type(choice) for choice in arguments]
    if origin in (Union, UnionType):
        return [member for argument in arguments for member in _members(argument)]
    return [annotation]


def _options(section: Any) -> Mapping[str, Any]:
    return getattr(section, "model_config", None) or getattr(section, "__pydantic_config__", {})


def _fields(section: Any) -> dict[str, Any]:
    if not isinstance(section, type):
        return {}
    if issubclass(section, BaseModel):
        by_name = _options(section).get("populate_by_name") or _options(section).get("validate_by_name")
        return {
            spelling: field.annotation
            for name, field in section.model_fields.items()
            for spelling in (_aliases(field) or [name]) + ([name] if by_name else [])
        }
    if dataclasses.is_dataclass(section):
        try:
            hints = get_type_hints(section)
        except NameError:  # A class defined in a function, with annotations as strings.
            hints = {}
        return {field.name: hints.get(field.name, Any) for field in dataclasses.fields(section)}
    return {}


def _aliases(field: FieldInfo) -> list[str]:
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias] if alias else []
    return [choice if isinstance(choice, str) else str(choice.path[0]) for choice in choices]
