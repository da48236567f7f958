"""YAML 1.2 and JSON as plain data: mappings, lists, text, numbers, booleans and None."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.error import MarkedYAMLError

from visgraft.core.errors import ConfigError
from visgraft.core.files import PathLike

MAX_YAML_BYTES = 4 * 2**20
MAX_JSON_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_SIZE = 1_000_000

_WORDS: dict[str, object] = {"": None, "~": None} | {
    spelling: value
    for word, value in {"null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_DIGITS = r"[0-9]{1,400}(?:_[0-9]{3}){0,100}"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_OCTAL_OR_HEX = re.compile(r"0o[0-7]{1,400}|0x[0-9a-fA-F]{1,400}")
_FLOAT = re.compile(rf"[-+]?(?:\.[0-9]+|{_DIGITS}(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"  # Text pasted from a web page has these, and YAML takes them for letters.
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def read_document(path: PathLike) -> Any:
    """Read a `.json` file as JSON and any other as YAML 1.2. An empty YAML file gives None.

    Duplicate keys, tags, and input past the limits above raise a `ConfigError`.
    """
    is_json = Path(path).suffix.lower() == ".json"
    limit = MAX_JSON_BYTES if is_json else MAX_YAML_BYTES
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111 - this form never raises
            content = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
    if len(content) > limit:
        raise ConfigError(f"cannot read {path}: it is over the limit of {limit // 2**20} MiB. Is it the right file?")
    return _parse_json(content, str(path)) if is_json else parse_yaml(content, str(path))


def parse_yaml(content: str | bytes, source: str) -> Any:
    """Parse one YAML document. `source` names it in errors."""
    try:
        return _Builder(YAML(typ="safe", pure=True).parse(content)).document()
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        if "'\\t'" in problem:
            problem += ". Indent with spaces, not tabs"
        elif "double-quoted" in problem and "escape" in problem:
            problem += ". Put text with backslashes in single quotes"
        elif f":{_NO_BREAK_SPACE}".encode() in (content if isinstance(content, bytes) else b""):
            problem += ". Replace the no-break spaces after its colons with plain ones"
        raise ConfigError(f"cannot read {source}, line {mark.line + 1}: {problem}.") from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        problem = str(error).partition("\n")[0]
        raise ConfigError(f"cannot read {source}: {problem}. It must be YAML 1.2, saved as UTF-8.") from None


def parse_scalar(text: str) -> object:
    """The value of unquoted text by YAML 1.2's core schema: `1e-4` is a number; `no` and dates are text.

    Beyond that schema, underscores may group thousands, as in `10_000`.
    """
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _OCTAL_OR_HEX.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def _refusal(event: Any, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _unquoted(event: Any) -> object:
    if event.value != event.value.strip(_NO_BREAK_SPACE) or f":{_NO_BREAK_SPACE}" in event.value:
        raise _refusal(event, "there is a no-break space where a plain one belongs")
    return parse_scalar(event.value)


class _Builder:
    """Builds values from the parser's events.

    ruamel.yaml's own loader makes dates and sets, expands merges without bound, and misses duplicates beside a merge.
    """

    def __init__(self, stream: Iterator[Any]) -> None:
        self._stream = stream
        self._anchors: dict[str, Any] = {}
        self._aliased_size = 0

    def document(self) -> Any:
        starts = (event for event in self._stream if isinstance(event, events.DocumentStartEvent))
        value = self._value(next(self._stream), 0) if next(starts, None) else None
        for start in starts:
            if self._value(next(self._stream), 0) is not None:
                raise _refusal(start, "a second document starts here. Keep one to a file")
        return value

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _refusal(event, _TOO_DEEP)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise _refusal(event, f"*{event.anchor} names no finished anchor. If it is text, put it in quotes")
            return self._copy(self._anchors[event.anchor], event, depth)
        if event.tag is not None:
            raise _refusal(event, f"the tag {event.tag} is not allowed. Write a plain value, or put text in quotes")
        if isinstance(event, events.ScalarEvent):
            value = event.value if event.style else _unquoted(event)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self._value(child, depth + 1) for child in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        for event in self._children():
            key, value = self._value(event, depth), self._value(next(self._stream), depth)
            if isinstance(key, list | dict):
                raise _refusal(event, "a key cannot be a list or a mapping. If it is text, put it in quotes")
            if key == "<<" and not getattr(event, "style", None):
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        raise _refusal(event, "<< takes a mapping or a list of mappings")
                    merged.update({name: item for name, item in part.items() if name not in merged})
            elif key in own:
                raise _refusal(event, f"duplicate key {key!r}. Keep one of the two")
            else:
                own[key] = value
        return merged | own

    def _copy(self, value: Any, event: Any, depth: int) -> Any:
        """An alias gets its own copy, so that overriding one use leaves the others alone."""
        self._aliased_size += 1 + (len(value) // 16 if isinstance(value, str) else 0)
        if self._aliased_size > MAX_ALIASED_SIZE:
            raise _refusal(event, f"its aliases expand to more than {MAX_ALIASED_SIZE:,} values")
        if depth > MAX_DEPTH:
            raise _refusal(event, _TOO_DEEP)
        if isinstance(value, dict):
            return {self._copy(key, event, depth): self._copy(item, event, depth + 1) for key, item in value.items()}
        return [self._copy(item, event, depth + 1) for item in value] if isinstance(value, list) else value


def _parse_json(content: bytes, source: str) -> Any:
    try:
        value = json.loads(content, object_pairs_hook=_without_duplicates)
        _check_depth(value, 0)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        raise ConfigError(
            f"cannot read {source}, line {error.lineno}: {error.msg.removesuffix(' at')} at "
            f"{repr(found) if found else 'its end'}. It must be JSON, which has no comments or trailing commas."
        ) from None
    except RecursionError:
        raise ConfigError(f"cannot read {source}: {_TOO_DEEP}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"cannot read {source}: {error}. Save it as UTF-8.") from None
    except ValueError as error:
        raise ConfigError(f"cannot read {source}: {error}.") from None
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"duplicate key {key!r}. Keep one of the two")
        mapping[key] = value
    return mapping


def _check_depth(value: object, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)
