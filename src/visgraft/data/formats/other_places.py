"""Paths that were written on another machine, in a bucket or by a labelling tool's server."""

import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

_OF_ANOTHER_PLACE = re.compile(r"/|\.\./|[A-Za-z][\w+]*:/|.*\?d=")
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")


def is_of_another_place(name: str) -> bool:
    return _OF_ANOTHER_PLACE.match(name) is not None


def ends(name: str) -> Iterator[str]:
    """The name, and its ever shorter ends.

    Label Studio serves a file as /data/local-files/?d=PATH, and puts eight digits in front of an upload's name.
    """
    yield name
    path = name.partition("?d=")[2] or (name.partition("?")[0] if ":/" in name else name)
    for spelling in dict.fromkeys([path, unquote(path).replace("\\", "/")]):
        parts = [part for part in spelling.split("/") if part not in ("", "..")][-8:]
        yield from ("/".join(parts[start:]) for start in range(len(parts)))
        if "upload" in parts[:-1] and _UPLOAD_PREFIX.match(parts[-1]):
            yield parts[-1].partition("-")[2]


def unshared(names: Iterable[str], moved: Mapping[str, str]) -> dict[str, str]:
    """Two images that differ only in their folders cannot both be the one file that is here, so neither is moved."""
    owners: dict[str, set[str]] = {}
    for name in names:
        owners.setdefault(moved.get(name, name), set()).add(name)
    return {name: file for name, file in moved.items() if len(owners[file]) == 1}
