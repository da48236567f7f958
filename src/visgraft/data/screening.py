"""One pass over the images gives the quick check, the fingerprint of the data, and what each image looks like."""

import time
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError
from visgraft.core.item_draws import drawing
from visgraft.core.urls import without_secrets
from visgraft.data.dataset import Dataset
from visgraft.data.images.pixels import as_pixels
from visgraft.data.images.thumbnail import DECODED_SIDE, THUMBNAIL_BYTES, Thumbnails, thumbnail
from visgraft.data.passed import Digests, Passed, states_of
from visgraft.data.threads import map_samples
from visgraft.data.views import Subset

if TYPE_CHECKING:
    from visgraft.core.world import World

_MAX_NAMED = 10
_PROBES = 64
# Ranks take turns by blocks, so that each reads neighbouring rows of a shard, and all get a part of what is new.
_BLOCK = 16
_SECONDS_BETWEEN_SAVES = 60
# The words that reading a sample gives. The rules are 0 for a file on which they have no bearing.
_CONTENT, _IMAGE, _RULES, _THUMBNAIL = range(4)
_WORDS = _THUMBNAIL + THUMBNAIL_BYTES // 8


@dataclass(frozen=True)
class Skipped:
    """A sample that cannot be read. `reason` is a whole message, which names the file."""

    key: str
    reason: str


@dataclass(frozen=True, eq=False)
class Findings:
    """What reading has shown of each sample. All is 0 for one that cannot be read.

    Attributes:
        stamps: Its stamp at the time, or 0 if it has none.
    """

    stamps: Digests
    words: Digests
    problems: dict[int, str]

    @property
    def contents(self) -> Digests:
        """A digest of the image's bytes and its boxes or mask."""
        return self.words[:, _CONTENT]

    @property
    def digests(self) -> Digests:
        """A digest of the image alone."""
        return self.words[:, _IMAGE]

    @property
    def thumbnails(self) -> Thumbnails:
        return self.words[:, _THUMBNAIL:].view(np.uint8)

    def select(self, chosen: NDArray[np.bool_]) -> Self:
        places = chosen.cumsum() - 1
        problems = {int(places[index]): reason for index, reason in self.problems.items() if chosen[index]}
        return type(self)(self.stamps[chosen], self.words[chosen], problems)

    def then(self, more: "Findings") -> Self:
        problems = self.problems | {len(self.stamps) + index: reason for index, reason in more.problems.items()}
        return type(self)(np.append(self.stamps, more.stamps), np.vstack([self.words, more.words]), problems)


@dataclass(frozen=True, eq=False)
class Checked:
    """The sound samples of a dataset with what was `found` of them, and the others."""

    dataset: Dataset
    skipped: list[Skipped]
    found: Findings
    fingerprint: str


def check_images(
    dataset: Dataset,
    on_error: str = "raise",
    *,
    workers: int | None = None,
    world: "World | None" = None,
    found: Findings | None = None,
) -> Checked:
    """Read every sample once, so that none fails in the middle of a run, unless `examine` has just `found` that.

    With `on_error="raise"`, a `DataError` names the samples that fail. With "skip" they are left out, the same ones
    in every process and every run.
    """
    if on_error not in ("raise", "skip"):
        raise ConfigError(f"data.on_error is {on_error!r}. Use raise or skip.")
    found = found or examine(dataset, workers, world)
    skipped = [Skipped(without_secrets(dataset.key(index)), reason) for index, reason in found.problems.items()]
    if found.problems:
        _report(dataset, found.problems, on_error)
        dataset, found = Subset(dataset, sound := found.contents != 0), found.select(sound)
    return Checked(dataset, skipped, found, _fingerprint(dataset, found.contents))


def screen(dataset: Dataset, on_error: str = "raise", *, workers: int | None = None) -> tuple[Dataset, list[Skipped]]:
    """The sound samples and the others, as `check_images` finds them."""
    checked = check_images(dataset, on_error, workers=workers)
    return checked.dataset, checked.skipped


def fingerprint(dataset: Dataset) -> str:
    """A digest of the samples' names, order, targets and image bytes, and of the classes, but not of where they lie."""
    return _fingerprint(dataset, None if _has_no_stamps(dataset) else examine(dataset).contents)


def content_digest(dataset: Dataset, index: int, encoded: bytes) -> int:
    """What `Findings.contents` would hold for a sample whose file has these bytes."""
    return _digest(encoded, _target_bytes(dataset, index))


def image_digest(encoded: bytes) -> int:
    """The same for `Findings.digests`."""
    return _digest(encoded)


def _report(dataset: Dataset, problems: dict[int, str], on_error: str) -> None:
    count = f"{len(problems)} of {len(dataset)} images in {dataset.source}"
    listing = "".join(f"\n  {reason}" for reason in list(problems.values())[:_MAX_NAMED])
    if len(problems) > _MAX_NAMED:
        listing += f"\n  and {len(problems) - _MAX_NAMED} more, which `visgraft data check` lists."
    if len(problems) == len(dataset):
        raise DataError(f"{count} cannot be read:{listing}")
    if on_error == "raise":
        raise DataError(f"{count} cannot be read:{listing}\nMend them, or leave them out with data.on_error=skip.")
    log.warning("skipping %s:%s", count, listing)


def _fingerprint(dataset: Dataset, contents: Digests | None) -> str:
    digest, keys = sha256(repr((len(dataset), list(dataset.classes))).encode()), dataset.key_list()
    if dataset.truth is not None:
        digest.update(dataset.truth.digest())
    for start in range(0, len(keys), 4096):
        digest.update("".join(map(repr, keys[start : start + 4096])).encode())
    contents = _probe(dataset) if contents is None or _has_no_stamps(dataset) else contents
    digest.update(contents.astype("<u8").tobytes())
    return digest.hexdigest()[:32]


def examine(dataset: Dataset, workers: int | None = None, world: "World | None" = None) -> Findings:
    """Read the samples, but for those that have passed before and are unchanged. The ranks of `world` share it."""
    stamps, states = states_of(dataset, dataset.key_list(), workers)
    record = Passed(dataset.source, dataset.survey.revision, "checks", _WORDS)
    words = record.look_up(states)
    words[~_is_current(words, dataset)] = 0
    was_unknown = words[:, _CONTENT] == 0
    if world is None or world.size == 1:
        return Findings(stamps, words, _read(dataset, np.flatnonzero(was_unknown), states, words, record, workers))

    # Only ranks that see the very same files can vouch for each other. A machine's own copy may be damaged.
    seen = world.gather((sha256(states.tobytes()).digest(), np.packbits(was_unknown)))
    team = [rank for rank, (each, _) in enumerate(seen) if each == seen[world.rank][0]]
    is_wanted = np.unpackbits(np.bitwise_or.reduce([seen[rank][1] for rank in team]), count=len(dataset)) > 0
    turns = np.where(is_wanted, np.arange(len(dataset)) // _BLOCK % len(team), -1)
    is_mine = turns == team.index(world.rank)
    own = _read(dataset, np.flatnonzero(was_unknown & is_mine), states, words, record, workers)
    shares = world.gather((words[is_mine], own))
    for turn, rank in enumerate(team):
        words[turns == turn] = shares[rank][0]
    problems = {index: reason for rank in team for index, reason in shares[rank][1].items()}
    record.add(states[was_unknown], words[was_unknown], len(dataset))
    return Findings(stamps, words, dict(sorted(problems.items())))


def _read(
    dataset: Dataset, unknown: np.ndarray, states: Digests, words: Digests, record: Passed, workers: int | None
) -> dict[int, str]:
    """Fill in the `words` at the indices `unknown`, and return the message for each sample that fails."""
    if not len(unknown):
        return {}
    indices, problems, saved_at = unknown.tolist(), {}, time.monotonic()
    earlier = record.rows()[:, 1:]
    sound = {int(row[_CONTENT]): row for row in earlier[_is_current(earlier, dataset)]}

    def read(index: int) -> Digests | str:
        try:
            return _read_sample(dataset, index, sound)
        except DataError as error:
            return str(error)

    try:
        for index, result in zip(indices, map_samples(read, indices, "Checking images", workers), strict=True):
            if isinstance(result, str):
                problems[index] = result
            else:
                words[index] = result
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:  # A check that is killed keeps most of its work.
                record.add(states[unknown], words[unknown], len(dataset))
                saved_at = time.monotonic()
    finally:
        record.add(states[unknown], words[unknown], len(dataset))
    return problems


def _read_sample(dataset: Dataset, index: int, sound: dict[int, Digests]) -> Digests:
    """`sound` has the words of contents that are known to decode, which a fresh copy need not prove again."""
    annotation = _target_bytes(dataset, index)
    # The stamp also refuses what is not a plain file, on which a read could wait for ever.
    if dataset.stamp(index) is None:
        pixels = dataset[index].image if annotation else dataset.image(index, DECODED_SIDE)
        return _words(*_digests(pixels.tobytes(), annotation), 0, thumbnail(pixels))
    encoded = dataset.encoded(index)
    content, image = _digests(encoded, annotation)
    if (known := sound.get(content)) is not None:
        return known
    # At an eighth of its size a JPEG still has all of its compressed data read. Boxes need the true size.
    pixels = as_pixels(encoded, dataset.location(index), None if annotation else DECODED_SIDE, dataset.pixel_rules)
    if annotation:
        dataset.sample(index, pixels)
    rules = 0 if _is_plain(encoded) else _rules_digest(dataset)
    return _words(content, image, rules, thumbnail(pixels, b"" if annotation else encoded))


def _words(content: int, image: int, rules: int, small: bytes) -> Digests:
    return np.append(np.array([content, image, rules], np.uint64), np.frombuffer(small, np.uint64))


def _is_plain(encoded: bytes) -> bool:
    """Whether its first bytes show that it has 8 bits a channel and no transparency."""
    is_plain_png = encoded.startswith(b"\x89PNG") and encoded[24:26] in (b"\x08\x00", b"\x08\x02")
    return encoded.startswith(b"\xff\xd8") or (is_plain_png and b"tRNS" not in encoded[: encoded.find(b"IDAT")])


def _is_current(words: Digests, dataset: Dataset) -> NDArray[np.bool_]:
    """Whether each thumbnail is as the dataset's rules would make it. Finding those reads images, so it is put off."""
    is_plain = words[:, _RULES] == 0
    return is_plain if is_plain.all() else is_plain | (words[:, _RULES] == np.uint64(_rules_digest(dataset)))


def _rules_digest(dataset: Dataset) -> int:
    return _digest(repr(dataset.pixel_rules).encode())


def _target_bytes(dataset: Dataset, index: int) -> bytes:
    return b"" if dataset.truth is None else dataset.truth.image_digest(index)


def _has_no_stamps(dataset: Dataset) -> bool:
    try:
        return not len(dataset) or dataset.stamp(0) is None
    except DataError:
        return False


def _probe(dataset: Dataset) -> Digests:
    """Digests of a few images and all boxes of a user's own dataset, or none if a random transform makes them vary."""
    indices = range(0, len(dataset), len(dataset) // _PROBES + 1)

    def digests(epoch: int) -> list[int]:
        with drawing(epoch=epoch):
            return [_digest(dataset.image(index).tobytes()) for index in indices]

    first = digests(0)
    if digests(0) != first:
        log.warning(
            "%s draws from a generator of its own, so the run cannot be repeated or resumed exactly. Draw from torch, "
            "numpy.random or random, which are seeded for each item, or leave augmentation to visgraft.",
            dataset.source,
        )
        return np.zeros(0, np.uint64)
    if digests(1) != first or digests(2) != first:
        return np.zeros(0, np.uint64)
    has_boxes = len(dataset) and _target_bytes(dataset, 0)
    boxes = [_digest(_target_bytes(dataset, index)) for index in range(len(dataset))] if has_boxes else []
    return np.array(first + boxes, np.uint64)


def _digest(content: bytes, more: bytes = b"") -> int:
    return _digests(content, more)[0]


def _digests(content: bytes, more: bytes) -> tuple[int, int]:
    """64 bits with `more`, and 64 without. They are never zero, since zero stands for "unknown"."""
    alone = sha256(content)
    (both := alone.copy()).update(more)
    return int.from_bytes(both.digest()[:8], "little") or 1, int.from_bytes(alone.digest()[:8], "little") or 1
