"""Datasets with boxes, written as a mapping from each file's path to its content."""

import json

import numpy as np
from tsv_samples import image_bytes

import visgraft

WIDTH, HEIGHT = 80, 40
IMAGE = object()


def write_files(root, files):
    """`IMAGE` stands for an 80 x 40 image, and a dict or list for JSON."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE:
            content = image_bytes(0, (WIDTH, HEIGHT))
        elif not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        (root / name).write_bytes(content)
    return root


def boxes_in(path, split=None, **options):
    """For each image's file name, its boxes as (class, x1, y1, x2, y2) in whole pixels."""
    dataset = visgraft.open_dataset(path, split, **options)
    assert dataset.task == "detect"
    found = {
        sample.key.rpartition("/")[2]: [
            (dataset.classes[label], *box)
            for label, box in zip(sample.box_labels, np.rint(sample.boxes).astype(int).tolist(), strict=True)
        ]
        for sample in dataset
    }
    assert len(found) == len(dataset)
    return found


def notes_of(path, split=None, **options):
    return "\n".join(visgraft.open_dataset(path, split, **options).notes)


def coco(files, boxes, categories=(("disc", ""),), **image_fields):
    """Ids count from 0. A box is (image, category, xywh, further fields), and a category (name, supercategory)."""
    size = {"width": WIDTH, "height": HEIGHT}
    return {
        "images": [{"id": number, "file_name": name, **size, **image_fields} for number, name in enumerate(files)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category, "bbox": xywh, **further}
            for number, (image, category, xywh, further) in enumerate(boxes, 1)
        ],
        "categories": [{"id": n, "name": name, "supercategory": above} for n, (name, above) in enumerate(categories)],
    }


def voc(*boxes, head="", tail=""):
    """A box is (name, xmin, ymin, xmax, ymax). `head` goes before the objects, and `tail` into each."""
    form = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    return f"<annotation>{head}{''.join(f'{form.format(*box)}{tail}</object>' for box in boxes)}</annotation>"
