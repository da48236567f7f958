"""YAML 1.2 and JSON as plain data: mappings, lists, text, numbers, booleans and None."""

import json
import re
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.resolver import VersionedResolver

from visgraft.core.errors import ConfigError
from visgraft.core.files import PathLike, expanded

MAX_BYTES = 2**20
# YAML is read in pure Python, at some thousands of entries a second.
MAX_YAML_ENTRIES = 20_000
MAX_DEPTH = 100
MAX_ALIASED_SIZE = 1_000_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map", "merge")}
# ruamel.yaml takes these for numbers: underscores that do not group thousands, binary, and endless digits.
_NAME = re.compile(r"^[-+]_|_(?![0-9]{3}(?![0-9]))|^[-+]?0(b|[ox].*_)|^.{400}")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"  # Text pasted from a web page has these, and YAML takes them for letters.
_STRAY_SPACE = re.compile(f"(^|:){_NO_BREAK_SPACE}|{_NO_BREAK_SPACE}$")
# Each entry starts a line or follows one of the other marks. Those in text count too, which spares parsing.
_ENTRY = re.compile(rb"\r\n?|[\n,\[{]|\xc2\x85|\xe2\x80[\xa8\xa9]|[-?] (?=[ ]*[-?] )")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def read_document(path: PathLike, limit: int = MAX_BYTES) -> Any:
    """Read a `.json` file as JSON and any other as YAML 1.2. An empty YAML file gives None.

    Duplicate keys, tags for other types, more than `limit` bytes and input past the other limits raise a `ConfigError`.
    """
    is_json = Path(path).suffix.lower() == ".json"
    try:
        with expanded(path).open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
    if len(content) > limit:
        raise ConfigError(f"cannot read {path}: it is over the limit of {limit // 2**20} MiB. Is it the right file?")
    return _parse_json(content, str(path)) if is_json else parse_yaml(content, str(path))


def parse_yaml(content: str | bytes, source: str, *, as_text: bool = False, entries: int = MAX_YAML_ENTRIES) -> Any:
    """Parse one YAML document. `source` names it in errors. `as_text` keeps values such as 1.10 as they are written."""
    if len(_ENTRY.findall(content if isinstance(content, bytes) else content.encode(errors="replace"))) > entries:
        raise ConfigError(f"cannot read {source}: it is over the limit of {entries:,} entries. Is it the right file?")
    try:
        yaml = _loader(_TextResolver if as_text else _Resolver)
        first, *others = [*yaml.compose_all(content)] or [None]
        if extra := [node for node in others if node.tag != f"{_TAG}null"]:
            raise _refusal(extra[0], "a second document starts here. Keep one to a file")
        if first is None:
            return None
        _check_tree(first)
        return _unshared(yaml.constructor.construct_document(first))
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        if isinstance(error, MaxDepthExceededError):
            problem = _TOO_DEEP
        elif "undefined alias" in problem:
            problem += ". If it is text, put it in quotes"
        elif "'\\t'" in problem:
            problem += ". Indent with spaces, not tabs"
        elif "double-quoted" in problem and "escape" in problem:
            problem += ". Put text with backslashes in single quotes"
        elif f":{_NO_BREAK_SPACE}".encode() in (content if isinstance(content, bytes) else b""):
            problem += ". Replace the no-break spaces after its colons with plain ones"
        raise ConfigError(f"cannot read {source}, line {mark.line + 1}: {problem}.") from None
    except (YAMLError, ValueError, LookupError, OverflowError, AssertionError) as error:
        problem = str(error).partition("\n")[0]
        raise ConfigError(f"cannot read {source}: {problem}. It must be YAML 1.2, saved as UTF-8.") from None


def parse_scalar(text: str) -> object:
    """The value of unquoted text by YAML 1.2's core schema: `1e-4` is a number; `no` and dates are text.

    Beyond that schema, underscores may group thousands, as in `10_000`.
    """
    yaml = _scalar_loader()
    tag = yaml.resolver.resolve(ScalarNode, text, (True, False))
    is_text = tag == f"{_TAG}merge" or text != text.strip()
    return text if is_text else yaml.constructor.construct_non_recursive_object(ScalarNode(tag, text))


class _Resolver(VersionedResolver):
    """Leaves names such as 2024_01 and 2024-01-02 as the text that they are."""

    processing_version = (1, 2)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        # Without its leading zero, ruamel.yaml does not know .5e3 for a number.
        tag = super().resolve(kind, value and re.sub(r"^([-+]?)\.(?=[0-9])", r"\g<1>0.", value), implicit)
        return self.DEFAULT_SCALAR_TAG if str(tag) not in _PLAIN_TAGS or _NAME.search(value or "") else tag


class _TextResolver(_Resolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return self.DEFAULT_SCALAR_TAG if kind is ScalarNode and value else super().resolve(kind, value, implicit)


def _loader(resolver: type[_Resolver] = _Resolver) -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.max_depth = resolver, MAX_DEPTH + 1
    yaml.composer.warn_double_anchors = False
    return yaml


@cache
def _scalar_loader() -> YAML:
    """Making a loader looks on the disk for plug-ins, and scalars leave no state in one."""
    return _loader()


def _refusal(node: Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _check_tree(root: Node) -> None:
    """Walk the document as its aliases expand it, which ruamel.yaml would do without bound."""
    seen: set[int] = set()
    aliased, waiting = 0, [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        if id(node) in seen:
            aliased += 1 + (len(node.value) // 16 if isinstance(node, ScalarNode) else 0)
        else:
            seen.add(id(node))
            _check_node(node)
        if depth > MAX_DEPTH:
            raise _refusal(node, f"{_TOO_DEEP}, or an alias stands inside its own anchor")
        if aliased > MAX_ALIASED_SIZE:
            raise _refusal(node, f"its aliases expand to more than {MAX_ALIASED_SIZE:,} values")
        if not isinstance(node, ScalarNode):
            children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
            waiting += [(child, depth + 1) for child in children]


def _check_node(node: Node) -> None:
    if node.tag not in _PLAIN_TAGS:
        raise _refusal(node, f"the tag {node.tag} is not allowed. Write a plain value, or put text in quotes")
    if isinstance(node, ScalarNode) and not node.style and _STRAY_SPACE.search(node.value):
        raise _refusal(node, "there is a no-break space where a plain one belongs")
    # ruamel.yaml makes tuples of keys that are lists, and misses duplicates beside a merge.
    keys = set()
    for key, _ in node.value if isinstance(node, MappingNode) else ():
        if not isinstance(key, ScalarNode):
            raise _refusal(key, "a key cannot be a list or a mapping. If it is text, put it in quotes")
        if (key.tag, key.value) in keys:
            raise _refusal(key, f"duplicate key {key.value!r}. Keep one of the two")
        keys.add((key.tag, key.value))


def _unshared(value: Any) -> Any:
    """An alias gets its own copy, so that overriding one use leaves the others alone."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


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
