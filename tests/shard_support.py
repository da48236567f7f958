"""Parquet and WebDataset shards of pictures whose red channel tells their number.

The files in fixtures/shards hold such pictures too. They were written by datasets 5.2 and webdataset 1.0.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from archive_support import write_tar
from image_sets import encode

SHARDS = Path(__file__).parent / "fixtures/shards"


def picture(number):
    return encode(np.full((40, 80, 3), (10 * number, 90, 160), np.uint8))


def class_label(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def write_parquet(path, numbers, features=None, **columns):
    images = [{"bytes": picture(number), "path": f"{number}.png"} for number in numbers]
    table = pa.table({"image": images, **columns})
    if features is not None:
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=4)
    return path


def write_shard(path, numbers, **fields):
    """Each field has a cell for each picture: text, data for JSON, or None to leave the member out."""
    members = {}
    for row, number in enumerate(numbers):
        members[f"{number:04}.png"] = picture(number)
        for field, cells in fields.items():
            if cells[row] is not None:
                members[f"{number:04}.{field}"] = json.dumps(cells[row]) if field == "json" else str(cells[row])
    return write_tar(path, members)


def targets(data):
    """Each picture's class, tags, values or boxes, by its number."""

    def target(sample):
        if sample.boxes is not None:
            boxes = sample.boxes.round().tolist()
            return [(data.classes[label], *box) for label, box in zip(sample.box_labels, boxes, strict=True)]
        if sample.tags is not None:
            return {data.classes[tag] for tag in sample.tags}
        return sample.values if sample.label is None else data.classes[sample.label]

    found = {int(sample.image[0, 0, 0]) // 10: target(sample) for sample in data}
    assert len(found) == len(data)
    return found
