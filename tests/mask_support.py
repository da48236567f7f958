"""Small photos with masks."""

import io

import numpy as np
from PIL import Image

SIZE = (24, 32)


def photo(number, size=SIZE):
    """Textured, with its number in the mean of the red channel."""
    pixels = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
    pixels[..., 0] = 20 * number
    return pixels


def number_of(sample):
    return round(float(sample.image[..., 0].mean()) / 20)


def class_map(number, classes=3):
    values = np.zeros(SIZE, np.uint8)
    values[:8, : 3 + 2 * number], values[16:] = 1, classes - 1
    return values


def encoded(content, kind="PNG", **options):
    (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(
        out := io.BytesIO(), kind, **options
    )
    return out.getvalue()


def save(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    else:
        path.write_bytes(encoded(content, Image.registered_extensions()[path.suffix.lower()], **options))
    return path


def make_pairs(root, numbers=(1, 2, 3), photos="images/{}.jpg", masks="masks/{}.png", mask=class_map):
    for number in numbers:
        if photos:
            save(root / photos.format(*[number] * 3), photo(number))
        if masks:
            save(root / masks.format(*[number] * 3), mask(number))
    return root


def with_palette(values, colours):
    image = Image.fromarray(values)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def maps_of(dataset):
    return {number_of(sample): sample.class_map.tolist() for sample in dataset}


def expected(numbers=(1, 2, 3), classes=(0, 1, 2)):
    """`classes` has what each value of `class_map` is to become."""
    return {number: np.array(classes)[class_map(number, len(classes))].tolist() for number in numbers}
