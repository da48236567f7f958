"""Small images and TSV files for the tests, written as other tools write them."""

import base64
import io
import json

import numpy as np
from PIL import Image


def image_bytes(shade, size=(12, 8), kind="PNG"):
    Image.new("RGB", size, (shade, 255 - shade, 7)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def image_cell(shade):
    return base64.b64encode(image_bytes(shade)).decode()


def write_rows(path, rows):
    """Cells that are not text become JSON. No index is written."""
    lines = ("\t".join(cell if isinstance(cell, str) else json.dumps(cell) for cell in row) + "\n" for row in rows)
    path.write_bytes("".join(lines).encode())
    return path


def write_dataset(folder, labels, name="train", **entries):
    """Rows k0, k1, ... of 12 x 8 images whose red value is their row. Return the YAML."""
    write_rows(folder / f"{name}.tsv", [(f"k{row}", image_cell(row)) for row in range(len(labels))])
    write_rows(folder / f"{name}.label.tsv", [(f"k{row}", label) for row, label in enumerate(labels)])
    lines = {"img": f"{name}.tsv", "label": f"{name}.label.tsv", **entries}
    (folder / f"{name}.yaml").write_text("".join(f"{key}: {value}\n" for key, value in lines.items()))
    return folder / f"{name}.yaml"


def usual_rows(path):
    """Read a file through each of its indexes as the other tools do, and check that the two agree."""
    offsets = [int(line) for line in path.with_suffix(".lineidx").read_text().splitlines()]
    assert np.fromfile(path.with_suffix(".lineidx.8b"), "<i8").tolist() == offsets
    rows = []
    with path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            rows.append([cell.strip() for cell in file.readline().decode().split("\t")])
    return rows


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
