"""Packing any dataset into TSV files that open with the same samples, classes and splits."""

import io
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pybase64
from PIL import Image

from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError
from visgraft.core.files import PathLike, expanded, write_json, write_text
from visgraft.core.pixel_rules import DEFAULT_RULES
from visgraft.core.sample import Sample
from visgraft.data.dataset import Dataset
from visgraft.data.formats.format import ColumnOption
from visgraft.data.formats.table import read_splits, require_columns_used
from visgraft.data.formats.tsv.layout import FORMAT_KEY, PIXELS_KEY, TASK_KEY
from visgraft.data.formats.tsv.lineidx import index_paths
from visgraft.data.formats.tsv.maps import MAP_KEY, cell_digest, map_cell
from visgraft.data.formats.tsv.pack_folder import replacing_pack
from visgraft.data.formats.tsv.write import write_tsv
from visgraft.data.images.decode import decode_stored, turn_upright
from visgraft.data.images.pixels import encode_png
from visgraft.data.images.shrink import shrunk_unsettled
from visgraft.data.originals import SUFFIX, write_originals
from visgraft.data.pack.cells import IMAGE_CELLS, Objects, box_cell, listed_classes
from visgraft.data.pack.extras import ExtrasPacker, annotation_of, has_own_samples
from visgraft.data.screening import image_digest
from visgraft.data.targets.boxes import upright_annotation
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.threads import map_samples

_NAME_WITHOUT_SPLIT = "data"
_SUFFIXES = {"img": ".tsv", "label": ".label.tsv", "hw": ".hw.tsv"}


def pack_dataset(
    data: Any,
    out: PathLike,
    *,
    shards: int = 1,
    max_side: int | None = None,
    quality: int = 90,
    task: str | None = None,
    overwrite: bool = False,
    **columns: ColumnOption,
) -> dict[Path, int]:
    """Write each split of `data` into the folder `out`. Return the path of each split's YAML, with its sample count.

    Every image is decoded once, so a damaged one stops the packing and leaves `out` as it was.

    Args:
        data: Anything that `open_dataset` takes.
        out: The folder. An earlier pack in it is replaced; other files are left alone.
        shards: Spread each split over this many files, or over one a sample if it has fewer.
        max_side: Shrink images with a longer side, and their boxes or masks. All others keep their bytes.
        quality: The JPEG quality of the images that are shrunk.
        task: As for `open_dataset`. The pack remembers it.
        overwrite: Also replace files that no pack wrote, that were changed since, or that `data` is read from.
        **columns: The names of a label table's columns, as for `open_dataset`.
    """
    for option, value in (("shards", shards), ("max_side", max_side)):
        if value is not None and value < 1:
            raise ConfigError(f"{option} is {value}. Give 1 or more.")
    if not 1 <= quality <= 100:
        raise ConfigError(f"quality is {quality}. Give a number from 1 to 100.")
    splits = read_splits(data, task, (), **columns)
    require_columns_used(columns, splits.values())
    for note in dict.fromkeys(note for dataset in splits.values() for note in dataset.notes):
        log.warning("%s", note)
    if "val" not in splits and (column := next(iter(splits.values())).groups):
        log.warning(
            "a pack has no columns, so the part that is held out of it will not heed %r. Pack data that has a "
            "validation split.", column.name,
        )  # fmt: skip
    packers = [_SplitPacker(split or _NAME_WITHOUT_SPLIT, splits[split], shards, max_side, quality) for split in splits]
    names = [name for packer in packers for name in packer.file_names()]
    inputs = (path for dataset in splits.values() for path in dataset.paths())
    with replacing_pack(expanded(out), names, inputs, overwrite) as folder:
        for packer in packers:
            packer.write(folder)
            packer.extras.warn(packer.dataset.source)
    return {Path(out) / f"{packer.name}.yaml": len(packer.dataset) for packer in packers}


@dataclass(frozen=True)
class _Packed:
    key: str
    base64: tuple[bytes, ...]  # The image, after its map if it has one.
    label: str
    size: str


class _SplitPacker:
    def __init__(self, name: str, dataset: Dataset, shards: int, max_side: int | None, quality: int) -> None:
        self.name, self.dataset, self._max_side, self._quality = name, dataset, max_side, quality
        self._has_boxes = dataset.annotation(0) is not None
        self._maps = dataset.truth if isinstance(dataset.truth, ClassMaps) else None
        if not (dataset.truth is None or self._has_boxes or self._maps or type(dataset.truth) in IMAGE_CELLS):
            raise DataError(f"cannot pack {dataset.source}: a pack cannot hold the targets of the task {dataset.task}.")
        self._cell = IMAGE_CELLS.get(type(dataset.truth))
        self._version = self._cell.version if self._cell else 2 if self._maps else 1
        self.extras = ExtrasPacker()
        self._keeps_originals = bool(max_side)
        self._originals = np.zeros(len(dataset), np.uint64)
        self._has_own_samples = has_own_samples(dataset)
        described = self._has_own_samples or getattr(dataset, "captions", None) or dataset[0].text or dataset[0].extras
        labelled = dataset.truth is not None or described
        self._kinds = ["img", "label", "hw"] if labelled else ["img", "hw"]
        count = min(shards, len(dataset))
        bounds = [len(dataset) * shard // count for shard in range(count + 1)]
        stems = [name] if count == 1 else [f"{name}.{shard:05}" for shard in range(count)]
        self._shards = dict(zip(stems, (range(*pair) for pair in pairwise(bounds)), strict=True))
        self._composite = count > 1
        self._files = {
            kind: f"{name}.{kind}.shards.txt" if self._composite else name + _SUFFIXES[kind] for kind in self._kinds
        }
        if self._composite:
            self._files["linelist"] = f"{name}.linelist.tsv"
        if dataset.classes:
            fits_lines = all(text and text.isprintable() and text == text.strip() for text in dataset.classes)
            self._files["labelmap"] = f"{name}.labelmap.{'tsv' if fits_lines else 'json'}"

    def file_names(self) -> list[str]:
        tables = [stem + _SUFFIXES[kind] for stem in self._shards for kind in self._kinds]
        indexes = [index for table in tables for index in index_paths(table)]
        originals = [self.name + SUFFIX] if self._keeps_originals else []
        return list(dict.fromkeys([*tables, *indexes, *self._files.values(), *originals, f"{self.name}.yaml"]))

    def write(self, folder: Path) -> None:
        with closing(map_samples(self._pack, range(len(self.dataset)), f"packing {self.name}")) as samples:
            for stem, indices in self._shards.items():
                self._write_shard(folder, stem, islice(samples, len(indices)))
        if self._keeps_originals:
            write_originals(folder / (self.name + SUFFIX), self.dataset.key_list(), self._originals)
        if self._composite:
            for kind in self._kinds:
                write_text(folder / self._files[kind], "".join(f"{stem}{_SUFFIXES[kind]}\n" for stem in self._shards))
            pairs = ((shard, row) for shard, rows in enumerate(self._shards.values()) for row in range(len(rows)))
            write_text(folder / self._files["linelist"], "".join(f"{shard}\t{row}\n" for shard, row in pairs))
        if (labelmap := self._files.get("labelmap", "")).endswith(".json"):
            write_json(folder / labelmap, {"label_to_idx": {name: n for n, name in enumerate(self.dataset.classes, 1)}})
        elif labelmap:
            write_text(folder / labelmap, "".join(f"{name}\n" for name in self.dataset.classes))
        task = {TASK_KEY: self.dataset.task} if self._version > 1 else {}
        # Images from memory have had the rules applied, and shrunk ones have lost their extremes.
        rules = self.dataset.pixel_rules
        pixels = {} if rules == DEFAULT_RULES else {FORMAT_KEY: 2, PIXELS_KEY: json.dumps(asdict(rules))}
        entries = {FORMAT_KEY: self._version, **task, **pixels, **self._files} | (
            {"composite": "true"} if self._composite else {}
        )
        write_text(folder / f"{self.name}.yaml", "".join(f"{key}: {value}\n" for key, value in entries.items()))

    def _write_shard(self, folder: Path, stem: str, samples: Iterator[_Packed]) -> None:
        small: list[_Packed] = []

        def image_rows() -> Iterator[tuple[str | bytes, ...]]:
            for sample in samples:
                small.append(replace(sample, base64=()))
                yield sample.key, *sample.base64

        write_tsv(image_rows(), folder / (stem + _SUFFIXES["img"]))
        write_tsv(((sample.key, sample.size) for sample in small), folder / (stem + _SUFFIXES["hw"]))
        if "label" in self._kinds:
            write_tsv(((sample.key, sample.label) for sample in small), folder / (stem + _SUFFIXES["label"]))

    def _pack(self, index: int) -> _Packed:
        dataset = self.dataset
        key, location = dataset.key(index), dataset.location(index)
        # A user's dataset may have a random transform, so its pixels and boxes must come from one reading.
        own = dataset[index] if self._has_own_samples else None
        encoded = dataset.encoded(index) if own is None else encode_png(own.image)
        if key != key.strip() or any(mark in "\t\n\r" or "\ud800" <= mark <= "\udfff" for mark in key):
            raise DataError(
                f"cannot pack {location!r}: a TSV key cannot hold a tab, a line break, bytes that are not UTF-8, "
                "or a space at either end. Rename the file."
            )
        if self._keeps_originals:
            self._originals[index] = image_digest(encoded)
        stored, orientation = decode_stored(encoded, location, rules=dataset.pixel_rules)
        stored_size = (stored.shape[0], stored.shape[1])
        size = stored_size[::-1] if 5 <= orientation <= 8 else stored_size
        if self._has_boxes:
            boxes = annotation_of(own) if own else upright_annotation(dataset, index, stored_size, orientation)
            sample, further = None, self.extras.fields(boxes.extras, boxes.box_extras, own and own.masks)
        else:
            boxes, sample = None, own or dataset.sample(index, turn_upright(stored, orientation))
            further = self.extras.fields(sample.extras, {}, sample.masks)
        if self._max_side is not None and max(size) > self._max_side:
            height, width = (max(round(side * self._max_side / max(size)), 1) for side in size)
            # A model with other pixel rules must still be able to apply them.
            if (small := shrunk_unsettled(encoded, orientation, (height, width))) is None:
                upright = Image.fromarray(turn_upright(stored, orientation))
                shrunk = upright.resize((width, height), Image.Resampling.LANCZOS)
                shrunk.save(buffer := io.BytesIO(), "JPEG", quality=self._quality)
                small = buffer.getvalue()
            encoded = small
            if boxes is not None:
                scale = np.array([width / size[1], height / size[0]] * 2)
                boxes = replace(
                    boxes, boxes=(boxes.boxes * scale).astype(np.float32), areas=boxes.areas * scale[:2].prod()
                )
            size = (height, width)
        cells, objects = [pybase64.b64encode(encoded)], self._cell.objects(dataset.truth, index) if self._cell else []
        if self._maps and sample and sample.class_map is not None:
            listed = listed_classes(sample.class_map, () if own else self._maps.shown(index))
            cells.insert(0, map_cell(sample.class_map, listed, size))
            objects = [{"class": dataset.classes[number]} for number in listed]
            further[MAP_KEY] = cell_digest(cells[0])
        label = _with_caption(objects, sample) if boxes is None else box_cell(boxes, size, dataset.classes)
        if further:
            label = (label if isinstance(label, dict) else {"objects": label}) | further
        hw = [{"height": size[0], "width": size[1]}]
        return _Packed(key, tuple(cells), json.dumps(label), json.dumps(hw))


def _with_caption(objects: Objects, sample: Sample | None) -> Objects:
    if sample is None or sample.text is None:
        return objects
    return [{**(objects[0] if objects else {}), "caption": sample.text}, *objects[1:]]
