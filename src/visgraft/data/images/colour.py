"""Colour profiles and transparency: from an 8-bit image of any mode to sRGB."""

import io
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from visgraft.core.pixel_rules import PixelRules
from visgraft.core.sample import Pixels

# A colour whose channels all lie this near to the ground's is hard to tell from it.
FAINT = 32

_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
# The many profiles that are called sRGB differ by up to this much.
_ROUNDING = 2
_STRIP_PIXELS = 2**21


def to_srgb(image: Image.Image, profile: bytes | None, rules: PixelRules) -> Pixels:
    """`image` has 8 bits a channel. It is converted from `profile`, then laid over the ground."""
    mode = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    transform = profile_transform(profile, mode, rules)
    is_transparent = image.has_transparency_data
    uses_alpha = is_transparent and not is_opaque(image) and (rules.revision == 1 or not has_unused_alpha(image))

    def converted() -> Iterator[Image.Image]:
        for strip in _strips(image, "RGBA" if is_transparent else image.mode):
            colours = transform.point(_in_mode(strip, mode)) if transform else strip
            if uses_alpha and transform:
                colours.putalpha(strip.getchannel("A"))
            yield colours

    ground = (_visible_ground(map(np.asarray, converted()), rules),) * 3 if uses_alpha else None
    pixels, top = np.empty((image.height, image.width, 3), np.uint8), 0
    for strip in converted():
        flat = Image.alpha_composite(Image.new("RGBA", strip.size, ground), strip) if ground else strip
        pixels[top : top + strip.height] = np.asarray(_in_mode(flat, "RGB"))
        top += strip.height
    return pixels


def is_opaque(image: Image.Image) -> bool:
    return all(strip.getchannel("A").getextrema() == (255, 255) for strip in _strips(image, "RGBA"))


def has_unused_alpha(image: Image.Image) -> bool:
    """Whether it would hide all of a picture. Some writers leave the fourth band at 0, or take 1 for opaque."""
    if any(np.asarray(strip.getchannel("A")).max() > 1 for strip in _strips(image, "RGBA")):
        return False
    first = np.asarray(image.crop((0, 0, 1, 1)).convert("RGBA"))[..., :3]
    return any((np.asarray(strip)[..., :3] != first).any() for strip in _strips(image, "RGBA"))


def _strips(image: Image.Image, mode: str) -> Iterator[Image.Image]:
    """Each step copies what it works on, so a large image goes through them a few rows at a time."""
    rows = max(1, _STRIP_PIXELS // max(image.width, 1))
    for top in range(0, image.height, rows):
        box = (0, top, image.width, min(top + rows, image.height))
        yield _in_mode(image if rows >= image.height else image.crop(box), mode)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def is_alpha(bands: np.ndarray) -> bool:
    """Whether a fourth band that nothing declares is transparency. That is mostly all or nothing, and light is not."""
    band = bands[..., 3]
    if ((band == 0) | (band == np.iinfo(band.dtype).max)).mean() < 0.5:
        return False
    # The zeros may be the border of an aerial photo. Light seldom stays at its highest value.
    return bool(10 * (band == band.max()).sum() >= (band > 0).sum() or _is_even(bands[band > 0][None, :, :3]))


def _is_even(colours: np.ndarray) -> bool:
    return bool((colours == colours[0, 0]).all())


def profile_transform(profile: bytes | None, mode: str, rules: PixelRules) -> ImageCms.ImageCmsTransform | None:
    """The conversion to sRGB of an image of `mode`, or None if its pixels stay as they are."""
    return _transform(profile, mode) if rules.profiles and profile and isinstance(profile, bytes) else None


def is_faint(rgba: Pixels, ground: int) -> np.ndarray:
    """For each pixel, whether its colour is lost on `ground`."""
    near = np.abs(np.arange(256) - ground) <= FAINT
    return near[rgba[..., 0]] & near[rgba[..., 1]] & near[rgba[..., 2]]


def second_ground(rules: PixelRules) -> int:
    """The grey behind a drawing that would be lost on the usual one."""
    return rules.ground if rules.revision == 1 else 0 if rules.ground >= 128 else 255


def _visible_ground(strips: Iterable[Pixels], rules: PixelRules) -> int:
    """The set's ground, unless all of the drawing would be lost on it."""
    is_blank = True
    for rgba in strips:
        drawn = rgba[..., 3] > 0
        # Nearly every image shows in a few of its rows that it is not lost.
        for rows in (slice(None, None, 16), slice(None)):
            if (drawn[rows] & ~is_faint(rgba[rows], rules.ground)).any():
                return rules.ground
        is_blank &= not drawn.any()
    return rules.ground if is_blank else second_ground(rules)


@lru_cache(maxsize=64)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _MODES.get(source.profile.xcolor_space.strip()) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):  # Viewers too show an image with a broken profile as it is.
        return None
    if mode == "CMYK":
        return transform
    steps = np.arange(0, 256, 15, dtype=np.uint8)
    chart = Image.fromarray(np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(len(steps), -1, 3))
    chart = chart.convert(mode)
    change = np.abs(np.asarray(transform.point(chart), int) - np.asarray(chart.convert("RGB")))
    return transform if change.max() > _ROUNDING else None
