"""Small image files and folders for tests."""

import io
import zlib

import numpy as np
from PIL import Image


def noise(seed, height=12, width=16):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def pixels_of(key):
    """The picture that `make_files` gives to a key."""
    return noise(zlib.crc32(key.encode()))


def make_files(root, *keys):
    """Write a different picture to each key: a PNG, whatever its extension."""
    for key in keys:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(encode(pixels_of(key)))
    return root


def make_classes(root, count=5, classes=("cat", "dog")):
    return make_files(root, *(f"{name}/{name}{number}.png" for name in classes for number in range(count)))


def contents(dataset):
    """(key, class name) for each sample, in order."""
    return [(dataset.key(index), dataset.classes[label]) for index, label in enumerate(dataset.labels)]
