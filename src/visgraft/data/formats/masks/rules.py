"""How the path of a mask differs from that of its photo. One pair shows it, and it then finds all others."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple, Self

from visgraft.data.formats.delimited.names import is_plain_folder
from visgraft.data.formats.tree import split_word
from visgraft.data.images.listing import IMAGE_SUFFIXES
from visgraft.data.splits import split_name

WORD = re.compile(r"[^\W\d_]+|\d+")
_OF_MASKS = re.compile(
    r".*(mask|label|annot|segm|truth|trimap|manual).*|gt(s|fine|coarse)?|segs?|segmaps?|anns?|annos?|lbls?|targets?|l"
)
_OF_PHOTOS = re.compile(r".*(image|img|photo).*|rgb|originals?|raw|inputs?|sat|scans?|dir|src|source")
_LOSSY_ENDINGS = ("jpg", "jpeg", "webp")

Words = tuple[str, ...]


def says_mask(word: str) -> bool:
    return _OF_MASKS.fullmatch(word) is not None


def says_photo(word: str) -> bool:
    return not says_mask(word) and (is_plain_folder(word) or _OF_PHOTOS.fullmatch(word) is not None)


class Name(NamedTuple):
    """A path in lower-case words, apart from those of its splits. `stem` is as in " ^ cat 12 mask $ "."""

    splits: frozenset[str]
    folder: Words
    stem: str
    ending: str

    @classmethod
    def of(cls, key: str) -> Self:
        folder, _, file = key.rpartition("/")
        (splits, words), (stem, dot, ending) = _folder_words(folder), file.lower().rpartition(".")
        stem = stem if dot else ending
        stem = stem.rpartition(".")[0] if stem.endswith(IMAGE_SUFFIXES) else stem  # As in 1.jpg.png.
        kept = (word for word in WORD.findall(stem) if not splits or split_name(word) not in splits)
        return cls(splits, words, " ".join(["", "^", *kept, "$", ""]), ending)


@lru_cache(maxsize=1024)
def _folder_words(folder: str) -> tuple[frozenset[str], Words]:
    found = [(name, split_word(name)) for name in folder.split("/")]
    rest = " ".join(word.rest if word else name for name, word in found)
    return frozenset(word.split for _, word in found if word), tuple(WORD.findall(rest.lower()))


class Side(NamedTuple):
    """What only the photos, or only the masks, have in their paths.

    Attributes:
        folder: Words of the folders, each with how often it is there.
        runs: Pieces of the stem. One at an end has that end's sign.
    """

    folder: frozenset[tuple[str, int]]
    runs: Words

    @property
    def words(self) -> set[str]:
        return {word for word, _ in self.folder}.union(*map(WORD.findall, self.runs))

    def is_in(self, folder: Words) -> bool:
        return all(folder.count(word) >= count for word, count in self.folder)

    def core(self, stem: str) -> str | None:
        """The stem without the runs, or None if it lacks one."""
        for run in self.runs:
            if run not in stem:
                return None
            stem = stem.replace(run, " ^" * ("^" in run) + " $" * ("$" in run) + " ", 1)
        return stem


class Rule(NamedTuple):
    """`ending` is that of the masks, where no word marks them."""

    photo: Side
    mask: Side
    ending: str

    @classmethod
    def between(cls, photo: Name, mask: Name) -> Self:
        stems = photo.stem.split(), mask.stem.split()
        changes = SequenceMatcher(None, stems[0][1:-1], stems[1][1:-1], autojunk=False).get_opcodes()
        sides = []
        for side, (own, other) in enumerate(((photo, mask), (mask, photo))):
            counts, stem = Counter(own.folder), stems[side]
            spans = [(c, d) if side else (a, b) for kind, a, b, c, d in changes if kind != "equal"]
            runs = (stem[a + (a > 0) : b + 1 + (b == len(stem) - 2)] for a, b in spans if a < b)
            folder = frozenset((word, counts[word]) for word in counts - Counter(other.folder))
            sides.append(Side(folder, tuple(f" {' '.join(run)} " for run in runs)))
        return cls(sides[0], sides[1], "" if sides[1].words else mask.ending)

    @property
    def is_named(self) -> bool:
        """Whether the names speak of masks."""
        return any(map(says_mask, self.mask.words))

    @property
    def is_spelt_out(self) -> bool:
        """Whether the other names speak of photos too, or of nothing. Those of classes, such as no_mask, do not."""
        is_of_photos = not self.photo.words or any(map(says_photo, self.photo.words))
        return self.is_named and self.mask.words != {"l"} and is_of_photos

    def is_mask(self, name: Name) -> bool:
        if self.ending:
            is_marked = self.photo.words and self.photo.is_in(name.folder) and self.photo.core(name.stem)
            return name.ending == self.ending and not is_marked
        return self.mask.is_in(name.folder) and self.mask.core(name.stem) is not None

    def pairs(self, names: Mapping[str, Name]) -> dict[str, str]:
        """The mask of each photo that has one."""
        marks = {word for word, _ in self.photo.folder | self.mask.folder}
        needed = {word for word, _ in self.photo.folder if says_photo(word)}
        masks: dict[tuple[object, ...], list[str]] = defaultdict(list)
        photos: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for key, name in names.items():
            side, found = (self.mask, masks) if self.is_mask(name) else (self.photo, photos)
            if (core := side.core(name.stem)) and (found is masks or needed.issubset(name.folder)):
                found[core,].append(key)
                if side.is_in(name.folder):
                    found[core, name.splits, *(word for word in name.folder if word not in marks)].append(key)
        pairs: dict[str, str] = {}
        for place in photos.keys() & masks.keys():
            if len(place) > 1:
                pairs |= _nearest(photos[place], masks[place])
            elif len(photos[place]) == len(masks[place]) == 1:  # One side may lack the other's splits or subfolders.
                photo, mask = names[photos[place][0]], names[masks[place][0]]
                first, second = ({*each.splits, *each.folder} - marks for each in (photo, mask))
                if first <= second or second <= first:
                    pairs[photos[place][0]] = masks[place][0]
        return pairs


def _nearest(photos: Iterable[str], masks: Iterable[str]) -> dict[str, str]:
    """Names that differ only in letter case, signs or ending have the same words."""
    left, pairs = sorted(masks, key=lambda mask: mask.lower().endswith(_LOSSY_ENDINGS)), {}
    for is_literal in (True, False):
        for photo in (photo for photo in photos if photo not in pairs):
            stem = photo.rpartition("/")[2].rpartition(".")[0] * is_literal
            if mask := next((mask for mask in left if stem in mask.rpartition("/")[2]), None):
                pairs[photo] = mask
                left.remove(mask)
    return pairs
