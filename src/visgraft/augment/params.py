"""The per-sample numbers that ops write and backends read."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import PipelineError

Integers = NDArray[np.int64]

ROWS, COLUMNS = 0, 1
# Along each axis, a pass takes LENGTH source pixels from START, resamples them to SCALED pixels, and keeps SIZE of
# those from OFFSET. Whatever either window covers outside its image is black.
START, LENGTH, SCALED, OFFSET, SIZE = range(5)

GREY_WEIGHTS = (0.2989, 0.587, 0.114)


class Step(IntEnum):
    """A photometric step. Each takes one amount, and clamps its result to 0..255 without rounding."""

    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3
    SHARPNESS = 4


class _Stage(IntEnum):
    """How far a pass has got. An op joins it only if that gives what running the ops one by one would."""

    FRESH = 0
    CROPPED = 1
    RESIZED = 2
    FRAMED = 3


@dataclass
class Pass:
    """One reading of the images: crop, resample, crop, flip, then photometric steps in order."""

    windows: Integers  # (count, 2 axes, 5)
    flips: NDArray[np.bool_]  # (count, 2 axes)
    steps: Integers  # (count, steps)
    amounts: NDArray[np.float32]  # (count, steps)
    interpolation: str = "bilinear"
    stage: _Stage = _Stage.FRESH

    @classmethod
    def identity(cls, sizes: Integers) -> "Pass":
        """A pass that leaves images of these (height, width) sizes as they are."""
        count = len(sizes)
        windows = np.zeros((count, 2, 5), np.int64)
        windows[:, :, LENGTH] = windows[:, :, SCALED] = windows[:, :, SIZE] = sizes
        return cls(windows, np.zeros((count, 2), bool), np.empty((count, 0), np.int64), np.empty((count, 0), "f4"))


class Params:
    """Everything that happens to some images: the passes, then `pixel * scale + shift` for each channel."""

    def __init__(self, sizes: Integers) -> None:
        self.passes = [Pass.identity(sizes)]
        self.scale = np.ones(3)
        self.shift = np.zeros(3)
        self.rescaled = self.normalized = False

    @property
    def sizes(self) -> Integers:
        """(count, 2): each image's height and width after the ops so far."""
        return self.passes[-1].windows[:, :, SIZE]

    def common_size(self, name_of: Callable[[int], str]) -> tuple[int, int]:
        """The one (height, width) that all images end with. `name_of` a position is for the error if they do not."""
        first, *others = ((height, width) for height, width in self.sizes.tolist())
        for position, size in enumerate(others, 1):
            if size != first:
                raise mixed_sizes(name_of(0), first, name_of(position), size)
        return first

    def crop(self, origins: Integers, sizes: ArrayLike) -> None:
        """Keep `sizes` pixels from the (top, left) `origins`."""
        current = self._pass_before(_Stage.FRAMED)
        windows = current.windows
        origins = np.where(current.flips, self.sizes - origins - np.asarray(sizes), origins)
        windows[:, :, SIZE] = sizes
        if current.stage == _Stage.FRESH:
            windows[:, :, START] = origins
            windows[:, :, LENGTH] = windows[:, :, SCALED] = sizes
            current.stage = _Stage.CROPPED
        else:
            windows[:, :, OFFSET] = origins
            current.stage = _Stage.FRAMED

    def resize(self, sizes: ArrayLike, interpolation: str) -> None:
        """Resample to `sizes`, with antialiasing."""
        current = self._pass_before(_Stage.RESIZED)
        current.windows[:, :, SCALED] = current.windows[:, :, SIZE] = sizes
        current.interpolation = interpolation
        current.stage = _Stage.RESIZED

    def flip(self, axis: int, chosen: NDArray[np.bool_]) -> None:
        """Mirror the chosen images. Every photometric step is symmetric, so a flip never costs a pass."""
        self.passes[-1].flips[:, axis] ^= chosen

    def add_steps(self, steps: Integers, amounts: NDArray[np.float64]) -> None:
        """Append photometric steps; both arrays have the shape (count, steps)."""
        if self.normalized:
            raise PipelineError("a colour op cannot follow Normalize, which leaves no black or white. Put it before.")
        current = self.passes[-1]
        current.steps = np.concatenate([current.steps, steps], axis=1)
        current.amounts = np.concatenate([current.amounts, amounts], axis=1, dtype=np.float32)

    def rescale(self, scale: ArrayLike, shift: ArrayLike) -> None:
        """Map output values to `value * scale + shift`."""
        self.scale = self.scale * np.asarray(scale)
        self.shift = self.shift * np.asarray(scale) + np.asarray(shift)
        self.rescaled = True

    def _pass_before(self, stage: _Stage) -> Pass:
        """The current pass if it has yet to reach `stage` or any photometric step, else a new one."""
        current = self.passes[-1]
        if current.stage >= stage or current.steps.shape[1]:
            self.passes.append(Pass.identity(self.sizes))
        return self.passes[-1]


def mixed_sizes(name: str, size: tuple[int, int], other_name: str, other_size: tuple[int, int]) -> PipelineError:
    """The error for two images that cannot share a batch."""
    return PipelineError(
        f"the images of a batch must end with one size, but {name} comes out as {size} and {other_name} as "
        f"{other_size}. Add RandomResizedCrop, CenterCrop or Resize((height, width)) to the pipeline."
    )
