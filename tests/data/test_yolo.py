import numpy as np
import pytest
import torch
from archive_support import pack
from box_support import IMAGE, boxes_in, notes_of, write_files
from evaluation_support import open_for_evaluation
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_convert

import visgraft
from visgraft.core.errors import ConfigError, DataError
from visgraft.data.formats.yolo.labels import RowReader
from visgraft.data.open import open_splits

DISC, RING = "1 0.3 0.3 0.4 0.4\n", "0 0.75 0.5 0.25 0.5\n"
TRAIN, VAL = {"a.png": [("disc", 8, 4, 40, 20)]}, {"b.png": [("ring", 50, 10, 70, 30)]}
NAMES = "names: [ring, disc]\n"
NESTED = {"images/train/a.png": IMAGE, "labels/train/a.txt": DISC, "images/val/b.png": IMAGE, "labels/val/b.txt": RING}
BY_SPLIT = {"train/images/a.png": IMAGE, "train/labels/a.txt": DISC, "valid/images/b.png": IMAGE}
BY_SPLIT |= {"valid/labels/b.txt": RING}
BESIDE = {"train/a.png": IMAGE, "train/a.txt": DISC, "valid/b.png": IMAGE, "valid/b.txt": RING}

EXPORTS = {
    "ultralytics": NESTED
    | {"set.yaml": "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: ring\n  1: disc"},
    "roboflow": BY_SPLIT
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n{NAMES}"},
    "another machine": BY_SPLIT | {"data.yml": f"train: /content/x/train/images\nval: C:\\x\\valid\\images\n{NAMES}"},
    "lists of folders": NESTED | {"data.yaml": f"train: [images/train]\nval:\n- images/val\ntest: null\n{NAMES}"},
    "cvat": NESTED
    | {"data.yaml": f"path: .\nTrain: Train.txt\nValidation: Validation.txt\n{NAMES}"}
    | {"Train.txt": "data/images/train/a.png\n", "Validation.txt": "./images/val/b.png\r\n"},
    "cvat's darknet": {name.replace("/", "_data/"): content for name, content in BESIDE.items()}
    | {"obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n"}
    | {"obj.names": "ring\ndisc", "train.txt": "data/train_data/a.png", "valid.txt": "data/valid_data/b.png"},
    "roboflow's darknet": BESIDE | {"train/_darknet.labels": "ring\ndisc", "valid/_darknet.labels": "ring\ndisc"},
    "old line endings": NESTED | {"data.yaml": f"train: images/train\rval: images/val\r{NAMES}"},
    "only names": NESTED | {"data.yaml": NAMES},
    "no yaml": NESTED | {"classes.txt": "\ufeffring\r\ndisc\r\n"},
    "numbered names": BY_SPLIT | {"classes.txt": "1: disc\n0: ring\n"},
    "label studio's notes": BY_SPLIT
    | {"notes.json": {"categories": [{"id": 0, "name": "ring"}, {"id": 1, "name": "disc"}]}},
    "labelimg numbers each folder anew": BESIDE
    | {"train/classes.txt": "ring\ndisc", "valid/classes.txt": "disc\nring", "valid/b.txt": "1 0.75 0.5 0.25 0.5"},
    "lists without yaml": {"images/a.png": IMAGE, "images/b.png": IMAGE, "labels/a.txt": DISC, "labels/b.txt": RING}
    | {"train.txt": "images/a.png", "val.txt": "/home/ann/set/images/b.png", "classes.names": "ring\ndisc"},
}


def flat(root, rows, **more):
    return write_files(root, {"a.png": IMAGE, "a.txt": rows, "classes.txt": "ring\ndisc"} | more)


@pytest.mark.parametrize("name", EXPORTS)
def test_exports(tmp_path, name):
    root = write_files(tmp_path / "set", EXPORTS[name])
    for path in (root, pack(root, "zip"), pack(root, "tar", ""), *root.glob("*.y*ml"), *root.glob("*.data")):
        assert (boxes_in(path, "train"), boxes_in(path, "val")) == (TRAIN, VAL)
        assert visgraft.open_dataset(path).classes == ["ring", "disc"]


def test_the_public_sample_agrees_with_torchvision(shared_data):
    train, val = open_splits(shared_data / "aquarium")
    assert (len(train), len(val), train.classes[::6]) == (448, 127, ["fish", "stingray"])
    for index in range(0, len(val), 9):
        path = shared_data / "aquarium" / val.key(index)
        rows = np.array((path.parents[1] / "labels" / f"{path.stem}.txt").read_text().split(), float).reshape(-1, 5)
        with Image.open(path) as image:
            expected = box_convert(torch.tensor(rows[:, 1:]), "cxcywh", "xyxy").clip(0, 1).numpy() * (image.size * 2)
        np.testing.assert_allclose(val[index].boxes, expected, atol=1e-3)
        assert val[index].box_labels.tolist() == rows[:, 0].tolist()


def test_one_split_or_list_opens_alone_with_the_names_above_it(tmp_path):
    write_files(tmp_path, EXPORTS["roboflow"] | {"some.txt": "./valid/images/b.png"})
    assert [boxes_in(tmp_path / path) for path in ("valid", "valid/images", "some.txt")] == [VAL] * 3


def test_the_datasets_own_folders_come_before_those_above_it(tmp_path):
    write_files(tmp_path, {"train/images/other.png": IMAGE, "train/labels/other.txt": RING})
    assert boxes_in(write_files(tmp_path / "set", EXPORTS["roboflow"]), "train") == TRAIN
    write_files(tmp_path, {"config/data.yaml": f"train: ../train/images\n{NAMES}"})
    assert list(boxes_in(tmp_path / "config/data.yaml")) == ["other.png"]


def test_images_without_labels_are_background_and_labels_without_images_are_counted(tmp_path):
    flat(tmp_path, DISC, **{"b.png": IMAGE, "c.png": IMAGE, "c.txt": "", "lost.txt": RING})
    assert boxes_in(tmp_path) == TRAIN | {"b.png": [], "c.png": []}
    assert "background: 1 (b.png)" in notes_of(tmp_path) and "left out: 1 (lost.txt)" in notes_of(tmp_path)


def test_only_a_test_split_may_lack_every_label(tmp_path):
    write_files(tmp_path, EXPORTS["roboflow"] | {"test/images/c.png": IMAGE})
    assert visgraft.open_dataset(tmp_path, "test").truth is None
    assert visgraft.open_dataset(write_files(tmp_path, {"test/labels/c.txt": ""}), "test").truth is None
    (tmp_path / "valid/labels/b.txt").unlink()
    with pytest.raises(DataError, match=r"no image in .*valid.images has a label file"):
        visgraft.open_dataset(tmp_path)


def test_training_images_never_validate(tmp_path):
    files = {f"images/{n}.png": IMAGE for n in range(5)} | {f"labels/{n}.txt": DISC for n in range(5)}
    train, val = open_splits(write_files(tmp_path, files | {"data.yaml": f"train: images\nval: images\n{NAMES}"}))
    assert (len(train), len(val)) == (4, 1) and val.key(0) not in map(train.key, range(4))


def test_names_stay_as_they_are_written(tmp_path):
    flat(tmp_path, DISC, **{"data.yaml": "names: [1.1, 1.10, 007, no, true, null, a, A]"})
    assert visgraft.open_dataset(tmp_path).classes == ["1.1", "1.10", "007", "no", "true", "null", "a", "A"]


def test_without_names_the_numbers_name_the_classes(tmp_path):
    write_files(tmp_path, {"a.png": IMAGE, "a.txt": DISC})
    assert visgraft.open_dataset(tmp_path).classes == ["0", "1"] and "classes.txt" in notes_of(tmp_path)
    assert open_for_evaluation(tmp_path, ["ring", "disc"])[0].box_labels.tolist() == [1]


def test_a_download_script_is_never_run(tmp_path):
    script = f"download: |\n  open({str(tmp_path / 'ran')!r}, 'w')\n"
    write_files(tmp_path, {"data.yaml": f"train: images/train\n{NAMES}{script}"})
    with pytest.raises(DataError, match=r"data\.yaml: train is 'images/train'.*Nothing is ever downloaded"):
        visgraft.open_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("row", "more"),
    [
        ("1.0\t3e-1  0.3 0.4 0.4 # a comment\r\n\r\n", {}),
        ("\ufeff1,0.3,0.3,0.4,0.4", {}),
        ("1 0,3 0,3 0,4 0,4", {}),
        ("1 0.3 0.3 0.4 0.4 0.9", {}),
        ("1 0.1 0.1 0.5 0.2 0.4 0.5 0.2 0.45 0.15 0.3", {}),
        ("1 0.3 0.1 0.5 0.3 0.3 0.5 0.1 0.3", {}),
        ("1 0.3 0.3 0.4 0.4 0.2 0.2 2 0 0 0", {}),
        ("1 0.3 0.3 0.4 0.4 0.2 0.2 1 0.9 0.9 1", {}),
        ("1 0.3 0.3 0.4 0.4 0.2 0.2 0.3 0.3", {"data.yaml": f"{NAMES}kpt_shape: [2, 2]"}),
    ],
    ids=["spaces", "commas", "decimal commas", "confidence", "polygon", "oriented", "pose", "hidden", "kpt_shape"],
)
def test_every_kind_of_row_is_a_box(tmp_path, row, more):
    assert boxes_in(flat(tmp_path, row, **more)) == TRAIN


def test_keypoints_without_their_shape_are_not_taken_for_a_polygon(tmp_path):
    flat(tmp_path, "0 0.75 0.5 0.25 0.5 0.7 0.4 0.8 0.6")
    with pytest.raises(DataError, match=r"a\.txt, line 1 could be a polygon.*yolo:polygons or --format yolo:keypoints"):
        visgraft.open_dataset(tmp_path)
    assert boxes_in(tmp_path, format="yolo:keypoints") == {"a.png": VAL["b.png"]}
    assert boxes_in(tmp_path, format="yolo:polygons") == {"a.png": [("ring", 20, 16, 64, 24)]}
    with pytest.raises(ConfigError, match="no variant 'pose'"):
        visgraft.open_dataset(tmp_path, format="yolo:pose")


@given(st.lists(st.tuples(*[st.floats(0.01, 0.99)] * 2), min_size=3, max_size=9))
def test_a_polygon_gives_the_box_around_it(tmp_path_factory, points):
    path = tmp_path_factory.getbasetemp() / "polygon.txt"
    path.write_text("0 " + " ".join(map(str, np.ravel(points))))
    (row,) = RowReader("", 0).read(path)
    assert row.box == [*np.min(points, axis=0), *np.max(points, axis=0)]


def test_shares_are_those_of_the_upright_photo(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (40, 80)).save(tmp_path / "a.jpg", exif=exif)
    write_files(tmp_path, {"a.txt": DISC, "classes.txt": "ring\ndisc"})
    assert boxes_in(tmp_path) == {"a.jpg": TRAIN["a.png"]}
    visgraft.data.pack_dataset(tmp_path, tmp_path / "pack")
    assert boxes_in(tmp_path / "pack") == {"a.jpg": TRAIN["a.png"]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("disc 0.3 0.3 0.4 0.4", "starts with a name"),
        ("1 0.3 x 0.4 0.4", "not a row of numbers"),
        ("1 0.3 0.3 0.4", "has 4 numbers"),
        ("-1 0.3 0.3 0.4 0.4", "the class is -1"),
        ("0.5 0.3 0.3 0.4 0.4", "the class is 0.5"),
        ("2 0.3 0.3 0.4 0.4", "the class 2 has no name"),
        ("1 24 12 32 16", "not in shares"),
        ("1 nan 0.3 0.4 0.4", "not in shares"),
        ("1 0.3 0.3 0.4 0.4 45", "ends in 45.*turned box"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, row, cause):
    with pytest.raises(DataError, match=rf"a\.txt, line 3.*{cause}"):
        visgraft.open_dataset(flat(tmp_path, f"{DISC}\n{row}"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"nc: 3\n{NAMES}", "nc is 3, but there are 2 names"),
        ("names: {a: ring}", "not a class number"),
        ("names: [ring", "line 1"),
        (f"{NAMES}kpt_shape: 17", "kpt_shape is"),
        (f"{NAMES}train: {{a: b}}", "train is"),
        ("names: !!python/object/apply:print []", "tag .* is not allowed"),
    ],
)
def test_a_bad_description_is_named(tmp_path, text, cause):
    with pytest.raises(DataError, match=rf"data\.yaml.*{cause}"):
        visgraft.open_dataset(flat(tmp_path, DISC, **{"data.yaml": text}) / "data.yaml")


def test_other_text_and_yaml_files_make_no_yolo_dataset(tmp_path):
    files = {"cat/a.png": IMAGE, "cat/a.txt": "2 cats on a mat", "dog/b.png": IMAGE, "model.yaml": "nc: 80\ndepth: 3"}
    assert visgraft.open_dataset(write_files(tmp_path, files)).task == "classify"
