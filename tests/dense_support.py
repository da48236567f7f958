"""Scenes of coloured rectangles with their boxes or masks, and a tiny backbone to put our heads on."""

import json
import math
from pathlib import Path
from unittest.mock import patch

import numpy as np
from detection_support import COLOURS, draw_scenes
from ladder_support import Job, save_weights
from PIL import Image
from safetensors.numpy import save_file

from visgraft.tasks import dense_recipe
from visgraft.training.ladder import dense

TASKS = ["detect", "segment"]
STORED = Path(__file__).parent / "fixtures" / "dense_v2.json"


def ripple(shape, phase=0):
    """Stands in for weights and pixels, which are too many to commit."""
    steps = np.arange(math.prod(shape), dtype=np.int64) + phase
    return ((steps * steps * 31 + steps * 7919) % 1009 / 504 - 1).reshape(shape).astype(np.float32)


def write_stored_model(kind, path):
    """The model file that the fixture describes. Returns what it gave for a `ripple` of its input's size."""
    stored = json.loads(STORED.read_text())[kind]
    tensors = {
        name: ripple(shape, len(name) + sum(name.encode())) * np.float32(1 / math.isqrt(math.prod(shape[1:])))
        for name, shape in stored["shapes"].items()
    }
    tensors |= {name: abs(value) + 1 for name, value in tensors.items() if name.endswith("running_var")}
    save_file({name: np.asarray(value) for name, value in tensors.items()}, path, stored["metadata"])
    return stored.get("outputs")


def draw_masks(folder, count, seed=0):
    """As `draw_scenes`, in images/ and masks/. The top row of each mask is unlabelled."""
    draw_scenes(folder / "images", count, seed)
    (folder / "images" / "boxes.json").unlink()
    (folder / "masks").mkdir()
    for path in (folder / "images").iterdir():
        pixels = np.asarray(Image.open(path))
        mask = sum(label * (pixels == colour).all(axis=2) for label, colour in enumerate(COLOURS.values(), 1))
        mask[0] = 255
        Image.fromarray(mask.astype(np.uint8)).save(folder / "masks" / path.name)
    return folder


def draw_specks(folder, count, size=(150, 200), side=8, seed=0):
    """Three red specks in each image. Returns the path of the COCO file."""
    rng, images, boxes = np.random.default_rng(seed), [], []
    folder.mkdir(parents=True)
    for number in range(count):
        pixels = rng.integers(100, 140, (*size, 3), np.uint8)
        for third in range(3):
            top, left = rng.integers(0, size[0] - side), rng.integers(0, size[1] // 3 - side) + third * size[1] // 3
            pixels[top : top + side, left : left + side] = COLOURS["red"]
            boxes.append({"id": len(boxes), "image_id": number, "category_id": 0, "bbox": [left, top, side, side]})
        Image.fromarray(pixels).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "height": size[0], "width": size[1]})
    content = {"images": images, "annotations": boxes, "categories": [{"id": 0, "name": "speck"}]}
    (folder / "boxes.json").write_text(json.dumps(content, default=int))
    return folder / "boxes.json"


def dense_job(folder, task, count=30, model="test_vit"):
    data = (draw_scenes if task == "detect" else draw_masks)(folder / "data", count)
    return Job(data, save_weights(folder / "start.safetensors", model), model, ("image_size=32",))


def brief(images=24):
    """Stages that show about that many images, and a fold of a third however few there are."""
    budgets = {"_HEAD_BUDGET": (images, 1, 100), "_TUNING_PIXELS": 8 * 32 * 32}
    return patch.multiple(dense_recipe, **budgets), patch.multiple(
        dense, _SMALLEST_FOLD=2, _FOLD_SHARE=0.3, _HEAD_ROUNDS=1
    )
