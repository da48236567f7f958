"""Finding out whether a folder has photos with masks, and which mask is whose."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from visgraft.core.errors import DataError
from visgraft.data.formats.masks.looks import Look, is_mask_of, look_at
from visgraft.data.formats.masks.rules import WORD, Name, Rule, says_mask, says_photo
from visgraft.data.splits import split_name

_PROBES, _FEW, _CANDIDATES, _PARTNERS, _LOOKED_AT, _ROUNDS = 12, 24, 200, 8, 3, 6
# Kinds of mask that come beside the one to learn from, and those that a known data set means for that.
_SECOND_CHOICE = re.compile(r"inst|object|panoptic|vis|overlay|preview|pred|colou?r|rgb|depth|edge|bound|contour")
_FIRST_CHOICES = ({"labeltrainids"}, {"st", "manual"}, {"segmentationclass"})


class Example(NamedTuple):
    """`is_sure` if the names or the pixels leave no doubt that this is no pair of images in two classes."""

    photo: str
    mask: str
    is_sure: bool


class Pairing(NamedTuple):
    rule: Rule
    masks: dict[str, str]

    @property
    def example(self) -> tuple[str, str]:
        return min(self.masks.items())


def find_examples(root: Path, keys: Sequence[str], *, are_expected: bool) -> dict[Rule, Example]:
    """The rules that a few probes show. Only like-named images are read.

    Unless masks `are_expected`, about half of the probes must be in pairs.
    """
    look = cache(partial(look_at, root))
    probes = list(keys[:: len(keys) // _PROBES + 1])
    if are_expected:  # They may be few among the photos.
        named = [key for key in keys if any(map(says_mask, WORD.findall(key.lower())))]
        probes += named[:: len(named) // _PROBES + 1]
    found = [list(_examples(probe, keys, look)) for probe in probes]
    examples = dict(sorted((each for some in found for each in some), key=lambda each: each[1].is_sure))
    if are_expected:
        return examples
    masks = {example.mask for some in found for _, example in some}
    show_something = sum((seen := look(mask)) is not None and seen.values > 1 for mask in masks) > 1
    is_common = sum(map(bool, found)) >= 0.4 * len(probes)
    return examples if is_common and (show_something or any(rule.is_spelt_out for rule in examples)) else {}


def _examples(probe: str, keys: Sequence[str], look: Callable[[str], Look | None]) -> Iterator[tuple[Rule, Example]]:
    for rank, other in enumerate(_partners(probe, keys)):
        for photo, mask in ((probe, other), (other, probe)):
            rule = Rule.between(Name.of(photo), Name.of(mask))
            if rule.is_spelt_out:
                first, second = look(photo), look(mask)
                # Two photos of different shapes are what two classes have.
                if not (first and second) or second.is_plain or first.sides == second.sides:
                    yield rule, Example(photo, mask, is_sure=True)
            elif (rule.is_named or rank < _LOOKED_AT) and is_mask_of(first := look(photo), second := look(mask)):
                assert first and second
                is_clear = second.is_exact and not first.is_plain and first.sides == second.sides
                yield rule, Example(photo, mask, rule.is_named or is_clear)


def _partners(probe: str, keys: Sequence[str]) -> list[str]:
    """The images that are named most like `probe`."""
    *folders, stem = (WORD.findall(part) for part in (probe.rpartition(".")[0] or probe).split("/"))
    needles = [
        word
        for words in (stem, *reversed(folders))
        for word in sorted(words, key=lambda word: (not word.isdigit(), -len(word)))
        if not (says_mask(word.lower()) or says_photo(word.lower()) or split_name(word))
    ]
    found = keys
    for number, needle in enumerate(needles):
        whole = re.compile(rf"(?<!\d){needle}(?!\d)" if needle.isdigit() else needle)
        # The folder may be of any size, so the cheap test goes first.
        fewer = [key for key in found if needle in key and key != probe and whole.search(key)]
        found = fewer if fewer or (number == 0 and len(needle) > 1) else found
        if len(found) <= _FEW and found is not keys:
            break
    own = Name.of(probe)

    def distance(key: str) -> tuple[int, bool, int]:
        name = Name.of(key)
        words = set(name.stem.split()) ^ set(own.stem.split())
        others = words | (set(name.folder) ^ set(own.folder))
        return sum(map(str.isdigit, words)) - 2 * any(map(says_mask, others)), name.splits != own.splits, len(others)

    return sorted((key for key in found[:_CANDIDATES] if key != probe), key=distance)[:_PARTNERS]


def pair_up(root: Path, names: Mapping[str, Name], examples: Mapping[Rule, Example], wanted: str) -> list[Pairing]:
    """The pairs under each rule that is needed, since splits may be named in different ways.

    Where there is a choice, `wanted` is a piece of the paths to take.
    """
    chosen: list[Pairing] = []
    tried: set[Rule] = set()
    rest = list(names)
    for _ in range(_ROUNDS):
        found = [Pairing(rule, masks) for rule in examples if rule not in tried and (masks := rule.pairs(names))]
        tried.update(examples)
        if chosen:
            # Photos that lack a mask must not get one of another kind, or one whose name is merely alike.
            photos = {photo for each in chosen for photo in each.masks}
            homes = {mask.rpartition("/")[0] for each in chosen for mask in each.masks.values()}
            found = [
                each
                for each in found
                if photos.isdisjoint(each.masks) and each.rule.is_named and _rank(each) >= _rank(chosen[0])
                if homes.isdisjoint(mask.rpartition("/")[0] for mask in each.masks.values())
            ]
        found = [each for each in found if any(wanted.lower() in key.lower() for key in each.example)]
        if not found:
            break
        chosen.append(best := _choose(root, found))
        tried -= {each.rule for each in found if each is not best}
        used = {*best.masks, *best.masks.values()}
        rest = [key for key in rest if key not in used]
        examples = find_examples(root, rest, are_expected=True) if len(rest) > 1 else {}
    return chosen


def _choose(root: Path, found: list[Pairing]) -> Pairing:
    every_mask = {mask for each in found for mask in each.masks.values()}
    found = [each for each in found if not _mostly(each.masks, every_mask)] or found
    found.sort(key=lambda each: -len(each.masks))
    largest, rivals = found[0], [found[0]]
    for each in found[1:]:
        # A rule that came from two names that are merely alike has the photos and the masks of the true one.
        is_new = not any(_mostly(each.masks, old.masks) and _share_masks(each, old) for old in rivals)
        competes = _mostly(each.masks, largest.masks) or _share_masks(each, largest)
        if is_new and competes and 5 * len(each.masks) >= len(largest.masks):
            rivals.append(each)
    best = [each for each in rivals if _rank(each) == max(map(_rank, rivals))]
    if len(best) > 1:
        ways = "".join(f"\n  --format masks:{_mark(each, best)}: {' with '.join(each.example)}" for each in best)
        raise DataError(
            f"the photos and masks of {root} can be paired in {len(best)} ways. If each kind of mask shows one class, "
            f"merge them into one mask for each photo. Else choose (`format=` in Python):{ways}"
        )
    return best[0]


def _mostly(keys: Mapping[str, str], others: Mapping[str, str] | set[str]) -> bool:
    return 2 * sum(key in others for key in keys) > len(keys)


def _share_masks(first: Pairing, second: Pairing) -> bool:
    return _mostly(dict.fromkeys(first.masks.values(), ""), set(second.masks.values()))


def _rank(pairing: Pairing) -> tuple[bool, ...]:
    photo, mask = pairing.rule.photo.words, pairing.rule.mask.words
    is_second = any(map(_SECOND_CHOICE.search, mask))
    return not is_second, pairing.rule.is_named, any(map(mask.issuperset, _FIRST_CHOICES)), all(map(says_photo, photo))


def _mark(pairing: Pairing, rivals: Sequence[Pairing]) -> str:
    """A piece of its paths that those of the others lack."""
    others = " ".join(key for each in rivals if each is not pairing for key in each.example).lower()
    photo, mask = pairing.example
    endings = (mask[found.start() :] for found in reversed(list(re.finditer(r"[\W_]", mask))))
    folders = [f"{name}/" for key in (mask, photo) for name in key.split("/")[:-1]]
    pieces = [*folders, *WORD.findall(f"{mask} {photo}"), *endings]
    return next((piece for piece in pieces if piece.lower() not in others), mask)
