"""The framing that a user's ops imply, measured by what they leave in view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from visgraft.augment.ops.base import Draws, Op, write_ops
from visgraft.augment.params import LENGTH, SCALED, SIZE, Floats, Integers, Params
from visgraft.models.spec import Preprocessing, crop_fraction_of
from visgraft.tasks.framing import Framing

_DRAWS = 64
_WIDE_AND_TALL = np.repeat([[2048, 4096], [4096, 2048]], _DRAWS, axis=0)


@dataclass(frozen=True)
class OpFraming:
    """How some ops frame an image.

    Attributes:
        size: The one size that they give, if they resample.
        crop: The `crop_mode` and `crop_fraction`, if they resize and then cut out a part of a fixed size.
    """

    framing: Literal["whole", "crop"]
    size: tuple[int, int] | None = None
    crop: tuple[Literal["center", "squash"], float] | None = None

    def applied_to(self, own: Preprocessing) -> Preprocessing:
        if self.crop is None:
            return own
        return replace(own, crop_mode=self.crop[0], crop_fraction=self.crop[1], crop_rounding=None)


def framing_of_ops(augment: Sequence[str | Mapping[str, object]], own: Preprocessing) -> OpFraming | None:
    """None if the ops neither resample nor crop. Those that state no size take that of `own`."""
    ops = Framing(own).ops(augment)
    if not any(op.resizes for op in ops):
        return OpFraming("crop") if any(op.crops for op in ops) else None
    sizes, in_view, resized = _dry_run(ops)
    if (sizes != sizes[0]).any():
        return None
    size = int(sizes[0, 0]), int(sizes[0, 1])
    if (in_view == 1).all():
        return OpFraming("whole", size)
    # A resize of the whole image accounts for all that is out of view.
    if np.allclose(in_view, np.minimum(sizes / resized, 1)):
        mode: Literal["center", "squash"] = "squash" if (resized == resized[0]).all() else "center"
        sides = resized.min(axis=0)
        axis = int(np.argmax(size / sides))
        return OpFraming("crop", size, (mode, float(np.clip(crop_fraction_of(size[axis], int(sides[axis])), 0.1, 1))))
    return OpFraming("crop", size)


def stated_size(augment: Sequence[str | Mapping[str, object]], own: Preprocessing) -> tuple[int, int] | None:
    """The size that the ops resample to whatever the model's is."""
    one, other = (framing_of_ops(augment, replace(own, size=(side, side))) for side in (32, 64))
    return one.size if one and other and one.size == other.size else None


def _dry_run(ops: Sequence[Op]) -> tuple[Integers, Floats, Integers]:
    """For each image and axis: the final size, the share that stays in view, and the size before the last crop."""
    params = Params(_WIDE_AND_TALL, None)
    # Erasing may need the normalisation, which is not among them yet.
    write_ops([op for op in ops if op.resizes or not op.erases], params, Draws(0, 0, range(len(_WIDE_AND_TALL))))
    sizes, resized, in_view = _WIDE_AND_TALL, _WIDE_AND_TALL, np.ones(_WIDE_AND_TALL.shape)
    for each in params.passes:
        length, scaled, kept = (each.windows[:, :, column] for column in (LENGTH, SCALED, SIZE))
        in_view *= np.minimum(length / sizes, 1) * np.minimum(kept / scaled, 1)
        sizes, resized = kept, np.where(scaled != length, scaled, resized)
    return sizes, in_view, resized
