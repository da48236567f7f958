"""WebDataset: a tar in which the members that share a name up to its first dot are one sample."""

import io
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.archives.members import Member, archive_kind, list_members
from visgraft.data.archives.ranges import FileRanges
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.shards.columns import is_label_name, is_mask_name
from visgraft.data.formats.shards.shard import Shard
from visgraft.data.images.decode import MAX_FILE_BYTES
from visgraft.data.images.listing import IMAGE_SUFFIXES, is_litter

MAX_LABEL_BYTES = 16 * 2**20

_LABEL_SUFFIXES = (".cls", ".txt", ".text", ".json")
_SAMPLES_TRIED, _MEMBERS_TRIED = 200, 1000
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_YOLO_ROW = re.compile(r"\d+(\.0)?([ \t,]+[-+.\deE]+){4}")

# A sample's members by their field, which is the rest of their names.
_Sample = dict[str, Member]


class TarShard(Shard):
    """A key is the name of the image's member. Each text field is a column, and so is each key of a JSON object."""

    def __init__(self, path: Path, options: DataOptions, members: list[Member] | None = None) -> None:
        super().__init__(path)
        samples = _samples(_members(self.ranges) if members is None else members)
        chosen = [(sample, field) for sample in samples if (field := self._image_field(sample, options.path_column))]
        self.set_keys([sample[field].name for sample, field in chosen])
        self._images = _spans(sample[field] for sample, field in chosen)
        fields = dict.fromkeys(other for sample, field in chosen for other in sample if other != field)
        self.other_images = [field for field in fields if _is_image(field)]
        self._others = {
            field: _spans(sample.get(field) for sample, _ in chosen) for field in self.other_images[:_SAMPLES_TRIED]
        }
        labels = [field for field in fields if f".{field}".endswith(_LABEL_SUFFIXES)]
        self._labels = {field: _spans(sample.get(field) for sample, _ in chosen) for field in labels[:_SAMPLES_TRIED]}
        orphans = [
            next(iter(sample.values())).name
            for sample in samples
            if sample.keys() & self._labels.keys() and not any(map(_is_image, sample))
        ]
        if orphans:
            self.notes = [f"{path}: left out labels that have no image: {first_few(orphans)}."]
        # Where each column's cells are: the field, and the keys that lead to them in its JSON.
        self._places: dict[str, tuple[str, tuple[str, ...]]] = {}
        for field in self._labels:
            for index in range(0, len(self), len(self) // _SAMPLES_TRIED + 1):
                for keys in _leaves(self._content(field, index), ()):
                    own = [] if keys and field == "json" else [field]
                    self._places.setdefault(".".join([*own, *keys]), (field, keys))
        self.columns = dict.fromkeys(self._places)

    def location(self, index: int) -> str:
        return f"{self.path}/{self.key(index)}"

    def encoded(self, index: int) -> bytes:
        return self._read_image(self._images, index)

    def other_image(self, name: str, index: int) -> bytes | None:
        return (self._read_image(self._others[name], index) or None) if name in self._others else None

    def _read_image(self, spans: "array[int]", index: int) -> bytes:
        offset, size = spans[2 * index : 2 * index + 2]
        if size > MAX_FILE_BYTES:
            raise DataError(f"{self.location(index)} is larger than 1 GiB, the limit for an image. Downsize it.")
        return self.ranges.read(offset, size)

    def cells(self, column: str, limit: int | None = None) -> list[object]:
        # The samples that were tried for `columns` may all have lacked it.
        guess = (column, ()) if column in self._labels else ("json", tuple(column.split(".")))
        field, keys = self._places.get(column, guess)
        if field not in self._labels:
            return [None] * len(range(len(self))[:limit])
        return [_pluck(self._content(field, index), keys) for index in range(len(self))[:limit]]

    def _content(self, field: str, index: int) -> object:
        offset, size = self._labels[field][2 * index : 2 * index + 2]
        try:
            if size > MAX_LABEL_BYTES:
                raise ValueError("it is past the limit of 16 MiB")
            if not (text := self.ranges.read(offset, size).decode("utf-8-sig").strip()):
                return None
            if field.endswith("json"):
                return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(f"cannot read the .{field} of {self.location(index)}: {error}. Correct it.") from error
        return int(text) if field.endswith("cls") and _WHOLE_NUMBER.fullmatch(text) else text

    def _image_field(self, sample: _Sample, named: str | None) -> str | None:
        fields = [field for field in sample if _is_image(field)]
        # "jpg" beside "mask.png" is the photo.
        chosen = [field for field in fields if (field == named.lower().lstrip(".") if named else "." not in field)]
        if len(chosen) == 1 or len(fields) < (1 if named else 2):
            return next(iter(chosen or fields), None)
        raise DataError(
            f"{self.path}/{sample[fields[0]].name} is a sample whose images are {first_few(map(repr, fields))}. "
            "Choose one of those with the path_column option."
        )


def holds_samples(path: Path, options: DataOptions) -> bool:
    """Whether a tar starts as a shard does, and not as a packed folder that has files beside its images."""
    members = _members(FileRanges(path), _MEMBERS_TRIED)
    images = [member.name for member in members if member.name.lower().endswith(IMAGE_SUFFIXES)]
    # After `tar -cf`, an image and its label may lie far apart.
    if 4 * sum(member.name.lower().endswith(".cls") for member in members) > len(images):
        return True
    is_flat = len({name.rpartition("/")[0] for name in images}) == 1
    try:
        shard = TarShard(path, options, members)
        if any("." in field and is_mask_name(field) for field in shard.other_images):
            return True
        for column in sorted(shard.columns, key=lambda column: column != "txt"):
            cells = [cell for cell in shard.cells(column, _SAMPLES_TRIED) if cell is not None]
            if column == "txt" and any(_YOLO_ROW.match(str(cell)[:200]) for cell in cells):
                return False
            is_common = 2 * len(cells) > min(len(shard), _SAMPLES_TRIED)
            if is_common and (is_flat or options.label_column or is_label_name(column)):
                return True
    except DataError:  # Opening it tells the fault.
        return is_flat and 2 * sum(member.name.lower().endswith(_LABEL_SUFFIXES) for member in members) > len(images)
    return False


def _members(ranges: FileRanges, limit: int | None = None) -> list[Member]:
    with io.BufferedReader(ranges.as_file(), 2**13) as file:
        if archive_kind(file, str(ranges.path)) != "tar":
            raise DataError(f"{ranges.path} is no tar file. Download or pack it again.")
        return list(islice(list_members(file, "tar", str(ranges.path)), limit))


def _samples(members: Iterable[Member]) -> list[_Sample]:
    """The members of a sample need not be neighbours, as they are not after `tar -cf`."""
    files = [each for each in members if each.name[-1] != "/" and not any(map(is_litter, each.name.split("/")))]
    # "a.v2.jpg" and "a.v2.cls" belong together, though the format would make them fields of "a".
    images = {each.name.rpartition(".")[0] for each in files if each.name.lower().endswith(IMAGE_SUFFIXES)}
    paired = images & {each.name.rpartition(".")[0] for each in files if each.name.endswith(_LABEL_SUFFIXES)}
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}
    for member in files:
        name = member.name
        dot = name.rfind(".") if name.rpartition(".")[0] in paired else name.find(".", name.rfind("/") + 1)
        if dot < 0:
            continue
        key, field = name[:dot], name[dot + 1 :].lower()
        if key not in latest or field in latest[key]:
            samples.append({})
            latest[key] = samples[-1]
        latest[key][field] = member
    return samples


def _is_image(field: str) -> bool:
    return f".{field}".endswith(IMAGE_SUFFIXES)


def _spans(members: Iterable[Member | None]) -> "array[int]":
    return array("q", (number for each in members for number in ((each.offset, each.size) if each else (0, 0))))


def _leaves(content: object, keys: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(content, dict) and len(keys) < 3:
        for key, inner in islice(content.items(), _MEMBERS_TRIED):
            yield from _leaves(inner, (*keys, key))
    elif isinstance(content, list) and content and isinstance(content[0], dict):
        yield from _leaves(content[0], keys)
    elif keys or content is not None:
        yield keys


def _pluck(content: object, keys: tuple[str, ...]) -> object:
    if not keys:
        return content
    if isinstance(content, list):
        return [_pluck(each if isinstance(each, dict) else None, keys) for each in content]
    return _pluck(content.get(keys[0]), keys[1:]) if isinstance(content, dict) else None
