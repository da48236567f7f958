"""Telling a mask from a photo by its pixels."""

import io
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from visgraft.data.images.decode import read_encoded

_MAX_PIXELS, _SIDE = 50_000_000, 256
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# A mask has few values, or else wide even areas: JPEG and resizing blur its edges.
_FEW_VALUES, _EVEN, _TEXTURED = 32, 0.9, 0.6


class Look(NamedTuple):
    sides: tuple[int, int]  # The shorter first, since a photo may be stored on its side.
    values: int
    evenness: float
    is_jpeg: bool
    has_colour: bool

    @property
    def is_plain(self) -> bool:
        return self.values <= _FEW_VALUES or self.evenness >= _EVEN

    @property
    def is_exact(self) -> bool:
        """Whether it has few values, as they were written."""
        return self.values <= _FEW_VALUES and not self.is_jpeg


def is_mask_of(photo: Look | None, mask: Look | None) -> bool:
    if photo is None or mask is None or not mask.is_plain:
        return False
    if abs(photo.sides[0] * mask.sides[1] / (photo.sides[1] * mask.sides[0]) - 1) > 0.02:
        return False
    if photo.evenness < _TEXTURED and photo.values > 2 * min(mask.values, _FEW_VALUES):
        return True
    # A photo may be plain too, but then it is kept in another way than its mask.
    return not mask.is_jpeg and (photo.is_jpeg or (photo.has_colour and not mask.has_colour))


def look_at(root: Path, key: str) -> Look | None:
    # The check of the images reports one that cannot be read.
    with suppress(Exception):
        if not (root / key).is_file():
            return None
        with Image.open(io.BytesIO(read_encoded(root / key)), formats=_FORMATS) as image:
            width, height = image.size
            if width * height > _MAX_PIXELS or width < 2:
                return None
            image.draft(None, (4 * _SIDE, 4 * _SIDE))
            rows = np.atleast_3d(np.asarray(image))[:: image.height // _SIDE + 1, :, :3].astype(np.int64)
            packed = rows @ (1 << 16) ** np.arange(rows.shape[2])
            evenness = float((packed[:, 1:] == packed[:, :-1]).mean())
            has_colour = rows.shape[2] == 3 and bool((rows != rows[..., :1]).any())
            sides = (min(width, height), max(width, height))
            return Look(sides, len(np.unique(packed)), evenness, image.format == "JPEG", has_colour)
    return None
