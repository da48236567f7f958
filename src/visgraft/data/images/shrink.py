"""A smaller copy of an image file, to which any pixel rules can still be applied."""

import io

import numpy as np
from PIL import Image

from visgraft.data.images.decode import turned
from visgraft.data.images.depth import Deep, without_holes
from visgraft.data.images.header import Size
from visgraft.data.images.pixels import unsettled
from visgraft.data.images.tiff import encode_tiff


def shrunk_unsettled(encoded: bytes, orientation: int, size: Size) -> bytes | None:
    """An upright TIFF of a deep image, or PNG of a transparent one. None if no levels or ground bear on it."""
    image = unsettled(encoded)
    if isinstance(image, Image.Image):
        small = Image.fromarray(turned(np.asarray(image), orientation)).resize(size[::-1], Image.Resampling.LANCZOS)
        small.save(file := io.BytesIO(), "PNG", icc_profile=image.info.get("icc_profile"))
        return file.getvalue()
    if image is None or not image.takes_levels:
        return None

    def resized(band: np.ndarray) -> np.ndarray:
        # Lanczos would overshoot the type's range.
        upright = Image.fromarray(turned(band, orientation).astype(np.float32))
        return np.asarray(upright.resize(size[::-1], Image.Resampling.BOX), np.float64)

    values = np.dstack([resized(band) for band in np.moveaxis(without_holes(image.values, image.holes), 2, 0)])
    limits = np.iinfo(image.values.dtype)
    values = np.rint(values).clip(limits.min, limits.max).astype(image.values.dtype)
    alpha = None if image.alpha is None else np.rint(resized(image.alpha)).astype(np.uint8)
    holes = None
    if image.holes is not None and (mostly := resized(image.holes) >= 0.5).any():
        holes, values[mostly] = mostly, image.values[image.holes][0]
    return encode_tiff(Deep(values, image.top, alpha, holes, image.profile))
