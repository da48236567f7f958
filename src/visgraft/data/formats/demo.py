"""The `demo` dataset: shapes that the package draws itself, so that a first run needs no data."""

import colorsys
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from visgraft.core.console import log
from visgraft.core.errors import WriteError
from visgraft.core.files import cache_folder
from visgraft.core.rng import uniform

CLASSES = ("cross", "disc", "ring", "star", "triangle")

# The name changes whenever the drawings do.
_FOLDER_NAME = "shapes-1"
_IMAGES_PER_CLASS = {"train": 64, "val": 16}
_SIDE = 96
_OVERSAMPLING = 3


def demo_folder() -> Path:
    """The demo's image folder in the cache. It is drawn on first use."""
    folder = cache_folder("demo") / _FOLDER_NAME
    if not all((folder / key).is_file() for key in _keys()):
        try:
            _write_folder(folder)
        except OSError as error:
            raise WriteError(
                f"cannot write the demo images to {folder}: {error.strerror or error}. "
                "Set VISGRAFT_CACHE to a folder that you can write to."
            ) from error
    log.info("The demo is %d pictures of shapes drawn by visgraft, not photos. They are in %s", len(_keys()), folder)
    return folder


def _keys() -> list[str]:
    return [
        f"{split}/{shape}/{number:03}.png"
        for split, count in _IMAGES_PER_CLASS.items()
        for shape in CLASSES
        for number in range(count)
    ]


def _write_folder(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".drawing-", dir=folder.parent) as scratch:
        drawn = Path(scratch, _FOLDER_NAME)
        for index, key in enumerate(_keys()):
            (drawn / key).parent.mkdir(parents=True, exist_ok=True)
            _draw(key.split("/")[1], index).save(drawn / key, compress_level=1)
        try:
            drawn.rename(folder)
        except OSError:
            # Another process was quicker, or a cache cleaner took some of the files. Either way, fill the gaps.
            for key in _keys():
                if not (folder / key).is_file():
                    (folder / key).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(drawn / key, folder / key)


def _draw(shape: str, index: int) -> Image.Image:
    """A bright shape of any colour, size and place, a little tilted, on a dark and mottled ground."""
    hue, saturation, size, x, y, tilt = uniform(0, 0, [index], "demo shape", 6)[0].tolist()
    side = _SIDE * _OVERSAMPLING
    ground = (20 + 70 * uniform(0, 0, [index], "demo ground", 48)).astype(np.uint8).reshape(4, 4, 3)
    image = Image.fromarray(ground).resize((side, side), Image.Resampling.BILINEAR)
    colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.2 + 0.4 * saturation, 1.0))
    radius = side * (0.28 + 0.1 * size)
    centre = side * (0.42 + 0.16 * x), side * (0.42 + 0.16 * y)

    def corners(count: int, inner: float = 1.0) -> list[tuple[float, float]]:
        angles = [math.tau * (corner / count + 0.1 * (tilt - 0.5)) for corner in range(count)]
        reaches = [radius * (inner if corner % 2 else 1.0) for corner in range(count)]
        return [
            (centre[0] + reach * math.sin(angle), centre[1] - reach * math.cos(angle))
            for angle, reach in zip(angles, reaches, strict=True)
        ]

    pen = ImageDraw.Draw(image)
    if shape == "cross":
        ends = corners(4)
        pen.line(ends[0::2], colour, round(radius * 0.35))
        pen.line(ends[1::2], colour, round(radius * 0.35))
    elif shape == "disc":
        pen.circle(centre, radius, colour)
    elif shape == "ring":
        pen.circle(centre, radius, outline=colour, width=round(radius * 0.25))
    else:
        pen.polygon(corners(10, inner=0.42) if shape == "star" else corners(3), colour)
    return image.reduce(_OVERSAMPLING)
