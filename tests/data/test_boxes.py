import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from visgraft.core.errors import DataError
from visgraft.data.formats.coco.dataset import open_coco_splits
from visgraft.data.formats.tsv.dataset import open_tsv_splits
from visgraft.data.pack.write import pack_dataset


def dataset_of(folder, boxes, size=(40, 64), caption=None):
    if not (folder / "a.jpg").exists():
        Image.new("RGB", (64, 40)).save(folder / "a.jpg")
    image = {"id": 1, "file_name": "a.jpg", "height": size[0], "width": size[1], "caption": caption}
    entries = [
        {"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "tokens_positive": [[n, n + 1]]}
        for n, (x1, y1, x2, y2) in enumerate(boxes)
    ]
    content = {"images": [image], "annotations": entries, "categories": [{"id": 1, "name": "patch"}]}
    (folder / "a.json").write_text(json.dumps(content))
    return open_coco_splits(folder / "a.json")[None]


def bright_box(pixels):
    rows, columns = np.nonzero(np.asarray(pixels)[..., 0] > 127)
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


@pytest.mark.parametrize(
    ("orientation", "drawn_on"), [*((n, "upright") for n in range(1, 9)), *((n, "stored") for n in range(5, 9))]
)
def test_a_box_covers_its_patch(tmp_path, orientation, drawn_on):
    stored = Image.new("RGB", (64, 40))
    stored.paste("white", (8, 4, 28, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored.save(tmp_path / "a.jpg", exif=exif, quality=95)
    with Image.open(tmp_path / "a.jpg") as file:
        upright = ImageOps.exif_transpose(file)
    seen = upright if drawn_on == "upright" else stored
    dataset = dataset_of(tmp_path, [bright_box(seen)], (seen.height, seen.width))
    assert dataset[0].boxes.tolist() == [bright_box(dataset[0].image)] == [bright_box(upright)]
    for max_side, scale in ((None, 1), (32, 2)):
        pack_dataset(dataset, tmp_path / "packed", max_side=max_side)
        sample = open_tsv_splits(tmp_path / "packed")[None][0]
        assert sample.boxes.tolist() == [bright_box(sample.image)] == (dataset[0].boxes / scale).tolist()


@pytest.mark.parametrize("size", [(80, 128), (64, 40)])
def test_a_wrong_stated_size_is_reported(tmp_path, size):
    with pytest.raises(DataError, match=rf"a\.jpg .* is 64 x 40 pixels, but .*a\.json states {size[1]} x {size[0]}"):
        dataset_of(tmp_path, [[1, 1, 5, 5]], size)[0]


def test_odd_boxes_are_counted_and_spans_follow_the_rest(tmp_path):
    boxes = [[3, 3, 3, 9], [-5, 2, 70, 30], [9, 9, 4, 12], [80, 0, 90, 9], [0, 0, 64.5, 40]]
    dataset = dataset_of(tmp_path, boxes, caption="abcde")
    assert dataset.annotation(0).boxes.tolist() == boxes
    assert (dataset[0].boxes.tolist(), dataset[0].spans) == ([[0, 2, 64, 30], [0, 0, 64, 40]], [[(1, 2)], [(4, 5)]])
    starts = ["1 zero-area box", "1 box of negative", "2 out-of-range boxes"]
    assert all(start in note and "a.jpg" in note for start, note in zip(starts, dataset.notes, strict=True))


def test_normalised_boxes_get_a_note(tmp_path):
    assert "look normalised" in dataset_of(tmp_path, [[0.1, 0.2, 0.5, 0.9]]).notes[0]
    assert dataset_of(tmp_path, [[0.1, 0.2, 0.5, 0.9], [1, 1, 9, 9]]).notes == []


@pytest.mark.parametrize("count", [0, 1, 300])
def test_boxes_survive_packing_exactly(tmp_path, count):
    corners = np.sort(np.random.default_rng(0).uniform(0, 40, (count, 2, 2)), axis=1).reshape(-1, 4)
    dataset = dataset_of(tmp_path, corners.tolist(), caption='a\t"b"\n' * 60)
    pack_dataset(dataset, tmp_path / "packed")
    before, after = dataset[0], open_tsv_splits(tmp_path / "packed")[None][0]
    assert (after.boxes.shape, after.boxes.dtype, after.box_labels.dtype) == ((count, 4), np.float32, np.int64)
    assert (after.boxes.tolist(), after.text, after.spans) == (before.boxes.tolist(), before.text, before.spans)
