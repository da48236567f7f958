"""The values in one mask, and whether they can be classes."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import DEFAULT_RULES
from visgraft.data.images.decode import opened, out_of_memory, pillow_orientation, turned

GREY = 0x010101
MAX_VALUES = 1024
_FEW_VALUES, _MANY_VALUES = 8, 64
# How far JPEG moves a value within an even area, and beside an edge.
_DRIFT, _RIPPLE = 16, 48
_LOSSLESS = "Save the original mask as PNG, and resize it only by nearest neighbour."

Values = NDArray[np.integer]
Kind = Literal["grey", "bits", "palette", "colour"]


class Mask(NamedTuple):
    """`values` are upright. A colour is one number, 0xRRGGBB, there and in `palette`."""

    values: Values
    kind: Kind
    palette: Values | None = None
    is_lossy: bool = False


class Seen(NamedTuple):
    """What opening keeps of a mask.

    Attributes:
        values: Ascending.
        colours: That of each value, for a palette.
        is_trimmed: Whether the palette has no other colours, as after a program has made the file smaller.
        halves: 0, 255 or both, if the mask may be black and white with blurred edges: what it then has.
        blur: If it is no more than that, the message for where other masks have more classes.
    """

    kind: Kind
    values: tuple[int, ...]
    colours: tuple[int, ...] = ()
    is_trimmed: bool = False
    halves: tuple[int, ...] = ()
    blur: str = ""


def decode_mask(encoded: bytes, location: str) -> Mask:
    try:
        with opened(encoded, location) as image:
            image.load()
            is_lossy = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and b"VP8L" not in encoded[:4096])
            mask = pillow_mask(image, location, is_lossy=is_lossy)
            return mask._replace(values=turned(mask.values, pillow_orientation(image, DEFAULT_RULES)))
    except DataError:
        raise
    except MemoryError as error:
        raise out_of_memory(location) from error
    except Exception as error:  # On damaged files Pillow's readers raise errors of almost any type.
        raise DataError(
            f"cannot decode the mask {location}: it is damaged, or no usual image. Save it as PNG."
        ) from error


def pillow_mask(image: Image.Image, location: str, *, is_lossy: bool = False) -> Mask:
    if image.mode == "P":
        palette = np.array([*(image.getpalette() or []), *bytes(768)][:768])
        return Mask(np.asarray(image), "palette", _packed(palette.reshape(-1, 3)))
    if len(image.getbands()) > 1 and image.mode != "RGB":
        image = image.convert("RGBA")
    return array_mask(np.asarray(image), location, is_lossy=is_lossy)


def array_mask(array: np.ndarray, location: str, *, is_lossy: bool = False) -> Mask:
    """From (height, width), or that with RGB or RGBA."""
    if array.ndim == 3 and array.shape[2] == 4:
        colours, alpha = array[..., :3], array[..., 3]
        drawn = colours[alpha > 0]
        # A brush's layer says all in its transparency.
        is_stencil = alpha.min() == 0 and (not drawn.any() or drawn.min() == 255)
        array = alpha if is_stencil else colours * (alpha[..., None] > 127)
    if array.ndim == 3:
        red, green, blue = (array[..., channel].astype(np.int16) for channel in range(3))
        if max(np.abs(red - green).max(), np.abs(blue - green).max()) > _DRIFT * is_lossy:
            return Mask(_packed(array), "colour", is_lossy=is_lossy)
        array = array[..., 1]
    if array.dtype == bool:
        return Mask(array.astype(np.uint8), "bits")
    if array.dtype.kind == "f":
        if not (np.abs(array) < 2**31).all() or (array != array.round()).any():
            raise DataError(f"the mask {location} has fractions, which are no classes. {_LOSSLESS}")
        array = array.astype(np.int32)
    return Mask(array, "grey", is_lossy=is_lossy)


def _packed(colours: np.ndarray) -> Values:
    return colours[..., 0].astype(np.int32) << 16 | colours[..., 1].astype(np.int32) << 8 | colours[..., 2]


def runs_of(values: Values) -> tuple[Values, NDArray[np.intp]]:
    """The value and the length of each stretch along the rows. A mask has far fewer of those than pixels."""
    flat = values.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return flat[starts], np.diff(starts, append=len(flat))


def halved(values: Values) -> Values:
    return np.where(values > 127, np.uint8(255), np.uint8(0))


def examine(mask: Mask, location: str, *, any_count: bool = False) -> Seen:
    """Raises if compression or resizing has mixed the classes. With `any_count`, each object may have a value."""
    found = np.unique(runs_of(mask.values)[0])
    colours = () if mask.palette is None else tuple(mask.palette[found].tolist())
    is_trimmed = mask.palette is not None and found[-1] < len(found) and not mask.palette[len(found) :].any()
    seen = Seen(mask.kind, tuple(found.tolist()), colours, bool(is_trimmed))
    cause = "lossy compression, such as JPEG's," if mask.is_lossy else "smooth resizing or an earlier JPEG"
    fault = f"the mask {location} has {len(found):,} different values: {cause} has mixed its classes. {_LOSSLESS}"
    is_grey = mask.kind == "grey" or (mask.kind == "palette" and colours == tuple(each * GREY for each in seen.values))
    between = np.count_nonzero((found > 31) & (found < 255))
    if (
        is_grey
        and 0 <= found[0] <= found[-1] < 256
        and (between or mask.is_lossy)
        and _is_two_toned(mask.values.astype(np.uint8), is_lossy=mask.is_lossy)
    ):
        seen = seen._replace(halves=tuple(np.unique(halved(found)).tolist()))
        if mask.is_lossy or between > 2:
            return seen._replace(blur=fault)
    if mask.is_lossy or (len(found) > _FEW_VALUES and _is_blurred(mask.values, found)):
        raise DataError(fault)
    if len(found) > MAX_VALUES and not any_count:
        raise DataError(
            f"the mask {location} has {len(found):,} different values, past the limit of {MAX_VALUES:,}. If each "
            "object has its own, pass --format masks:binary to take all for one class."
        )
    return seen


def _is_two_toned(values: Values, *, is_lossy: bool) -> bool:
    """Whether the mask is black and white but for its edges."""
    is_between = (values > _RIPPLE) & (values < 255 - _RIPPLE)
    if 0 < values.max() < 128 or is_between.mean() > 0.4 or _all_around(_all_around(is_between)).any():
        return False
    solid = _solid(values)
    return not ((solid > _DRIFT) & (solid < 255 - _DRIFT)).any() and not _has_dark_classes(values, is_lossy=is_lossy)


def _has_dark_classes(values: Values, *, is_lossy: bool) -> bool:
    """Whether what looks black is class numbers. JPEG makes all of its black blocks even, and gives them one value."""
    rows, columns = (side // 8 for side in values.shape)
    blocks = values[: 8 * rows, : 8 * columns].reshape(rows, 8, columns, 8)
    highest = blocks.max(axis=1, initial=0).max(axis=2, initial=0)
    is_dark, is_even = highest < _RIPPLE, highest == blocks.min(axis=1, initial=255).min(axis=2, initial=255)
    even = highest[is_dark & is_even]
    # A smooth edge may just touch a block.
    is_uneven = is_lossy and np.count_nonzero(is_dark & ~is_even) > 0.1 * np.count_nonzero(is_dark)
    return bool(is_uneven or np.bincount(even, minlength=1).max() < 0.99 * len(even))


def _is_blurred(values: Values, found: Values) -> bool:
    """Whether most values fill no area, but only lie between others."""
    thin = np.setdiff1d(found, _solid(values))
    if 3 * len(thin) <= 2 * len(found):
        return False
    is_numbered = found[0] >= 0 and found[found != 255][-1] < _MANY_VALUES
    return len(found) > _MANY_VALUES or (not is_numbered and bool(np.isin(values, thin).mean() < 0.25))


def _solid(values: Values) -> Values:
    """The values that fill a square of 3 x 3 somewhere."""
    middle = values[:, 1:-1]
    is_even = (middle == values[:, :-2]) & (middle == values[:, 2:])
    is_square = (
        is_even[:-2] & is_even[1:-1] & is_even[2:] & (middle[1:-1] == middle[:-2]) & (middle[1:-1] == middle[2:])
    )
    inner = middle[1:-1][is_square]
    return np.unique(runs_of(inner)[0]) if len(inner) else inner


def _all_around(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    rows = flags[:-2] & flags[1:-1] & flags[2:]
    return rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:]
