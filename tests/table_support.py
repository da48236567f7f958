"""Small label tables whose tags and values can be read off the pictures."""

import csv

import numpy as np
import torch
from PIL import Image
from training_support import tiny

TAGS = ["blue", "green", "red"]
TARGETS = ["price", "share"]


def write_table(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _draw(folder, levels, rng):
    """A picture for each row of `levels`, whose channels are that bright. Every fourth is for validation."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, level in enumerate(levels):
        pixels = rng.normal(40 + 170 * level, 10, (*rng.integers(20, 40, 2), 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return [(f"{number}.png", "val" if number % 4 == 3 else "train") for number in range(len(levels))]


def draw_tagged(folder, count=60, seed=0, wrong=0.1):
    """An image has a colour's tag if that channel is bright, but for a `wrong` share of the labels."""
    rng = np.random.default_rng(seed)
    bright = rng.random((count, 3)) < (0.5, 0.4, 0.3)
    tags = (bright ^ (rng.random(bright.shape) < wrong)).astype(int)
    rows = [(*place, *row) for place, row in zip(_draw(folder, bright[:, ::-1], rng), tags, strict=True)]
    return write_table(folder / "tags.csv", ["image", "split", *TAGS], rows)


def draw_valued(folder, count=60, seed=0):
    """`price` grows exponentially with red, into the millions, and `share` is a small fraction that follows blue."""
    rng = np.random.default_rng(seed)
    levels = rng.random((count, 3))
    values = np.column_stack([1e5 * np.exp(4 * levels[:, 0]), (levels[:, 2] - 0.3) / 1000])
    rows = [(*place, *row) for place, row in zip(_draw(folder, levels, rng), values.tolist(), strict=True)]
    return write_table(folder / "values.csv", ["image", "split", *TARGETS], rows)


def validation_of(table, columns):
    """The paths of a table's validation images, and their truth."""
    rows = sorted((row for row in read_table(table) if row["split"] == "val"), key=lambda row: row["image"])
    return [table.parent / row["image"] for row in rows], np.array(
        [[row[name] for name in columns] for row in rows], float
    )


def pretrained():
    """Arguments for `training_support.train` under which the head is fitted, on features that keep the colours."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        weights = tiny(10).state_dict()
    for name in ("layer1.0", "layer10.0"):
        weights[f"{name}.weight"][:3] = torch.eye(3, weights[f"{name}.weight"].shape[1])[..., None, None] / 9
        weights[f"{name}.bias"][:3] = 2
    return {"weights": weights}


FITTED = ["model.pretrained=true", "optim.lr=0.001"]
