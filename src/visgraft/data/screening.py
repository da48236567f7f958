"""The quick check before training, and the fingerprint by which a run knows its data. One pass serves both."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING

import numpy as np

from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError
from visgraft.core.item_draws import drawing
from visgraft.core.urls import without_secrets
from visgraft.data.dataset import Dataset
from visgraft.data.images.pixels import as_pixels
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


@dataclass(frozen=True)
class Skipped:
    """A sample that cannot be read. `reason` is a whole message, which names the file."""

    key: str
    reason: str


@dataclass(frozen=True, eq=False)
class Checked:
    """The sound samples of a dataset, and the others.

    Attributes:
        stamps: That of each sound sample when it was checked, or 0 if it has none.
        contents: A digest of each one's image bytes and boxes.
    """

    dataset: Dataset
    skipped: list[Skipped]
    stamps: Digests
    contents: Digests
    fingerprint: str


def check_images(
    dataset: Dataset, on_error: str = "raise", *, workers: int | None = None, world: "World | None" = None
) -> Checked:
    """Read every sample once, so that none fails in the middle of a run. The ranks of `world` share the work.

    Samples that have passed before and are unchanged are not read again. With `on_error="raise"`, a `DataError`
    names the samples that fail. With "skip" they are left out, the same ones in every process and every run.
    """
    if on_error not in ("raise", "skip"):
        raise ConfigError(f"data.on_error is {on_error!r}. Use raise or skip.")
    keys = dataset.key_list()
    stamps, contents, problems = _survey(dataset, keys, workers, world)
    skipped = [Skipped(without_secrets(keys[index]), reason) for index, reason in problems.items()]
    if problems:
        _report(dataset, problems, on_error)
        sound = np.delete(np.arange(len(dataset)), list(problems))
        dataset, stamps, contents = Subset(dataset, sound), stamps[sound], contents[sound]
        keys = [keys[index] for index in sound.tolist()]
    return Checked(dataset, skipped, stamps, contents, _fingerprint(dataset, keys, contents))


def screen(dataset: Dataset, on_error: str = "raise", *, workers: int | None = None) -> tuple[Dataset, list[Skipped]]:
    """The sound samples and the others, as `check_images` finds them."""
    checked = check_images(dataset, on_error, workers=workers)
    return checked.dataset, checked.skipped


def fingerprint(dataset: Dataset) -> str:
    """A digest of the samples' names, order, targets and image bytes, and of the classes, but not of where they lie."""
    keys = dataset.key_list()
    return _fingerprint(dataset, keys, None if _has_no_stamps(dataset) else _survey(dataset, keys, None, None)[1])


def content_digests(dataset: Dataset, workers: int | None = None, world: "World | None" = None) -> Digests:
    """What `Checked.contents` would hold, with 0 for each sample that cannot be read."""
    return _survey(dataset, dataset.key_list(), workers, world)[1]


def content_digest(dataset: Dataset, index: int, encoded: bytes) -> int:
    """What `Checked.contents` would hold for a sample whose file has these bytes."""
    return _digest(encoded, _target_bytes(dataset, index))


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


def _fingerprint(dataset: Dataset, keys: Sequence[str], contents: Digests | None) -> str:
    digest = sha256(repr((len(dataset), list(dataset.classes))).encode())
    if dataset.truth is not None:
        digest.update(dataset.truth.digest())
    for start in range(0, len(keys), 4096):
        digest.update("".join(map(repr, keys[start : start + 4096])).encode())
    contents = _probe(dataset) if contents is None or _has_no_stamps(dataset) else contents
    digest.update(contents.astype("<u8").tobytes())
    return digest.hexdigest()[:32]


def _survey(
    dataset: Dataset, keys: Sequence[str], workers: int | None, world: "World | None"
) -> tuple[Digests, Digests, dict[int, str]]:
    """Each sample's stamp, a digest of its content (0 if it cannot be read), and the message for each that cannot."""
    stamps, states = states_of(dataset, keys, workers)
    record = Passed(dataset.source, dataset.survey.revision)
    contents = record.look_up(states)
    if world is None or world.size == 1:
        return stamps, contents, _read(dataset, np.flatnonzero(contents == 0), states, contents, record, workers)

    # Only ranks that see the very same files can vouch for each other. A machine's own copy may be damaged.
    seen = world.gather(sha256(states.tobytes()).digest())
    team = [rank for rank, each in enumerate(seen) if each == seen[world.rank]]
    turns, was_unknown = np.arange(len(dataset)) // _BLOCK % len(team), contents == 0
    is_mine = turns == team.index(world.rank)
    own = _read(dataset, np.flatnonzero(was_unknown & is_mine), states, contents, record, workers)
    shares = world.gather((contents[is_mine], own))
    for turn, rank in enumerate(team):
        contents[turns == turn] = shares[rank][0]
    problems = {index: reason for rank in team for index, reason in shares[rank][1].items()}
    record.add(states[was_unknown], contents[was_unknown], len(dataset))
    return stamps, contents, dict(sorted(problems.items()))


def _read(
    dataset: Dataset, unknown: np.ndarray, states: Digests, contents: Digests, record: Passed, workers: int | None
) -> dict[int, str]:
    """Fill in the `contents` at the indices `unknown`, and return the message for each sample that fails."""
    if not len(unknown):
        return {}
    indices, problems, sound, saved_at = unknown.tolist(), {}, record.contents(), time.monotonic()

    def read(index: int) -> int | str:
        try:
            return _read_sample(dataset, index, sound)
        except DataError as error:
            return str(error)

    try:
        for index, result in zip(indices, map_samples(read, indices, "Checking images", workers), strict=True):
            if isinstance(result, str):
                problems[index] = result
            else:
                contents[index] = result
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:  # A check that is killed keeps most of its work.
                record.add(states[unknown], contents[unknown], len(dataset))
                saved_at = time.monotonic()
    finally:
        record.add(states[unknown], contents[unknown], len(dataset))
    return problems


def _read_sample(dataset: Dataset, index: int, sound: set[int]) -> int:
    """`sound` has the contents that are known to decode, which a fresh copy of the data need not prove again."""
    annotation = _target_bytes(dataset, index)
    # The stamp also refuses what is not a plain file, on which a read could wait for ever.
    if dataset.stamp(index) is None:
        pixels = dataset[index].image if annotation else dataset.image(index, min_side=1)
        return _digest(pixels.tobytes(), annotation)
    encoded = dataset.encoded(index)
    if (content := _digest(encoded, annotation)) not in sound:
        # At an eighth of its size a JPEG still has all of its compressed data read. Boxes need the true size.
        pixels = as_pixels(encoded, dataset.location(index), None if annotation else 1, dataset.pixel_rules)
        if annotation:
            dataset.sample(index, pixels)
        sound.add(content)
    return content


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
    """64 bits, never zero, since zero stands for "unknown"."""
    digest = sha256(content)
    digest.update(more)
    return int.from_bytes(digest.digest()[:8], "little") or 1
