"""The few hundred bytes of an image by which its near-copies are found."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visgraft.core.sample import Pixels
from visgraft.data.images.decode import turned
from visgraft.data.images.jpeg import read_jpeg_header, reduction

SIDE, COLOUR_SIDE = 16, 4
THUMBNAIL_BYTES = SIDE**2 + 3 * COLOUR_SIDE**2
# The shorter side down to which a JPEG may be decoded for it.
DECODED_SIDE = 28

# A row for each image: its grey levels, squashed to a square, and then its colours at a quarter of that side.
Thumbnails = NDArray[np.uint8]


def thumbnail(pixels: Pixels, encoded: bytes = b"") -> bytes:
    """`encoded` is the file, if the `pixels` were decoded from it with `DECODED_SIDE`."""
    height, width, _ = pixels.shape
    top, bottom, left, right = _padding(encoded)
    box = (left, top, width - right, height - bottom)
    # Other files are reduced as a JPEG is, so that a copy in another format gets the same blur.
    factor = reduction(height, width, DECODED_SIDE) if read_jpeg_header(encoded) is None else 1
    reduced, (left, top, right, bottom) = Image.fromarray(pixels).reduce(factor), (each / factor for each in box)
    small = reduced.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, right, bottom), reducing_gap=4)
    return small.convert("L").tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()


def greys(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """(count, SIDE * SIDE)."""
    return thumbnails[:, : SIDE**2].astype(np.float32)


def colours(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """(count, COLOUR_SIDE * COLOUR_SIDE, 3)."""
    return thumbnails[:, SIDE**2 :].reshape(-1, COLOUR_SIDE**2, 3).astype(np.float32)


def _padding(encoded: bytes) -> tuple[float, float, float, float]:
    """A reduced JPEG ends in a whole pixel for what was a part of one. That would shift it against its copies."""
    if (header := read_jpeg_header(encoded)) is None:
        return 0, 0, 0, 0
    factor = reduction(header.height, header.width, DECODED_SIDE)
    below, beside = -header.height % factor / factor, -header.width % factor / factor
    edges = turned(np.array([[0, 0, 0], [0, 0, beside], [0, below, 0]]), header.orientation).tolist()
    return edges[0][1], edges[2][1], edges[1][0], edges[1][2]
