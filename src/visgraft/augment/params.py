"""The per-sample numbers that ops write and backends read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.augment.steps import ARGUMENTS, MAX_CHANNELS, Filter, Step
from visgraft.core.errors import PipelineError
from visgraft.core.sample import Pixels

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

ROWS, COLUMNS = 0, 1
# Along each axis, a pass takes LENGTH source pixels from START, resamples them to SCALED pixels, and keeps SIZE of
# those from OFFSET. Whatever either window covers outside its image is black.
START, LENGTH, SCALED, OFFSET, SIZE = range(5)

_PER_SAMPLE = ("windows", "flips", "steps", "arguments")


class _Stage(IntEnum):
    """How far a pass has got. An op joins it only if that gives what running the ops one by one would."""

    FRESH = 0
    CROPPED = 1
    RESIZED = 2
    FRAMED = 3
    STEPPED = 4
    PLACED = 5  # It has a step that tells left from right, so a flip can no longer be done first.
    CLOSED = 6


@dataclass
class Pass:
    """One reading of the images: crop, resample, crop, flip, then the steps in order, then perhaps Python."""

    windows: Integers  # (count, 2 axes, 5)
    flips: Flags  # (count, 2 axes)
    steps: Integers  # (count, steps)
    arguments: Floats  # (count, steps, ARGUMENTS)
    filter: Filter = Filter.BILINEAR
    call: Callable[[int, Pixels], Pixels] | None = None  # Takes the sample's position and its uint8 pixels.
    stage: _Stage = _Stage.FRESH
    may_flip: bool = False
    ops: list[str] = field(default_factory=list)  # The names of the ops that wrote it.

    @classmethod
    def identity(cls, sizes: Integers) -> "Pass":
        """A pass that leaves images of these (height, width) sizes as they are."""
        count = len(sizes)
        windows = np.zeros((count, 2, 5), np.int64)
        windows[:, :, LENGTH] = windows[:, :, SCALED] = windows[:, :, SIZE] = sizes
        return cls(windows, np.zeros((count, 2), bool), np.empty((count, 0), np.int64), np.empty((count, 0, ARGUMENTS)))

    @property
    def sizes(self) -> Integers:
        """(count, 2): the height and width that each image leaves with."""
        return self.windows[:, :, SIZE]

    def select(self, samples: slice | Integers) -> "Pass":
        """The same pass for some of the images."""
        return replace(self, **{name: getattr(self, name)[samples] for name in _PER_SAMPLE})

    @staticmethod
    def joined(parts: Sequence["Pass"]) -> "Pass":
        """The same pass for the images of all `parts`."""
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _PER_SAMPLE}
        return replace(parts[0], **arrays)

    def keeps_frame(self, extents: Integers) -> Flags:
        """For images of these sizes, whether the pass neither crops nor resamples."""
        return (self.windows == Pass.identity(extents).windows).all(axis=(1, 2))


@dataclass(frozen=True)
class Mix:
    """Each image becomes `1 - share` of itself and `share` of the one before it, and takes `boxes` from that one."""

    shares: Floats  # (count,)
    boxes: Integers  # (count, 4): top, left, bottom, right


@dataclass(frozen=True)
class Scaling:
    """The last thing done to each channel: `value * scale + shift`."""

    scale: Floats = field(default_factory=lambda: np.ones(MAX_CHANNELS))
    shift: Floats = field(default_factory=lambda: np.zeros(MAX_CHANNELS))


class Params:
    """Everything that happens to some images: the passes, the scaling, the mosaic, then the mixes.

    `channels` may be unknown. `mosaic` is (count, 4 pieces, 3, 2 axes): piece k comes from the image k places before,
    and has its start there, its length, and its start here. A piece may be empty.
    """

    def __init__(self, sizes: Integers, channels: int | None) -> None:
        self.channels = channels
        self.passes = [Pass.identity(sizes)]
        self.scaling = Scaling()
        self.mosaic: Integers | None = None
        self.mixes: list[Mix] = []
        self.mixing_ops: list[str] = []  # The names of the ops that wrote those two.
        self.num_classes: int | None = None
        self.rescaled = self.normalized = False
        self.op = ""
        self._chosen: Flags | None = None

    @property
    def sizes(self) -> Integers:
        """(count, 2): each image's height and width after the ops so far."""
        return self.passes[-1].sizes

    @property
    def chosen(self) -> Flags:
        """The samples that the current op acts on."""
        return np.ones(len(self.sizes), bool) if self._chosen is None else self._chosen

    @contextmanager
    def only(self, chosen: Flags) -> Iterator[None]:
        """Within the block, whatever is written leaves the other samples as they are."""
        outer, self._chosen = self._chosen, self.chosen & chosen
        yield
        self._chosen = outer

    def read_as_grey(self) -> None:
        """The images have one channel before the first pass reads them."""
        if self.passes[0].ops or self.rescaled or self.mixing_ops or self._chosen is not None:
            raise PipelineError(
                f"{self.op} acts as images are read, so it must be the first op, and not a random one. "
                "Training adds it by itself for a model that takes one channel."
            )
        self.channels = 1
        self.passes[0].ops.append(self.op)

    def crop(self, origins: Integers, sizes: ArrayLike) -> None:
        """Keep `sizes` pixels from the (top, left) `origins`."""
        current = self._pass_before(_Stage.FRAMED)
        origins, sizes = self._where_chosen(origins, 0), self._where_chosen(sizes, self.sizes)
        origins = np.where(current.flips, self.sizes - origins - sizes, origins)
        windows = current.windows
        windows[:, :, SIZE] = sizes
        if current.stage == _Stage.FRESH:
            windows[:, :, START] = origins
            windows[:, :, LENGTH] = windows[:, :, SCALED] = sizes
            current.stage = _Stage.CROPPED
        else:
            windows[:, :, OFFSET] = origins
            current.stage = _Stage.FRAMED

    def resize(self, sizes: ArrayLike, kind: Filter) -> None:
        """Resample to `sizes`."""
        if kind in (Filter.NEAREST, Filter.NEAREST_EXACT) and self.passes[-1].may_flip:
            self.passes[-1].stage = _Stage.CLOSED  # These filters are not symmetric, so the flip cannot wait.
        current = self._pass_before(_Stage.RESIZED)
        current.windows[:, :, SCALED] = current.windows[:, :, SIZE] = self._where_chosen(sizes, self.sizes)
        current.filter, current.stage = kind, _Stage.RESIZED

    def flip(self, axis: int, flipped: Flags) -> None:
        """Mirror some images."""
        current = self._pass_before(_Stage.PLACED)
        current.flips[:, axis] ^= flipped & self.chosen
        current.may_flip = True

    def add_steps(self, steps: ArrayLike, arguments: Floats, *, placed: bool = False, colour: bool = True) -> None:
        """Append steps: (count, steps) kinds, or one for all, with their (count, steps, ARGUMENTS) arguments.

        `placed` says that some may be warps or erasures, and `colour` that some may be anything else.
        """
        if colour and self.normalized:
            raise PipelineError(f"{self.op} cannot follow Normalize, which leaves no black or white. Put it before.")
        current = self._pass_before(_Stage.CLOSED)
        kinds = self._where_chosen(np.broadcast_to(steps, arguments.shape[:2]), Step.NONE)
        current.steps = np.concatenate([current.steps, kinds], axis=1, dtype=np.int64)
        current.arguments = np.concatenate([current.arguments, arguments], axis=1)
        current.stage = max(current.stage, _Stage.PLACED if placed else _Stage.STEPPED)

    def add_call(self, call: Callable[[int, Pixels], Pixels]) -> None:
        """Hand each image to Python as uint8, and go on with what comes back."""
        if self.rescaled:
            raise PipelineError(f"{self.op} gets uint8 pixels, so it must come before Rescale and Normalize.")
        current, chosen = self._pass_before(_Stage.CLOSED), self.chosen
        current.call = lambda sample, pixels: call(sample, pixels) if chosen[sample] else pixels
        self.passes.append(Pass.identity(self.sizes))

    def add_mix(self, shares: Floats, boxes: Integers, num_classes: int | None) -> None:
        self.mixes.append(Mix(shares * self.chosen, boxes * self.chosen[:, None]))
        self._note_mixing(num_classes)

    def add_mosaic(self, pieces: Integers, num_classes: int | None) -> None:
        self._require_unmixed()
        whole = np.zeros_like(pieces)
        whole[:, 0, 1] = self.sizes
        self.mosaic = np.where(self.chosen[:, None, None, None], pieces, whole)
        self._note_mixing(num_classes)

    def rescale(self, scale: ArrayLike, shift: ArrayLike) -> None:
        """Map output values to `value * scale + shift`."""
        if self._chosen is not None:
            raise PipelineError(f"{self.op} cannot be random: a batch has one scale. Move it to the pipeline's end.")
        scale, shift = np.asarray(scale), np.asarray(shift)
        self.scaling = Scaling(self.scaling.scale * scale, self.scaling.shift * scale + shift)
        self.rescaled = True

    def per_channel(self, name: str, values: Sequence[float]) -> Floats:
        """An option that has one value or one for each channel, as MAX_CHANNELS numbers."""
        if len(values) != 1 and self.channels not in (None, len(values)):
            raise PipelineError(
                f"{self.op}'s {name} has {len(values)} values, but the images have {self.channels} channel"
                f"{'s' * (self.channels != 1)}. Give one value, or one for each channel."
            )
        return np.resize(np.array(values, np.float64), MAX_CHANNELS)

    def _where_chosen(self, values: ArrayLike, otherwise: ArrayLike) -> Integers:
        return np.asarray(values) if self._chosen is None else np.where(self._chosen[:, None], values, otherwise)

    def _note_mixing(self, num_classes: int | None) -> None:
        self.mixing_ops.append(self.op)
        self.num_classes = self.num_classes or num_classes

    def _require_unmixed(self) -> None:
        if self.mixing_ops:
            fix = "Keep one of them." if self.op in self.mixing_ops else "Put it before."
            raise PipelineError(f"{self.op} cannot follow {self.mixing_ops[0]}, which works on whole batches. {fix}")

    def _pass_before(self, stage: _Stage) -> Pass:
        """The current pass if it has yet to reach `stage`, else a new one."""
        self._require_unmixed()
        if self.passes[-1].stage >= stage:
            self.passes.append(Pass.identity(self.sizes))
        current = self.passes[-1]
        if current.ops[-1:] != [self.op]:
            current.ops.append(self.op)
        return current
