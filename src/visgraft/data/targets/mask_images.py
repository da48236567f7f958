"""Class maps that are kept as images, one for each photo."""

from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError, first_few
from visgraft.core.sample import UNLABELLED
from visgraft.data.images.decode import turned
from visgraft.data.images.header import Size, stored_shape, turned_size
from visgraft.data.images.images import Images
from visgraft.data.targets.class_maps import ClassMap, ClassMaps, MapSource
from visgraft.data.targets.legend import (
    BINARY,
    NOTHING,
    ClassList,
    Legend,
    Unlabelled,
    make_legend,
    read_colour,
    value_name,
)
from visgraft.data.targets.mask_values import GREY, MAX_VALUES, Seen, decode_mask, examine, halved, runs_of
from visgraft.data.threads import map_samples

# So many masks, with so many different counts of values, all numbered without a gap, are no accident.
_INSTANCE_MASKS, _INSTANCE_COUNTS = 8, 4
_NEARLY_WHITE = 240


class _Scan:
    """Each mask of a split, decoded once. Masks with the same values share one `Seen`; a fault is its message."""

    def __init__(self, photos: Images, masks: Images, *, any_count: bool) -> None:
        self.photos, self.masks, self._any_count = photos, masks, any_count
        self.found: list[Seen | str] = []
        self.digests = np.zeros(len(masks), "V16")
        shared: dict[Seen | str, Seen | str] = {}
        for index, (seen, digest) in enumerate(map_samples(self._examine, range(len(masks)), "Reading masks")):
            self.found.append(shared.setdefault(seen, seen))
            self.digests[index] = digest

    def _examine(self, index: int) -> tuple[Seen | str, bytes]:
        if not self.masks.key(index):
            return f"{self.photos.location(index)} has no mask. Add one, or remove the photo.", bytes(16)
        try:
            self.masks.stamp(index)  # It refuses what is not a plain file, on which a read could wait for ever.
            encoded, location = self.masks.encoded(index), self.masks.location(index)
            seen = examine(decode_mask(encoded, location), location, any_count=self._any_count)
        except DataError as error:
            return str(error), bytes(16)
        return seen, sha256(encoded).digest()[:16]


class _Coding:
    """How the masks of a set are to be read, so that a class is the same number in all of them."""

    def __init__(
        self, seen: Counter[Seen], listed: ClassList | None, known: Sequence[str], reading: str, *, is_told: bool
    ) -> None:
        """With `is_told`, the user has said what is unlabelled, and no two values are taken for one."""

        def count(*kinds: str) -> int:
            return sum(number for each, number in seen.items() if each.kind in kinds and any(each.values))

        others = sum(number for each, number in seen.items() if not (each.halves or set(self._greys(each)) <= {0, 255}))
        self.is_halved = sum(number for each, number in seen.items() if each.blur) > others
        self._is_binary = reading == BINARY
        sound = [each for each in seen if not each.blur]
        pairs = {pair for each in sound if each.colours for pair in zip(each.values, each.colours, strict=True)}
        colours = {colour for each in sound for colour in self._colours(each) if each.kind != "colour"}
        # Programs that shrink files give each its own palette, or none.
        palettes = [each for each in sound if each.colours]
        share_colours = len({colour for _, colour in pairs}) < sum(len(each.colours) for each in palettes)
        is_permuted = len({colour for _, colour in pairs}) == len(dict(pairs))
        is_shuffled = len(pairs) > len(dict(pairs)) and share_colours
        is_shuffled &= is_permuted or all(each.is_trimmed for each in palettes)
        in_palettes, plain = (
            {grey for each in sound if each.kind in kinds for grey in self._greys(each) if grey}
            for kinds in (["palette"], ["grey", "bits"])
        )
        is_shrunk = -1 not in in_palettes and not in_palettes.isdisjoint(plain)
        is_listed = listed is not None and bool(listed.colours) and colours <= listed.colours.keys()
        is_known = bool(known) and all(read_colour(name) is not None for name in known)
        numbered = sum(n for each, n in seen.items() if each.kind == "grey" and any(0 < v < 32 for v in each.values))
        self._by_colour = bool(count("colour") > numbered or is_shuffled or is_shrunk or is_listed or is_known)
        has_colour = count("colour") or any(colour % GREY for colour in colours)
        self.is_colour = self._by_colour and bool(has_colour or is_listed or is_known)
        self.is_colour &= not (self.is_halved or self._is_binary)
        self._bit = 255 if any(255 in each.values or each.blur for each in seen) else 1
        is_open = not (is_told or reading or self._by_colour or self.is_halved)
        self.whitened = _other_whites(seen) if is_open and len(listed.entries if listed else known) <= 2 else set()

    def codes(self, seen: Seen) -> tuple[int, ...] | None:
        """What each value stands for, or None for a mask that is not of the set's kind."""
        if self.is_halved and seen.halves:
            return seen.halves
        if self.is_halved:
            return greys if set(greys := self._greys(seen)) <= {0, 255} else None
        if seen.blur:
            return None
        if self._is_binary:
            return tuple(int(value > 0) for value in seen.values)
        if self._by_colour:
            return self._colours(seen) if self.is_colour else self._greys(seen)
        if seen.kind == "colour":
            return None
        values = [value * self._bit for value in seen.values] if seen.kind == "bits" else seen.values
        return tuple(255 if value in self.whitened else value for value in values)

    @staticmethod
    def _colours(seen: Seen) -> tuple[int, ...]:
        scale = {"colour": 1, "bits": 255 * GREY}.get(seen.kind, GREY)
        return seen.colours or tuple(value * scale for value in seen.values)

    @classmethod
    def _greys(cls, seen: Seen) -> tuple[int, ...]:
        return tuple(-1 if colour % GREY else colour // GREY for colour in cls._colours(seen))


def _other_whites(seen: Counter[Seen]) -> set[int]:
    """What else stands for the object in masks of 0 and 255: 1 in those of another tool, or a few strays near 255.

    Where 255 means unlabelled, it lies in the same masks as the objects do.
    """
    masks = [(set(each.values), count) for each, count in seen.items() if each.kind != "bits"]
    others = set[int]().union(*(values for values, _ in masks)) - {0, 255}
    white, odd = (sum(count for values, count in masks if values & wanted) for wanted in ({255}, others))
    are_apart = others == {1} and not any({1, 255} <= values for values, _ in masks)
    are_strays = all(_NEARLY_WHITE <= value < 255 for value in others) and 2 * odd < white
    return others if white and (are_apart or are_strays) else set()


class MaskImages(MapSource):
    def __init__(self, scan: _Scan, coding: _Coding, legend: Legend, listed: ClassList | None) -> None:
        self._photos, self._masks, self._digests = scan.photos, scan.masks, scan.digests
        self.faults: dict[int, str] = {}
        # The values and their classes, once for all masks that have the same.
        self._tables: list[tuple[NDArray[np.int64], ClassMap, bool]] = [
            (np.zeros(0, np.int64), np.zeros(0, np.int16), False)
        ]
        self._table_of = np.zeros(len(scan.found), np.int32)
        # The height, width and orientation of each photo as it is stored, once its mask has been read.
        self._shapes = np.zeros((len(scan.found), 3), np.int32)
        numbers = {None: UNLABELLED} | {name: number for number, name in enumerate(legend.classes)}
        places: dict[Seen, int] = {}
        for index, seen in enumerate(scan.found):
            if isinstance(seen, str):
                self.faults[index] = seen
            elif (codes := coding.codes(seen)) is None:
                self.faults[index] = seen.blur or (
                    f"the mask {self._masks.location(index)} is not of the same kind as the others, which are "
                    f"{'black and white' if coding.is_halved else 'not in colour'}. Save all in one way."
                )
            elif strays := [value_name(each, is_colour=coding.is_colour) for each in codes if each not in legend.names]:
                self.faults[index] = (
                    f"the mask {self._masks.location(index)} has {first_few(strays)}, which {listed and listed.source} "
                    "does not list. Add that there, or to data.unlabelled."
                )
            else:
                self._table_of[index] = places.setdefault(seen, len(self._tables))
                if self._table_of[index] == len(self._tables):
                    is_halved = coding.is_halved and bool(seen.halves)
                    classes = np.array([numbers[legend.names[code]] for code in codes], np.int16)
                    self._tables.append((np.array(seen.halves if is_halved else seen.values), classes, is_halved))

    def __len__(self) -> int:
        return len(self._table_of)

    def classes(self, index: int) -> ClassMap:
        return self._tables[self._table_of[index]][1]

    def digest(self, index: int) -> bytes:
        return self._digests[index].tobytes()

    def paths(self) -> Iterator[str]:
        return self._masks.paths()

    def read(self, index: int) -> ClassMap:
        if index in self.faults:
            raise DataError(self.faults[index])
        encoded, location = self._masks.encoded(index), self._masks.location(index)
        if sha256(encoded).digest()[:16] != self.digest(index):
            raise DataError(f"the mask {location} has changed since the data was opened. Open it again.")
        known, classes, is_halved = self._tables[self._table_of[index]]
        values = decode_mask(encoded, location).values
        values = turned(halved(values) if is_halved else values, self._turn(index, (values.shape[0], values.shape[1])))
        firsts, lengths = runs_of(values)
        return classes[known.searchsorted(firsts)].repeat(lengths).reshape(values.shape)

    def _turn(self, index: int, size: Size) -> int:
        """The orientation that a mask of this size needs, since it may have been drawn on the photo as stored."""
        if not self._shapes[index].all():
            stored, orientation = stored_shape(self._photos.encoded(index), self._photos.location(index))
            self._shapes[index] = *stored, orientation if 1 <= orientation <= 8 else 1
        height, width, orientation = self._shapes[index].tolist()
        if size == (upright := turned_size((height, width), orientation)):
            return 1
        if size == (height, width):
            return int(orientation)
        raise DataError(
            f"the mask {self._masks.location(index)} is {size[1]} x {size[0]} pixels, and its photo "
            f"{self._photos.location(index)} is {upright[1]} x {upright[0]}. Give both one size; resize a mask only by "
            "nearest neighbour."
        )


def read_masks(
    splits: Sequence[tuple[Images, Images]], listed: ClassList | None, known: Sequence[str], unlabelled: Unlabelled,
    reading: str = "",
) -> tuple[list[ClassMaps], list[str]]:  # fmt: skip
    """The maps of each split's (photos, masks), with one list of classes, and notes.

    A mask whose key is empty is missing. That and any other fault of one mask is raised when its map is read.
    """
    scans = [_Scan(photos, masks, any_count=reading == BINARY) for photos, masks in splits]
    seen = Counter(each for scan in scans for each in scan.found if isinstance(each, Seen))
    listed = None if reading == BINARY else listed
    coding = _Coding(seen, listed, known, reading, is_told=unlabelled is not None)
    source = splits[0][0].source if splits else ""
    codes = {each: found for each in seen if (found := coding.codes(each)) is not None}
    values = set[int]().union(*codes.values())
    if not (listed or reading or known):
        _require_classes(source, values, [found for each, found in codes.items() for _ in range(seen[each])])
    legend = make_legend(values, listed, known, unlabelled, source, is_colour=coding.is_colour)
    sources = [MaskImages(scan, coding, legend, listed) for scan in scans]
    faults = [fault for each in sources for fault in each.faults.values()]
    total = sum(map(len, sources))
    if faults and len(faults) == total:
        raise DataError(f"none of the {total} masks of {source} can be used. For one, {faults[0]}")
    notes = [f"{source}: {len(faults)} of {total} photos have no usable mask. For one, {faults[0]}"] if faults else []
    if coding.whitened:
        notes.append(
            f"{source}: the masks have {first_few(sorted(coding.whitened))} for the object as well as 255, so all are "
            f"read as 255. If 255 means unlabelled, set data.unlabelled=255; if each is a class, {NOTHING}."
        )
    return [ClassMaps.of(each, legend.classes) for each in sources], notes + legend.notes


def _require_classes(source: str, values: set[int], masks: Sequence[tuple[int, ...]]) -> None:
    """Raise where the values seem to tell objects apart, and not classes."""
    objects = [sorted(set(each) - {0, 255}) for each in masks]
    counts = [len(each) for each in objects if each]
    are_counted = all(each[-1] - (each[-1] > 255) == len(each) for each in objects if each)
    is_varied = len(counts) >= _INSTANCE_MASKS and len(set(counts)) >= _INSTANCE_COUNTS
    if (are_counted and is_varied) or len(values) > MAX_VALUES:
        sign = "each counts from 1 without a gap" if are_counted else f"they have {len(values):,} different values"
        raise DataError(
            f"the masks of {source} seem to number objects, and not classes: {sign}. Pass --format masks:binary to "
            "take all objects for one class, or --format masks:classes if the values are classes. For shards, write "
            "their format's name before the colon."
        )
