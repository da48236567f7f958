"""Which images a file names, whatever its format: a table, a list, JSON or XML."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from visgraft.data.formats.leftovers import is_paperwork
from visgraft.data.formats.split_files import first_bytes
from visgraft.data.images.listing import IMAGE_SUFFIXES, list_images

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".tab")
_TEXT_SUFFIXES = (*LIST_SUFFIXES, ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml")
_MOST_FILES = 200
_ENDING = re.compile(rf"(?i)(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?=[\s:]|$)")
_CELL = re.compile(r"[^\t,;|\"'<>\[\]{}]+")
_ESCAPE = re.compile(r"\\u([0-9a-f]{4})")
_LONGEST_NAME = 1000
# A shorter number may as well be a class or a size.
_ID_DIGITS = 5


class Mention(NamedTuple):
    """`key` is the image, or "" where only its file name fits. `cells` are what the file says with it."""

    key: str
    cells: list[str]


class Contents:
    """The images and the other files under `root`, listed when they are first needed."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def listed(self) -> tuple[list[str], list[str]]:
        return list_images(self.root)

    @property
    def images(self) -> list[str]:
        return self.listed[0]

    @cached_property
    def files(self) -> list[str]:
        return [file for file in self.listed[1] if not is_paperwork(file)]

    @cached_property
    def texts(self) -> list[str]:
        """The files that may speak of many images, the highest first. A run's files and an image's own do not."""
        runs = tuple(file.removesuffix("run.json") for file in self.files if file.endswith("/run.json"))
        files = [file for file in self.files if file.lower().endswith(_TEXT_SUFFIXES) and not file.startswith(runs)]
        stems = set(map(_stem, self.images)) if files else set()
        files = [file for file in files if _stem(file) not in stems]
        return sorted(files, key=lambda file: file.count("/"))[:_MOST_FILES]

    def lines(self, file: str, *, whole: bool = False) -> list[str]:
        """Those of the first MiB, unless `whole`. Without its zeros, UTF-16 shows the same plain names as UTF-8."""
        content = first_bytes(self.root / file, -1) if whole else first_bytes(self.root / file)
        text = content.replace(b"\0", b"").decode("utf-8-sig", "ignore")
        if ".json" in file.lower():
            text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
        return [line for line in map(str.strip, text.splitlines()) if line]

    def mentions(self, file: str, *, whole: bool = False) -> list[Mention]:
        """A line about one image is its record. Else that runs on to the next image's name."""
        found: list[Mention] = []
        for line in self.lines(file, whole=whole):
            if key := self.image(line, may_be_short=True):
                found.append(Mention(key, []))
                continue
            cells = [self._read(cell) for cell in map(str.strip, _CELL.findall(line)) if cell]
            keys = {key for key, _ in cells if key is not None}
            if len(keys := keys - {""} or keys) == 1 and (keys != {""} or len(line) < _LONGEST_NAME):
                found.append(Mention(keys.pop(), [rest for _, rest in cells if rest]))
                continue
            for key, rest in cells:
                if key is not None:
                    found.append(Mention(key, []))
                if rest and found:
                    found[-1].cells.append(rest)
        return found

    def image(self, name: str, *, may_be_short: bool = False) -> str | None:
        """The image whose path ends as `name` does. "" unless that is just one, and None if no file is so called."""
        if len(name) > _LONGEST_NAME:
            return None
        is_short = name.isdigit() and len(name) < _ID_DIGITS
        if (is_short and not may_be_short) or _tail(plain := _plain(name), 1) not in self._by_tail:
            return None
        keys = self._by_tail.get(_tail(plain, 2)) or self._by_tail[_tail(plain, 1)][:2]
        if "/" not in plain and len(keys) > 2:
            return ""
        fitting = [key for key in keys if _ends_alike(_plain(key), plain)]
        if len(fitting) > 1:
            fitting = [key for key in fitting if _plain(key) == plain and key.endswith(name[-4:])]
        return fitting[0] if len(fitting) == 1 else ""

    def _read(self, cell: str) -> tuple[str | None, str]:
        """The image that a cell names, and the rest of the cell."""
        found = [(key, rest.strip()) for name, rest in _names_in(cell) if (key := self.image(name)) is not None]
        return max(found, key=lambda each: bool(each[0]), default=(None, cell))

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        """By the file's name, and by that with its folder's, both without the extension."""
        by_tail = defaultdict(list)
        for key in self.images:
            plain = _plain(key)
            for tail in {_tail(plain, 1), _tail(plain, 2)}:
                by_tail[tail].append(key)
        return dict(by_tail)


def are_many(mentions: Sequence[object], total: int) -> bool:
    return len(mentions) >= min(max(total / 10, 3), 100)


def _names_in(cell: str) -> list[tuple[str, str]]:
    """A path may hold spaces, or have a number before it and a label behind."""
    end = ending.end() if (ending := _ENDING.search(cell)) else len(cell)
    first, _, later = cell[:end].partition(" ")
    names = [(cell[:end], cell[end:])]
    if later:
        names.append((later.strip(" *"), f"{first} {cell[end:]}") if ending else (first, later))
    return names


def _plain(name: str) -> str:
    name = re.sub(r"[\\/]+", "/", unicodedata.normalize("NFC", name)).removeprefix("./").lstrip("/")
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _stem(file: str) -> str:
    return file.rpartition("/")[2].rpartition(".")[0]


def _tail(path: str, count: int) -> str:
    return "/".join(path.rsplit("/", count)[-count:])


def _ends_alike(first: str, second: str) -> bool:
    return f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}")
