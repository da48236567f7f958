"""Images of more than 8 bits a channel: their values, and those as 8 bits."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from visgraft.core.console import log
from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import PixelRules

_WHITE_IS_ZERO = 0
_CODESTREAM = b"\xff\x4f\xff\x51"
_LEAST_ALPHA = 64
_warned: set[tuple[int, int]] = set()


class Deep(NamedTuple):
    """An image's values as its file holds them.

    Attributes:
        values: (height, width, 1 or 3), brighter where higher.
        top: White as the file declares it.
        alpha: uint8 (height, width).
        holes: bool (height, width), true where the file says that nothing was measured.
    """

    values: np.ndarray
    top: int = 65535
    alpha: np.ndarray | None = None
    holes: np.ndarray | None = None
    profile: bytes | None = None
    orientation: int = 1

    @property
    def takes_levels(self) -> bool:
        return self.values.dtype.kind != "f" and self.values.dtype != np.uint8


def deep_grey(image: Image.Image, rules: PixelRules) -> Deep | None:
    """The values of a grey image of integers or floats, or None for one of 8 bits."""
    if not image.mode.startswith(("I", "F")):
        return None
    values, top, alpha = np.asarray(image), 1 if image.mode == "F" else 65535, None
    if "transparency" in image.info:
        alpha = np.where(values == image.info["transparency"], 0, 255).astype(np.uint8)
    if rules.revision > 1 and (tags := getattr(image, "tag_v2", None)):
        top = min(top, 2 ** tags.get(BITSPERSAMPLE, (16,))[0] - 1)
        if values.dtype == np.int32 and tags.get(SAMPLEFORMAT, (1,))[0] == 1:
            values = values.view(np.uint32)
        if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
            values = top - values
    return Deep(values[..., None], top, alpha, profile=image.info.get("icc_profile"))


def deep_colour(image: Image.Image, encoded: bytes) -> Deep | None:
    """The values of a PNG, PPM or JPEG 2000 with several deep channels, of which Pillow keeps only 8 bits.

    `image` is the file `encoded`, not yet loaded.
    """
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.mode not in ("LA", "RGB", "RGBA"):
        return None
    tile = image.tile[0]
    if tile.codec_name == "ppm" and isinstance(tile.args, tuple) and (top := int(tile.args[-1])) > 255:
        stored = np.frombuffer(encoded, ">u2", image.height * image.width * 3, tile.offset)
        bands = np.rint(stored * (65535 / top)).clip(0, 65535).astype(np.uint16)  # As Pillow scales grey.
    elif image.format == "PNG" and str(tile.args).endswith(";16B"):
        from imagecodecs import png_decode

        bands = png_decode(encoded)
    elif image.format == "JPEG2000" and 8 < (bits := encoded[encoded.index(_CODESTREAM) + 42] % 128 + 1) <= 16:
        from imagecodecs import jpeg2k_decode

        stored = jpeg2k_decode(encoded, planar=False)
        unsigned = stored.astype(np.int32) + (stored.dtype.kind == "i") * 2 ** (bits - 1)
        bands = (unsigned << 16 - bits).astype(np.uint16)  # As Pillow scales grey.
    else:
        return None
    bands = bands.reshape(image.height, image.width, -1)
    colours = 3 if bands.shape[2] >= 3 else 1
    alpha = (bands[..., colours] >> 8).astype(np.uint8) if bands.shape[2] > colours else None
    return Deep(bands[..., :colours], alpha=alpha, profile=image.info.get("icc_profile"))


def without_holes(values: np.ndarray, holes: np.ndarray | None) -> np.ndarray:
    """The values with a middling one in the holes, so that their range is that of the scene."""
    if holes is None or holes.all() or not holes.any():
        return values
    rest = values[~holes]
    middle = np.quantile(rest[:: len(rest) // 10_000 + 1], 0.5, axis=0, method="nearest")
    return np.where(holes[..., None], middle, values)


def scene(deep: Deep) -> np.ndarray | None:
    """The values without what is not measured, whether the file says so or not. None if nothing is left."""
    holes = deep.holes
    if deep.alpha is not None and deep.alpha.max() >= _LEAST_ALPHA:
        holes = deep.alpha == 0 if holes is None else holes | (deep.alpha == 0)
    if holes is not None and holes.all():
        return None
    values = without_holes(deep.values, holes)
    # Fill is one value far from all the others. It reaches the image's edge, or is a value that nothing measures.
    for fill in sorted({int(values.min()), int(values.max())}):
        is_fill = values == fill
        is_likely = fill <= 0 or fill == np.iinfo(values.dtype).max or is_fill[[0, -1]].any()
        if (is_likely or is_fill[:, [0, -1]].any()) and (rest := values[~is_fill]).size:
            low, high = map(int, np.quantile(rest[:: rest.size // 10_000 + 1], [0.001, 0.999], method="nearest"))
            if 0 < 4 * (high - low) < max(low - fill, fill - high):
                values = without_holes(values, is_fill.any(axis=2))
    return values


def narrowed(deep: Deep, location: str, rules: PixelRules) -> Image.Image:
    """The image with 8 bits a channel. Pillow's own conversion clips, so that nearly all turns white."""
    values, are_floats = deep.values, deep.values.dtype.kind == "f"
    if deep.holes is not None:
        values = np.where(deep.holes[..., None], 0, values)
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    if rules.levels and deep.takes_levels:
        black, white = rules.levels
        values = (values.astype(np.float64 if values.itemsize > 2 else np.float32) - black).clip(0, white - black)
    else:
        black, white = 0, deep.top
        if not 0 <= values.min() <= values.max() <= white:
            raise DataError(
                f"cannot decode {location}: its {'floating-point ' * are_floats}values run from {values.min()} to "
                f"{values.max()}, outside 0 to {white}, so black and white are unknown. Save it with 8 or 16 bits."
            )
    pixels = np.rint(values * np.float32(255 / (white - black))).astype(np.uint8)
    if deep.holes is not None:
        pixels[deep.holes] = 0
    if location and rules.revision > 1 and deep.takes_levels and (black, white) not in _warned:
        _warn_if_lost(deep, black, white, location)
    # Beside colours of 10 to 14 bits, a band that stays as low is light, or opaque at their depth. It would hide all.
    if deep.alpha is not None and not (rules.levels and deep.takes_levels and deep.alpha.max() < _LEAST_ALPHA):
        pixels = np.dstack([pixels, deep.alpha])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _warn_if_lost(deep: Deep, black: int, white: int, location: str) -> None:
    """Say once that images are on another scale than a model's or a set's."""
    step = max(4, min(deep.values.shape[:2]) // 64)
    values, alpha, holes = (None if a is None else a[::step, ::step] for a in (deep.values, deep.alpha, deep.holes))
    if values is None or (thinned := scene(Deep(values, alpha=alpha, holes=holes))) is None:
        return
    low, high = int(thinned.min()), int(thinned.max())
    is_clipped = ((thinned < black) | (thinned > white)).mean() > 0.5
    is_dark = black == 0 and 255 < high <= white // 16
    if (is_clipped or is_dark) and low < high:
        _warned.add((black, white))
        log.warning(
            "%s has values from about %d to %d, but black is %d and white is %d here, so little of it shows. "
            "Save it, and others like it, on the scale of the training images.", location, low, high, black, white,
        )  # fmt: skip
