"""Working out a set's pixel rules from a sample of its images."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from visgraft.core.errors import DataError
from visgraft.core.item_draws import drawing
from visgraft.core.pixel_rules import DEFAULT_RULES, PixelRules
from visgraft.data.images.colour import is_faint
from visgraft.data.images.decode import out_of_memory
from visgraft.data.images.depth import Deep, narrowed, scene
from visgraft.data.images.images import Images
from visgraft.data.images.pixels import unsettled

_MAX_KEYS, _MAX_IMAGES = 4096, 256
# Past this many pixels the sample ends, once it has `_MIN_IMAGES`.
_MAX_PIXELS, _MIN_IMAGES = 100_000_000, 16
# Files with one of these endings are passed over once a few have proved to be plain photos.
_PHOTO_SUFFIXES, _PHOTOS_TRIED = ("jpg", "jpeg", "heic", "heif", "hif"), 4
_GROUNDS = (255, 128, 0, 192, 64)
_GOLDEN_RATIO = 0.6180339887498949


class Survey:
    """Given rules, or those that suit some images. These are found when first asked for, so opening reads no image."""

    def __init__(self, source: Images | PixelRules) -> None:
        self._source = source
        self.is_given = isinstance(source, PixelRules)
        self._lock = threading.Lock()

    @property
    def rules(self) -> PixelRules:
        if not isinstance(self._source, PixelRules):
            with self._lock, drawing():
                if not isinstance(self._source, PixelRules):
                    self._source = _rules_for(self._source)
        return self._source

    @property
    def revision(self) -> int:
        """That of the rules, which is known without reading an image."""
        return (self.rules if self.is_given else DEFAULT_RULES).revision

    def __reduce__(self) -> tuple[type["Survey"], tuple[PixelRules]]:
        return Survey, (self.rules,)


def _rules_for(images: Images) -> PixelRules:
    ranges, clear, lost, pixels = [], [], np.zeros(len(_GROUNDS), int), 0
    for count, image in enumerate(_unsettled_among(images), 1):
        if isinstance(image, Deep):
            pixels += image.values[..., 0].size
            if image.takes_levels and (values := scene(image)) is not None:
                ranges.append(_range(values))
            if image.alpha is not None and image.values.dtype.kind == "u":
                clear.append(_thinned(np.dstack([image.values, image.alpha])))
        else:
            pixels += image.width * image.height
            lost += _lost_on_grounds(_thinned_image(image))
        if pixels > _MAX_PIXELS and count >= _MIN_IMAGES:
            break
    rules = PixelRules(_levels(ranges))
    for bands in clear:  # Their colours are known only now.
        deep = Deep(bands[..., :-1], alpha=bands[..., -1].astype(np.uint8))
        lost += _lost_on_grounds(np.asarray(narrowed(deep, "", rules).convert("RGBA")))
    return replace(rules, ground=_GROUNDS[lost.argmin()])


def _unsettled_among(images: Images) -> Iterator[Deep | Image.Image]:
    read = plain = 0
    photos: Counter[str] = Counter()
    for index in _spread(len(images)):
        with suppress(DataError):  # Screening reports it.
            suffix = images.key(index).rpartition(".")[2].lower()
            if photos[suffix] == _PHOTOS_TRIED:
                continue
            images.stamp(index)  # This refuses what is not a plain file, on which a read could wait for ever.
            original = images.original(index)
            try:
                image = unsettled(original)
            except MemoryError as error:
                raise out_of_memory(images.location(index)) from error
            if image is not None:
                read, photos[suffix] = read + 1, -_MAX_KEYS
                yield image
            elif suffix in _PHOTO_SUFFIXES and photos[suffix] >= 0:
                photos[suffix] += 1
            else:
                read += 1
                plain += not isinstance(original, bytes) or original.startswith(b"\xff\xd8")
        # A row of a container or a user's item can be dear, and sets that begin with such photos stay so.
        if read == _MAX_IMAGES or read == plain == _MIN_IMAGES:
            return


def _spread(count: int) -> list[int]:
    """Indices of which any first few cover the whole set, and keep step with no pattern in it."""
    steps = np.arange(min(count, _MAX_KEYS)) * _GOLDEN_RATIO % 1
    return (steps.argsort().argsort() if count <= _MAX_KEYS else (steps * count).astype(int)).tolist()


def _range(values: np.ndarray) -> tuple[int, int]:
    """The lowest and highest value that fills a patch of 3 x 3 or a hundredth of the image, as no hot pixel does."""
    step = max(1, int((values.size / 250_000) ** 0.5))
    low, high = np.quantile(values[::step, ::step], [0.01, 0.99], method="nearest")
    if min(values.shape[:2]) >= 3:
        low, high = min(low, _patches(values, np.maximum).min()), max(high, _patches(values, np.minimum).max())
    # Specks on an even ground are all that such an image shows.
    return (int(low), int(high)) if low < high else (int(values.min()), int(values.max()))


def _patches(values: np.ndarray, pick: np.ufunc) -> np.ndarray:
    rows = pick(pick(values[:-2], values[1:-1]), values[2:])
    return pick(pick(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


def _levels(ranges: list[tuple[int, int]]) -> tuple[int, int] | None:
    if not ranges:
        return None
    odd = len(ranges) // 50  # A blank or saturated frame now and then must not set the scale.
    low, high = sorted(low for low, _ in ranges)[odd], sorted(high for _, high in ranges)[-1 - odd]
    top = 2 ** max(high.bit_length(), 8) - 1
    if low >= 0 and (2 * (high - low) >= top or low == high):
        return None if top == 65535 else (0, top)
    # Room for the images that were not looked at, and for those to come.
    margin = (high - low) // 20 + 1
    return low - margin if low < 0 else max(low - margin, 0), high + margin


def _thinned(bands: np.ndarray) -> np.ndarray:
    step = max(1, max(bands.shape[:2]) // 128)
    return bands[::step, ::step].copy()


def _thinned_image(image: Image.Image) -> np.ndarray:
    """As `_thinned`, without a copy of the whole."""
    step = max(1, max(image.size) // 128)
    size, shift = (-(-image.width // step), -(-image.height // step)), (1 - step) / 2
    return np.asarray(image.transform(size, Image.Transform.AFFINE, (step, 0, shift, 0, step, shift)))


def _lost_on_grounds(rgba: np.ndarray) -> np.ndarray:
    """For each ground, whether it would hide a good part of the drawing. A photo with clear corners is no drawing."""
    alpha = rgba[..., 3]
    is_drawing = (alpha < 128).mean() >= 0.1
    return np.array([is_drawing and 4 * alpha[is_faint(rgba, ground)].sum() > alpha.sum() for ground in _GROUNDS])
