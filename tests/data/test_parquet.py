import io
import pickle
import random
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from archive_support import PACKINGS, pack
from evaluation_support import open_for_evaluation
from image_sets import make_classes, make_files
from PIL import Image, ImageColor
from shard_support import SHARDS, class_label, picture, targets, write_parquet

from visgraft.core.errors import DataError
from visgraft.data.formats.shards import parquet
from visgraft.data.open import open_dataset, open_splits
from visgraft.data.screening import fingerprint, screen

LABEL = {"label": class_label("ring", "disc")}
BOXES = {1: [("disc", 8, 4, 40, 20), ("ring", 50, 10, 70, 30)], 2: []}


def test_a_repository_that_the_datasets_library_wrote():
    train, val = open_splits(SHARDS / "classes")
    assert train.classes == ["ring", "disc", "star"]
    assert (targets(train), targets(val)) == ({1: "disc", 2: "ring", 3: "disc"}, {4: "ring"})
    assert [train.key(1), train.key(2)] == [
        "data/train-00000-of-00002.parquet/1/2.png",
        "data/train-00001-of-00002.parquet/0",
    ]
    test = open_dataset(SHARDS / "classes", "test")
    assert (test.task, len(test), test.classes) == ("", 1, train.classes)


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("tags", "multilabel", {1: {"star", "ring"}, 2: set(), 3: {"disc"}}),
        ("values", "regress", {1: [23], 2: [45], 3: [31]}),
        ("objects", "detect", BOXES),
        ("object_list", "detect", BOXES),
    ],
)
def test_targets_that_the_datasets_library_wrote(name, task, expected):
    data = open_dataset(SHARDS / f"{name}.parquet")
    assert (data.task, targets(data)) == (task, expected)
    assert fingerprint(open_dataset(SHARDS / f"{name}.parquet", task=task)) == fingerprint(data)


def test_masks_that_the_datasets_library_wrote():
    data = open_dataset(SHARDS / "masks.parquet")
    stored = pq.read_table(SHARDS / "masks.parquet")["label"].to_pylist()
    colours = np.array([ImageColor.getrgb(name) for name in data.classes])
    for sample, cell in zip(data, stored, strict=True):
        assert (colours[sample.class_map] == Image.open(io.BytesIO(cell["bytes"]))).all()


@pytest.mark.parametrize(
    ("columns", "task", "expected"),
    [
        ({"Label": ["a", "b", "a"]}, "classify", ["a", "b", "a"]),
        ({"label": [10, 2, 10]}, "classify", ["10", "2", "10"]),
        ({"target": [1, -1, 1]}, "classify", ["1", "-1", "1"]),
        ({"label": [True, False, True]}, "classify", ["True", "False", "True"]),
        ({"label": ["1", "0.0", "1.0"]}, "classify", ["1", "0", "1"]),
        ({"class_id": [7, 3, 7], "class_name": ["a", "b", "a"]}, "classify", ["a", "b", "a"]),
        ({"label": [[0, 1, 0], [1, 0, 0], [0, 0, 1]]}, "classify", ["1", "0", "2"]),
        ({"labels": [["a", "b"], [], ["b"]]}, "multilabel", [{"a", "b"}, set(), {"b"}]),
        ({"labels": [[3, 1], [1, 2], [0, 1]]}, "multilabel", [{"3", "1"}, {"1", "2"}, {"0", "1"}]),
        ({"labels": ["a;b", "a", "b"]}, "multilabel", [{"a", "b"}, {"a"}, {"b"}]),
        ({"hat": [True, False, True], "tie": [True, False, False]}, "multilabel", [{"hat", "tie"}, set(), {"hat"}]),
        ({"label": [0.5, 1.5, 2.0]}, "regress", [[0.5], [1.5], [2]]),
        ({"target": [[0.5, 1], [2, 3], [4, 5]]}, "regress", [[0.5, 1], [2, 3], [4, 5]]),
        ({"x": [0.5, 1, 2], "y": [3.5, 4, 5], "width": [80.0] * 3}, "regress", [[0.5, 3.5], [1, 4], [2, 5]]),
    ],
)
def test_columns_that_declare_nothing(tmp_path, columns, task, expected):
    path = write_parquet(tmp_path / "a.parquet", [1, 2, 3], **columns)
    data = open_dataset(path)
    assert (data.task, list(targets(data).values())) == (task, expected)
    # A continued run gives the task.
    assert fingerprint(open_dataset(path, task=task)) == fingerprint(data)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"label": [0, 2, 1]}, r"row 1 of .*a\.parquet \(2\.png\) has the label 2, but the file declares 2"),
        ({"class": ["Cat", "cat", "dog"]}, "Spell them alike"),
        ({"target": [310, 95, 1200]}, "--task regress"),
        ({"target": [0.5, float("inf"), 1]}, "row 1 .* finite numbers"),
        ({"target": [[0.5], [1.5, 2], [1]]}, "row 1 .* list of 1 numbers"),
        ({"text": [f"a photo of thing {n}" for n in range(3)], "similarity": [0.1, 0.2, 0.3]}, "has captions"),
        ({"age": [3, 50, 41]}, "no label column.*'age'.*label_column"),
        ({"objects": [{"xmin": [1], "category": ["a"]}] * 3}, "no label column"),
        ({"class": ["a", "b", "c"], "objects": [{"bbox": [[1, 1, 5, 5]]}] * 3}, "--task detect.*--task classify"),
        ({"objects": [{"bbox": [[1, 1, 5]]}] * 3}, "row 0 .* four numbers"),
        ({"objects": [{"bbox": [[1, 1, 5, 5]], "label": ["a", "b"]}] * 3}, "row 0 .* Give one for each"),
    ],
)
def test_columns_that_are_refused(tmp_path, columns, cause):
    with pytest.raises(DataError, match=cause):
        open_dataset(write_parquet(tmp_path / "a.parquet", [1, 2, 3], LABEL, **columns))


def test_two_kinds_of_class_are_chosen_by_option_or_by_a_model(tmp_path):
    features = {"fine_label": class_label("oak", "elm", "cod"), "coarse_label": class_label("tree", "fish")}
    path = write_parquet(tmp_path / "a.parquet", [1, 2, 3], features, fine_label=[0, 1, 2], coarse_label=[0, 0, 1])
    with pytest.raises(DataError, match=r"'fine_label', 'coarse_label'.*label_column"):
        open_dataset(path)
    assert targets(open_dataset(path, label_column="fine_label")) == {1: "oak", 2: "elm", 3: "cod"}
    assert targets(open_for_evaluation(path, ["fish", "tree"], task="classify")) == {1: "tree", 2: "tree", 3: "fish"}


def test_rows_without_a_label_are_left_out_and_counted(tmp_path):
    data = open_dataset(write_parquet(tmp_path / "a.parquet", [1, 2, 3, 4], LABEL, label=[1, -1, None, 0]))
    assert targets(data) == {1: "disc", 4: "ring"}
    assert "left out 2 samples without a label, such as row 1 of" in data.notes[0]


def test_each_shard_is_read_by_its_own_names_and_namesakes_stay_apart(tmp_path):
    write_parquet(tmp_path / "train.parquet", [1, 2, 3], {"label": class_label("crane", "a", "crane")}, label=[0, 1, 2])
    write_parquet(tmp_path / "val.parquet", [4], {"label": class_label("a")}, label=[0])
    write_parquet(tmp_path / "test.parquet", [5])
    assert targets(open_dataset(tmp_path)) == {1: "crane (0)", 2: "a", 3: "crane (2)", 4: "a"}


def test_a_column_of_splits_keeps_test_rows_out_of_training(tmp_path):
    columns = {"label": [0, 1, 0, 1], "part": ["train", "Train", "valid", "test"]}
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", [1, 2, 3, 4], LABEL, **columns)
    assert [list(targets(part)) for part in open_splits(tmp_path)] == [[1, 2], [3]]


def some_boxes(count):
    draw = random.Random(0)
    xs, ys = ([sorted(draw.sample(range(side + 1), 2)) for _ in range(count)] for side in (80, 40))
    return [(left, top, right, bottom) for (left, right), (top, bottom) in zip(xs, ys, strict=True)]


ORDERS = {
    "xyxy": lambda x1, y1, x2, y2: [x1, y1, x2, y2],
    "xywh": lambda x1, y1, x2, y2: [x1, y1, x2 - x1, y2 - y1],
    "cxcywh": lambda x1, y1, x2, y2: [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
    "yxyx": lambda x1, y1, x2, y2: [y1, x1, y2, x2],
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scale", [(1, 1), (80, 40)])
@pytest.mark.parametrize("count", [1, 40])
def test_boxes_are_read_in_their_order_or_it_is_asked_for(tmp_path, order, scale, count):
    boxes = some_boxes(count)
    written = [ORDERS[order](*(number / scale[at % 2] for at, number in enumerate(box))) for box in boxes]
    path = write_parquet(tmp_path / "a.parquet", [1], objects=[{"bbox": written, "category": ["a"] * count}])
    is_shown = count > 1 and (scale == (1, 1) or order.endswith("wh"))
    if not is_shown:
        with pytest.raises(DataError, match="--format parquet:"):
            open_dataset(path)
    data = open_dataset(path) if is_shown else open_dataset(path, format=f"parquet:{order}")
    assert targets(data) == {1: [("a", *box) for box in boxes]}


def test_a_column_that_does_not_fill_its_rows_is_refused(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "a.parquet", range(6), label=list("ababab"))
    read = parquet.read_leaf
    monkeypatch.setattr(
        parquet, "read_leaf", lambda file, leaf, rows: read(file, leaf, rows, 1 if leaf == "label" else None)
    )
    with pytest.raises(DataError, match="'label' has 2 of its 6 rows"):
        open_dataset(path)


def test_bare_bytes_are_told_from_other_bytes(tmp_path):
    table = pa.table({"md5": [b"12", b"34"], "content": [picture(1), picture(2)], "label": ["a", "b"]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert targets(open_dataset(tmp_path / "a.parquet")) == {1: "a", 2: "b"}


def test_rows_may_lead_to_files_and_a_row_without_an_image_is_named(tmp_path):
    (tmp_path / "2.png").write_bytes(picture(2))
    images = [{"bytes": picture(1), "path": None}, {"bytes": None, "path": str(tmp_path / "2.png")}, None]
    pq.write_table(pa.table({"image": images, "label": ["a", "b", "a"]}), tmp_path / "a.parquet")
    sound, skipped = screen(open_dataset(tmp_path / "a.parquet"), "skip")
    assert targets(sound) == {1: "a", 2: "b"} and "row 2 of" in skipped[0].reason


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packed_or_moved_repository_is_the_same_data(tmp_path, packing):
    archive = pack(shutil.copytree(SHARDS / "classes", tmp_path / "data"), packing)
    data = pickle.loads(pickle.dumps(open_dataset(archive, "train")))
    assert fingerprint(data) == fingerprint(open_dataset(SHARDS / "classes", "train"))


def test_a_table_among_images_is_no_shard_and_two_readings_are_refused(tmp_path):
    make_classes(tmp_path)
    pq.write_table(pa.table({"path": ["cat/cat0.png"], "label": ["a"]}), tmp_path / "notes.parquet")
    assert len(open_dataset(tmp_path)) == 10
    assert open_dataset(tmp_path / "notes.parquet").format == "table"
    pq.write_table(pa.table({"words": ["a"]}), tmp_path / "notes.parquet")
    with pytest.raises(DataError, match="no column with an image"):
        open_dataset(tmp_path / "notes.parquet")
    write_parquet(tmp_path / "notes.parquet", [1, 2], label=["a", "b"])
    with pytest.raises(DataError, match=r"--format folder.*\n.*--format parquet"):
        open_dataset(tmp_path)
    assert [len(open_dataset(tmp_path, format=name)) for name in ("parquet", "folder")] == [2, 10]


def test_the_pictures_of_a_readme_are_left_out(tmp_path):
    make_files(shutil.copytree(SHARDS / "classes", tmp_path / "data"), "assets/teaser.png")
    data = open_dataset(tmp_path / "data", "train")
    assert len(data) == 3 and any("assets" in note for note in data.notes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[:-100], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ],
)
def test_files_that_are_not_whole(tmp_path, change, cause):
    path = write_parquet(tmp_path / "train.parquet", [1, 2], label=["a", "b"])
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DataError, match=f"train.parquet .*{cause}"):
        open_dataset(tmp_path)


def test_a_damaged_byte_gives_nothing_but_a_data_error(tmp_path):
    draw, sound = random.Random(0), (SHARDS / "objects.parquet").read_bytes()
    refused = 0
    for position in draw.sample(range(len(sound)), 150):
        (path := tmp_path / f"{position}.parquet").write_bytes(sound[:position] + b"\x7f" + sound[position + 1 :])
        try:
            list(open_dataset(path))
        except DataError:
            refused += 1
    assert refused


def test_a_small_file_of_countless_rows_is_refused(tmp_path):
    pq.write_table(pa.table({"image": pa.nulls(3_000_000, pa.binary())}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match="3,000,000 rows, past the limit"):
        open_dataset(tmp_path / "a.parquet")


def test_without_pyarrow_the_error_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match=r'pip install "visgraft\[parquet\]"'):
        open_dataset(SHARDS / "classes")
