"""Class maps in a pack: a PNG in the cell before the image, whose values count the classes of its label from 1."""

import io
from hashlib import sha256

import numpy as np
import pybase64
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from visgraft.core.errors import DataError
from visgraft.core.sample import UNLABELLED
from visgraft.data.formats.tsv.rows import TsvRows
from visgraft.data.images.decode import MAX_PIXELS
from visgraft.data.images.header import Size
from visgraft.data.targets.class_maps import ClassMap, MapSource

# In a label: the digest of the map's cell, so that opening need not read the maps.
MAP_KEY = "visgraft_map"


def map_cell(class_map: ClassMap, listed: list[int], size: Size) -> bytes:
    """The cell of a map at `size`. `listed` has the classes of the row's label, ascending."""
    values = np.zeros(max(listed, default=0) + 2, np.uint8 if len(listed) < 256 else np.uint16)
    values[listed] = np.arange(1, len(listed) + 1)  # The last entry stays 0, for what is unlabelled.
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, class_map.shape, strict=True)
    )
    Image.fromarray(values[class_map[rows][:, columns]]).save(buffer := io.BytesIO(), "PNG")
    return pybase64.b64encode(buffer.getvalue())


def cell_digest(cell: bytes) -> str:
    return sha256(cell).hexdigest()[:32]


class PackedMaps(MapSource):
    """`numbers` has the classes of the first label in their order, then those of the second, and so on."""

    def __init__(
        self, rows: TsvRows, lengths: NDArray[np.intc], numbers: NDArray[np.int64], digests: list[str]
    ) -> None:
        self._rows, self._numbers, self._starts = rows, numbers, np.append(0, lengths.cumsum())
        self._digests = np.array([digest.encode(errors="replace")[:32] for digest in digests])

    def __len__(self) -> int:
        return len(self._rows)

    def classes(self, index: int) -> NDArray[np.int64]:
        return self._numbers[self._starts[index] : self._starts[index + 1]]

    def digest(self, index: int) -> bytes:
        return bytes(self._digests[index])

    def read(self, index: int) -> ClassMap:
        cell, size = self._rows.cell_before_image(index).encode(), self._rows.image_size(index)
        try:
            if cell_digest(cell).encode() != self.digest(index):
                raise ValueError("it is not the one that the label names")
            # `Image.open` has a lower limit of size than images have here.
            with PngImagePlugin.PngImageFile(io.BytesIO(pybase64.b64decode(cell, validate=True))) as png:
                if png.size[::-1] != size or png.width * png.height > MAX_PIXELS or len(png.getbands()) > 1:
                    raise ValueError("it does not fit the image")
                values = np.asarray(png)
            if values.max() > len(classes := self.classes(index)):
                raise ValueError("it has more classes than the label")
        except (ValueError, SyntaxError, OSError) as error:
            raise DataError(
                f"cannot read the mask in {self._rows.location(index)}: {error}. Pack the data again."
            ) from error
        return np.append(UNLABELLED, classes).astype(np.int16).take(values)
