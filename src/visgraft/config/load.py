"""Loading, printing and saving a config."""

import dataclasses
import io
import os
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeVar, overload

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from visgraft.config.check import check_against
from visgraft.config.overrides import apply_override
from visgraft.config.settings import Settings
from visgraft.config.shape import Shape
from visgraft.core.documents import MAX_DEPTH, parse_scalar, read_document
from visgraft.core.errors import ConfigError
from visgraft.core.files import PathLike, write_json, write_text

Schema = TypeVar("Schema")
Source = PathLike | Mapping[str, Any] | None


@overload
def load_config(path: Source = None, overrides: Iterable[str] | None = (), schema: None = None) -> Settings: ...
@overload
def load_config(path: Source, overrides: Iterable[str] | None, schema: type[Schema]) -> Schema: ...
@overload
def load_config(path: Source = None, overrides: Iterable[str] | None = (), *, schema: type[Schema]) -> Schema: ...
def load_config(path: Source = None, overrides: Iterable[str] | None = (), schema: Any = None) -> Any:
    """Read settings and apply overrides such as "optim.lr=1e-4", in order.

    Args:
        path: A YAML or JSON file, a mapping (which is left unchanged), or None to start from nothing.
        overrides: Values are read as YAML, but text for a field that `schema` types as text stays as it is.
        schema: A pydantic model or a dataclass. Unknown keys are refused unless the model allows extras.

    Returns:
        An instance of `schema`; without one, a dict whose keys are also attributes.
    """
    is_model = isinstance(schema, type) and (issubclass(schema, BaseModel) or dataclasses.is_dataclass(schema))
    if schema is not None and not is_model:
        raise ConfigError(f"a schema must be a pydantic model or a dataclass (the class itself), not {schema!r}.")
    values, source = _read(path)
    overrides = [overrides] if isinstance(overrides, str) else list(overrides or ())
    for override in overrides:
        apply_override(values, override, Shape(schema or Any))
    if schema is None:
        return Settings(values)
    from_file = isinstance(path, str | os.PathLike)
    return check_against(schema, values, f"{source} with its overrides" if overrides and from_file else source)


def format_config(config: object) -> str:
    """YAML that `load_config` reads back to the same settings."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 2**30
    text = io.StringIO()
    yaml.dump(plain_values(config, "config"), text)
    return text.getvalue()


def save_config(config: object, path: PathLike) -> None:
    """Write a config atomically: as JSON if `path` ends in .json, or else as YAML."""
    if os.fspath(path).lower().endswith(".json"):
        write_json(path, plain_values(config, "config"))
    else:
        write_text(path, format_config(config))


def _read(path: Source) -> tuple[dict[Any, Any], str]:
    if path is None or isinstance(path, Mapping):
        return _copy(path or {}, 0), "the settings"
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"a config must be a path or a mapping, not {type(path).__name__}.")
    values = read_document(path)
    if not isinstance(values, dict | None):
        found = "a list" if isinstance(values, list) else "a single value"
        raise ConfigError(f"{path} holds {found}, but a config needs lines of the form `key: value`.")
    return values or {}, str(path)


def _copy(value: Any, depth: int) -> Any:
    """Copy the containers only: the values may be live objects."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"the settings are nested more than {MAX_DEPTH} levels deep, or contain themselves.")
    if isinstance(value, Mapping):
        return {key: _copy(item, depth + 1) for key, item in value.items()}
    return [_copy(item, depth + 1) for item in value] if isinstance(value, list) else value


def plain_values(value: Any, key: str) -> Any:
    """`value` as it is after a save and a load. `key` names it in errors."""
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True, round_trip=True)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    elif isinstance(value, Enum):
        value = value.value
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {plain_values(name, key): plain_values(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item, f"{key}.{index}") for index, item in enumerate(value)]
    if value is None or type(value) in (str, int, float, bool):
        return value
    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise ConfigError(f"cannot write {key}: YAML and JSON have no form for a {type(value).__name__}.") from None


class _Representer(SafeRepresenter):
    """Quotes all text that would be read back as something else, and keeps lists of plain values on one line."""

    def represent_text(self, text: str) -> Any:
        is_safe = text.isprintable() and isinstance(parse_scalar(text), str)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_safe else '"')

    def represent_items(self, items: list[Any]) -> Any:
        is_flat = not any(isinstance(item, dict | list | str) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(list, _Representer.represent_items)
