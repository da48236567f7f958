"""Notices photos that each have a mask. As class folders they would teach a model to tell photos from masks."""

import io
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from visgraft.data.images.decode import read_encoded

_PROBES, _CANDIDATES, _PARTNERS = 12, 200, 3
_MAX_PIXELS, _SIDE = 50_000_000, 256
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# A mask has few values, or else wide even areas: JPEG and resizing blur its edges.
_FEW_VALUES, _EVEN, _TEXTURED = 32, 0.9, 0.6


class _Look(NamedTuple):
    aspect: float
    values: int
    evenness: float
    is_jpeg: bool
    has_colour: bool

    @property
    def is_plain(self) -> bool:
        return self.values <= _FEW_VALUES or self.evenness >= _EVEN


def find_mask(root: Path, keys: Sequence[str]) -> tuple[str, str] | None:
    """A photo and its mask, if about half of a few probes are in such pairs. Only like-named images are read."""
    look = cache(partial(_look, root))
    probes = keys[:: len(keys) // _PROBES + 1]
    pairs: list[tuple[str, str]] = []
    for probe in probes:
        both_ways = (pair for other in _partners(probe, keys) for pair in ((probe, other), (other, probe)))
        pairs += islice((pair for pair in both_ways if _is_mask_of(*map(look, pair))), 1)
    masks = [mask for _, key in set(pairs) if (mask := look(key))]
    if len(masks) < 2 or len(pairs) < 0.4 * len(probes) or statistics.median_high(mask.values for mask in masks) < 2:
        return None
    return pairs[0]


def _partners(probe: str, keys: Sequence[str]) -> list[str]:
    """The images that are named most like `probe`, and have its number."""
    name = _identity(probe)
    # The folder itself may be of any size, so the cheap test goes first.
    found = (key for key in keys if name in key and key != probe and _identity(key) == name)
    candidates = list(islice(found, _CANDIDATES))
    stem = _stem(probe)
    candidates.sort(key=lambda key: (stem not in key and _stem(key) not in probe, -_likeness(probe, key)))
    return candidates[:_PARTNERS]


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()


def _stem(key: str) -> str:
    return key.rpartition("/")[2].rsplit(".", 1)[0]


def _identity(key: str) -> str:
    """What a mask's path keeps of its photo's, whatever is put around it: the longest number, or the first word."""
    numbers = re.findall(r"\d+", _stem(key)) or re.findall(r"\d+", key)
    return max(numbers, key=len) if numbers else re.split(r"[\W_]", _stem(key))[0]


def _is_mask_of(photo: _Look | None, mask: _Look | None) -> bool:
    if photo is None or mask is None or not mask.is_plain or abs(photo.aspect / mask.aspect - 1) > 0.02:
        return False
    if photo.evenness < _TEXTURED and photo.values > 2 * min(mask.values, _FEW_VALUES):
        return True
    # A photo may be plain too, but then it is kept in another way than its mask.
    return not mask.is_jpeg and (photo.is_jpeg or (photo.has_colour and not mask.has_colour))


def _look(root: Path, key: str) -> _Look | None:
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
            return _Look(width / height, len(np.unique(packed)), evenness, image.format == "JPEG", has_colour)
    return None
