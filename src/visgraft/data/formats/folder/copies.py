"""One photo that lies in several class folders under one name."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.images.decode import read_encoded

_PROBES = 200


def find_copies(root: Path, labels: Mapping[str, str], *, quickly: bool) -> list[list[str]]:
    """Groups of files with one name and content, and more than one class.

    Classes often number their files alike, and comparing them all is slow. `quickly` gives up if a sample has none.
    """
    by_name: dict[str, str] = {}
    groups: dict[str, list[str]] = {}
    for key in labels:
        name = key.rpartition("/")[2]
        if (first := by_name.setdefault(name, key)) != key:
            groups.setdefault(name, [first]).append(key)

    def compare(some: Iterable[list[str]]) -> list[list[str]]:
        return [same for group in some for same in _identical(root, group) if len({labels[key] for key in same}) > 1]

    if quickly and len(groups) > _PROBES and not compare(list(groups.values())[:: len(groups) // _PROBES]):
        return []
    return compare(groups.values())


def _identical(root: Path, keys: list[str]) -> Iterable[list[str]]:
    by_size: dict[int, list[str]] = {}
    by_content: dict[bytes, list[str]] = {}
    for key in keys:
        with suppress(OSError):  # The check of the images reports these.
            by_size.setdefault((root / key).stat().st_size, []).append(key)
    for key in (key for size, same in by_size.items() if size and same[1:] for key in same):
        with suppress(DataError):
            by_content.setdefault(sha256(read_encoded(root / key)).digest(), []).append(key)
    return by_content.values()
