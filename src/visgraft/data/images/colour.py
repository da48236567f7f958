"""Colour profiles and transparency: from an 8-bit image of any mode to sRGB."""

import io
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


def to_srgb(image: Image.Image, profile: bytes | None, rules: PixelRules) -> Pixels:
    """`image` has 8 bits a channel. It is converted from `profile`, then laid over the ground."""
    alpha = None
    mode = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if rules.revision == 1 or not has_unused_alpha(image):
            alpha = image.getchannel("A")
    if transform := profile_transform(profile, mode, rules):
        image = transform.point(image if image.mode == mode else image.convert(mode))
    if alpha is not None and alpha.getextrema() != (255, 255):
        image.putalpha(alpha)
        ground = _visible_ground(np.asarray(image), rules)
        image = Image.alpha_composite(Image.new("RGBA", image.size, (ground, ground, ground)), image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def has_unused_alpha(rgba: Image.Image) -> bool:
    """Whether it would hide all of a picture. Some writers leave the fourth band at 0, or take 1 for opaque."""
    return bool(np.asarray(rgba.getchannel("A")).max() <= 1 and not _is_even(np.asarray(rgba)[..., :3]))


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


def _visible_ground(rgba: Pixels, rules: PixelRules) -> int:
    """The set's ground, unless all of the drawing would be lost on it."""
    drawn = rgba[..., 3] > 0
    # Nearly every image shows in a few of its rows that it is not lost.
    for rows in (slice(None, None, 16), slice(None)):
        if (drawn[rows] & ~is_faint(rgba[rows], rules.ground)).any():
            return rules.ground
    return second_ground(rules) if drawn.any() else rules.ground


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
