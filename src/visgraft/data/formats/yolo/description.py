"""What YOLO's users write down about a dataset: Ultralytics' YAML, Darknet's .data file, and lists of names."""

import re
import reprlib
from dataclasses import dataclass
from pathlib import Path

from visgraft.core.documents import MAX_BYTES, parse_yaml
from visgraft.core.errors import ConfigError, DataError, first_few
from visgraft.data.formats.split_files import files_in, first_bytes, read_lines
from visgraft.data.formats.yolo.labels import MAX_CLASSES
from visgraft.data.formats.yolo.places import locate
from visgraft.data.images.listing import list_images, visible_entries
from visgraft.data.splits import split_name

Names = dict[int, str]

_SUFFIXES = (".yaml", ".yml", ".data")
_NAMES_KEY = re.compile(rb"""(?:^|[{,\r\xbf\xfe\xff])[ "']*(?:names|nc)["']?[ \t]*[:=]""", re.MULTILINE | re.IGNORECASE)
# In the order of preference. Roboflow writes _darknet.labels, and Label Studio notes.json.
_NAME_FILES = ("classes.txt", ".names", "_darknet.labels", "notes.json")
_MOST_TRIED = 30
_NOTHING = (None, "~", "null", "None")
_NUMBERED_NAME = re.compile(r"([0-9]{1,6})(?:\s*[:,=]\s*|\s+)(\S.*)")
# Room for ImageNet's 21,841 classes, with commas in their names.
_MAX_ENTRIES = 60_000


@dataclass(frozen=True)
class Description:
    """`entries` has the folders and lists of each split as they are written. They start at `prefix`, the `path` key."""

    file: Path
    prefix: str
    entries: dict[str, list[str]]
    names: Names
    keypoint_values: int


def is_description(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and bool(_NAMES_KEY.search(first_bytes(path).replace(b"\0", b"")))


def descriptions_in(folder: Path) -> list[Path]:
    """Darknet's file counts only where there is no YAML."""
    found = list(filter(is_description, files_in(folder, *_SUFFIXES)))
    return [file for file in found if file.suffix.lower() != ".data"] or found


def only_description(folder: Path) -> Description | None:
    found = descriptions_in(folder)
    if len(found) > 1:
        raise DataError(f"{folder} holds {first_few(file.name for file in found)}. Name the file to open.")
    return read_description(found[0]) if found else None


def description_below(folder: Path) -> Description | None:
    """That in a subfolder such as config/, which holds no data of its own."""
    inner = [folder / entry.name for entry in visible_entries(folder) if entry.is_dir()]
    homes = [home for home in inner if len(inner) <= _MOST_TRIED and descriptions_in(home) and not list_images(home)[0]]
    found = [file for home in homes for file in descriptions_in(home)]
    return read_description(found[0]) if len(found) == 1 else None


def read_description(file: Path) -> Description:
    """Only the keys below are looked at, so a `download` script is mere text."""
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for _, line in read_lines(file))
        document: dict[str, object] = {key.strip().lower(): value.strip() for key, _, value in pairs}
    else:
        document = _read_mapping(file)
    entries: dict[str, list[str]] = {}
    for key, value in document.items():
        # split_name would also take a key such as train_batch.
        if key.isalpha() and (split := split_name(key)) and value:
            paths = value if isinstance(value, list) else [value]
            if not all(isinstance(path, str) for path in paths):
                raise DataError(f"{file}: {key} is {reprlib.repr(value)}. Give folders, or text files of paths.")
            entries.setdefault(split, []).extend(map(str, paths))
    shape = document.get("kpt_shape") or ["0", "0"]
    if not (isinstance(shape, list) and len(shape) == 2 and all(map(_is_a_count, shape))):
        raise DataError(f"{file}: kpt_shape is {reprlib.repr(shape)}. Give two whole numbers, such as [17, 3].")
    prefix = str(document.get("path") or "")
    return Description(file, prefix, entries, _names(document, file), int(shape[0]) * int(shape[1]))


def names_in(folder: Path) -> Names:
    """The class names from a file of them in `folder`. Empty if there is none."""
    files = files_in(folder, *_NAME_FILES)
    for name in _NAME_FILES:
        chosen = [file for file in files if name in (file.name.lower(), file.suffix.lower())]
        found = [names for file in chosen if (names := _read_names(file))]
        if any(names != found[0] for names in found):
            raise DataError(f"{folder} holds {first_few(file.name for file in chosen)}, which differ. Keep one.")
        if found:
            return found[0]
    return {}


def _names(document: dict[str, object], file: Path) -> Names:
    names, count = document.get("names"), document.get("nc")
    if count is not None and not _is_a_count(count):
        raise DataError(f"{file}: nc is {reprlib.repr(count)}. Give the number of classes.")
    if names is None:
        return names_in(file.parent) or {number: str(number) for number in range(int(str(count or 0)))}
    if isinstance(names, str):
        if (path := locate(names, [file.parent])) is None:
            raise DataError(f"{file}: there is no file {names[:200]!r} of names. Correct it, or write names: [a, b].")
        return _read_names(path)
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ())
    found = _numbered(pairs, file)
    if count is not None and int(str(count)) != len(found):
        raise DataError(f"{file}: nc is {count}, but there are {len(found)} names. Correct one of them.")
    return found


def _read_names(file: Path) -> Names:
    if file.suffix.lower() != ".json":
        lines = [line for _, line in read_lines(file)]
        # Lines such as "0 cat" carry their own numbers, unlike "10 euro".
        pairs = {int(match[1]): match[2] for match in map(_NUMBERED_NAME.fullmatch, lines) if match}
        return dict(sorted(pairs.items()) if sorted(pairs) == list(range(len(lines))) else enumerate(lines))
    categories = _read_mapping(file).get("categories")
    if not isinstance(categories, list):
        return {}
    return _numbered([(each.get("id"), each.get("name")) for each in categories if isinstance(each, dict)], file)


def _numbered(pairs: list[tuple[object, object]], file: Path) -> Names:
    for number, name in pairs or [(None, None)]:
        if not (_is_a_count(number) and isinstance(name, str) and name.strip()):
            raise DataError(
                f"{file}: {reprlib.repr(number)}: {reprlib.repr(name)} is not a class number with its name. "
                "Write names: [cat, dog], or names: {0: cat, 1: dog}."
            )
    return dict(sorted((int(str(number)), str(name).strip()) for number, name in pairs))


def _is_a_count(text: object) -> bool:
    return bool(re.fullmatch("[0-9]{1,6}", str(text))) and int(str(text)) <= MAX_CLASSES


def _read_mapping(file: Path) -> dict[str, object]:
    content = first_bytes(file, MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise DataError(f"{file} is past the limit of {MAX_BYTES // 2**20} MiB. Is it the right file?")
    try:
        document = parse_yaml(content, str(file), as_text=True, entries=_MAX_ENTRIES)
    except ConfigError as error:
        raise DataError(str(error)) from error
    pairs = document.items() if isinstance(document, dict) else ()
    return {str(key).lower(): value for key, value in pairs if value not in _NOTHING}
