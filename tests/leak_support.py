"""Pictures with copies, near-copies and look-alikes."""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

import visgraft


def scene(number, side=96):
    """A smooth picture that is like no other number's."""
    cells = np.random.default_rng([7, number]).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(cells).resize((side, side), Image.Resampling.BICUBIC)


def part(number, jitter=2, stamp=False):
    """One more part on a production line: the same plate, a little shifted, with a speck or a stamp of its own."""
    rng, image = np.random.default_rng([8, number]), Image.new("RGB", (96, 96), (90, 90, 95))
    pen, (x, y) = ImageDraw.Draw(image), 48 + rng.integers(-jitter, jitter + 1, 2)
    pen.ellipse((x - 30, y - 30, x + 30, y + 30), fill=(190, 190, 180))
    pen.rectangle((x - 8, y - 15, x + 8, y + 3), fill=(40, 40, 40))
    for left, top in np.array([x, y]) + rng.integers(-20, 17, (4 if stamp else number % 2, 2)):
        pen.ellipse((left, top, left + 3, top + 3), fill=(60, 50, 50))
    return Image.fromarray((np.asarray(image) + rng.normal(0, 4, (96, 96, 3))).clip(0, 255).astype(np.uint8))


CHANGES = {
    "saved again": lambda image, shot: image,
    "resized": lambda image, shot: image.resize((96 - 17 * shot, 96 - 17 * shot)),
    "shifted": lambda image, shot: image.crop((3 * shot, 2 * shot, 88 + 3 * shot, 88 + 2 * shot)),
    "cropped": lambda image, shot: image.crop((4 * shot, 2 * shot, 96 - 2 * shot, 96 - 4 * shot)),
    "mirrored": lambda image, shot: image.transpose((0, 1, 2)[shot]),
    "turned": lambda image, shot: image.rotate(9 * shot - 9, Image.Resampling.BILINEAR),
    "darkened": lambda image, shot: ImageEnhance.Brightness(image).enhance(1 - 0.15 * shot),
}


def save(image, path, quality=90):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=quality)
    return path


def draw_scenes(folder, numbers, ending="png"):
    for number in numbers:
        save(scene(number), folder / "ab"[number % 2] / f"{number}.{ending}")
    return folder


def draw_shots(folder, change, objects=30):
    """Three shots of each object, under names that give nothing away. Returns the object of each key."""
    owners, names = {}, iter(np.random.default_rng(0).permutation(3 * objects))
    for number in range(objects):
        for shot in range(3):
            owners[key := f"{'ab'[number % 2]}/{next(names)}.jpg"] = number
            save(change(scene(number), shot), folder / key, 90 - 10 * shot)
    return owners


def sides(data, **options):
    return [visgraft.open_dataset(data, split, **options).key_list() for split in ("train", "val")]


def on_both_sides(data, owner, **options):
    train, val = ({owner(key) for key in keys} for keys in sides(data, **options))
    return train & val
