"""Groups that file names give, as clip03_frame001 and part17_b do, where the pixels bear them out."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.core.rng import text_digests
from visgraft.data.images.thumbnail import Thumbnails
from visgraft.data.leaks.likeness import palette
from visgraft.data.leaks.near_copies import COPY_LEVELS, largest_groups
from visgraft.data.leaks.neighbours import Pairs, firsts, nearest, united

# Roboflow adds a hash to the name of each augmented copy.
_ENDING = re.compile(r"(\.rf\.[0-9a-f]+)?\.[^.]{2,5}$")
_UP_TO_A_NUMBER = re.compile(r"\D*\d+")
_LAST_WORD = re.compile(r"[\W_]+[^\W_]*\W*$|\d+$")
_FIRST_WORD = re.compile(r"^[^\W_]+[\W_]+(?=.*\d)")
_MOST_NUMBERS, _MOST_LEADING_WORDS = 4, 2
# A word or a folder that has more images than this is a breed or a camera, and not an object.
_MOST_UNNUMBERED = 32
_FEWEST_FAMILIES, _MOST_TRIED = 8, 4096
# The share of images that must be more like their own family than like a stranger, and its lead in standard errors.
_NEARER, _SIGNIFICANT = 0.75, 3.5


def named_groups(keys: Sequence[str], thumbnails: Thumbnails, classes: NDArray[np.int64] | None) -> Pairs:
    """For each image, the lowest index of its group. The order of the images must have nothing to do with them."""
    count = len(keys)
    groups, limits = np.arange(count), largest_groups(classes, count)
    kinds = np.zeros(count, np.int64) if classes is None else classes
    for names, most in _readings(keys):
        families = united(groups, firsts(names))
        sizes = np.bincount(families)[families]
        is_too_large = np.isin(families, families[sizes > np.minimum(limits, most)])
        families = np.where(is_too_large, groups, families)
        if _is_borne_out(families, groups, thumbnails, kinds):
            groups = families
    return groups


def copies_by_name(keys: Sequence[str], thumbnails: Thumbnails) -> Pairs:
    """For each image, the first with its name, where that is proof: Roboflow's, or of files in another format."""
    names = [key.rpartition("/")[2] for key in keys]
    stems = text_digests([_ENDING.sub("", name) for name in names])
    alone, is_augmented = np.arange(len(keys)), np.array([".rf." in name for name in names], bool)
    links = firsts(np.where(is_augmented, stems, ~alone.astype(np.uint64)))
    has_namesake = np.bincount(namesakes := firsts(stems))[namesakes] > 1
    if has_namesake.sum() < 2 * _FEWEST_FAMILIES:
        return links
    # Even among look-alikes an image's nearest is mostly its copy, and by chance that is seldom a namesake.
    unusual = (thumbnails - np.median(thumbnails, axis=0).round().astype(np.float32)).clip(-110, 110)
    others = nearest(unusual, 1)[0][:, 0]
    if (is_nearest := stems[others] == stems).sum() < max(2 * _FEWEST_FAMILIES, has_namesake.sum() / 2):
        return links
    in_like_folders = firsts(stems + np.uint64(3) * text_digests([["", *key.split("/")][-2] for key in keys]))
    is_near = np.abs(unusual - unusual[in_like_folders]).mean(axis=1) <= COPY_LEVELS
    return united(links, np.where(is_nearest, others, alone), np.where(is_near, in_like_folders, alone))


def _readings(keys: Sequence[str]) -> Iterator[tuple[NDArray[np.uint64], int]]:
    """Each way to cut the names down to that of an object, the narrowest first, and the most images it may give one."""
    parts = [key.rpartition("/") for key in keys]
    folders, stems = text_digests([part[0] for part in parts]), [_ENDING.sub("", part[2]) for part in parts]
    ends = [[match.end() for match in _UP_TO_A_NUMBER.finditer(stem)] for stem in stems]
    cuts = [(text_digests(stems), len(keys))]
    for number in reversed(range(min(max(map(len, ends), default=0), _MOST_NUMBERS))):
        cut = [stem[: own[number]] if number < len(own) else stem for stem, own in zip(stems, ends, strict=True)]
        cuts.append((text_digests(cut), len(keys)))
    cuts.append((text_digests([_LAST_WORD.sub("", stem) for stem in stems]), _MOST_UNNUMBERED))
    # The view or the camera may come first, as in top_SN00101.
    for _ in range(_MOST_LEADING_WORDS):
        cuts.append((text_digests(stems := [_FIRST_WORD.sub("", stem) for stem in stems]), _MOST_UNNUMBERED))
    # Each class folder may number its objects from 0, or one object may have shots in several.
    yield from ((names + np.uint64(3) * folders, most) for names, most in cuts)
    yield folders, _MOST_UNNUMBERED
    yield from cuts


def _is_borne_out(families: Pairs, groups: Pairs, thumbnails: Thumbnails, kinds: NDArray[np.int64]) -> bool:
    """Whether images are more like the relatives that `families` adds to `groups` than like others of that class."""
    relatives, strangers = _next_of(families), _next_of(kinds)
    images = np.flatnonzero((groups[relatives] != groups) & (families[strangers[relatives]] != families))[:_MOST_TRIED]
    if len(np.unique(families[images])) < _FEWEST_FAMILIES:
        return False
    trios = thumbnails[np.concatenate([images, relatives[images], strangers[relatives[images]]])]
    for description in (trios, palette(trios)):
        own, related, strange = np.split(description.astype(np.int64), 3)
        share = np.mean(((own - related) ** 2).sum(axis=1) < ((own - strange) ** 2).sum(axis=1))
        # The two images of a pair vouch for each other, and count as one.
        if share >= max(_NEARER, 0.5 + _SIGNIFICANT / np.sqrt(2 * len(images))):
            return True
    return False


def _next_of(values: NDArray[np.integer]) -> Pairs:
    """For each item, the next that has its value, in a ring."""
    order = np.argsort(values, kind="stable")
    following = np.empty_like(order)
    is_last = np.append(np.diff(values[order]) != 0, True)
    following[order] = np.where(is_last, firsts(values)[order], np.roll(order, -1))
    return following
