"""COCO and VOC as labelling tools write them."""

import numpy as np
import pytest
from archive_support import pack
from box_support import IMAGE, boxes_in, coco, notes_of, voc, write_files
from evaluation_support import open_for_evaluation
from PIL import Image, ImageDraw

import visgraft
from visgraft.core.errors import DataError
from visgraft.data.open import open_splits

XYWH, CORNERS = [8, 4, 32, 16], (8, 4, 40, 20)
ROTATION = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"


def one_box_each(root, categories, used, file="a.json"):
    boxes = [(0, category, XYWH, {}) for category in used]
    return write_files(root, {file: coco(["a.png"], boxes, categories), f"{file[:-6]}a.png": IMAGE})


def names_in(path, split=None, **options):
    return [box[0] for boxes in boxes_in(path, split, **options).values() for box in boxes]


@pytest.mark.parametrize("degrees", [0, 30, 90, 135.5, 180, 340, -20])
def test_a_turned_box_becomes_the_box_around_it(tmp_path, degrees):
    drawing = Image.new("L", (800, 400))
    ImageDraw.Draw(drawing).rectangle((250, 150, 549, 249), 255)
    expected = np.array(drawing.rotate(-degrees).getbbox()) / 10
    turned = coco(["a.png"], [(0, 0, [25, 15, 30, 10], {"attributes": {"rotation": degrees}, "segmentation": []})])
    xml = voc(("disc", 25, 15, 55, 25), tail=ROTATION.format(degrees))
    write_files(tmp_path, {"coco/a.json": turned, "coco/a.png": IMAGE, "voc/a.xml": xml, "voc/a.png": IMAGE})
    for name in ("coco", "voc"):
        np.testing.assert_allclose(visgraft.open_dataset(tmp_path / name)[0].boxes[0], expected, atol=0.2)


@pytest.mark.parametrize(
    "further", [{"attributes": {"rotation": "left"}}, {"attributes": {"rotation": 90}, "segmentation": {"counts": []}}]
)
def test_words_and_masks_turn_no_box(tmp_path, further):
    write_files(tmp_path, {"a.json": coco(["a.png"], [(0, 0, XYWH, further)]), "a.png": IMAGE})
    assert boxes_in(tmp_path) == {"a.png": [("disc", *CORNERS)]}


@pytest.mark.parametrize("parent", ["shapes", "ring", "Disc"])
def test_a_parent_without_boxes_is_no_class(tmp_path, parent):
    one_box_each(tmp_path, [(parent, "none"), ("disc", parent), ("ring", parent), ("star", parent)], [2, 1])
    dataset = visgraft.open_dataset(tmp_path)
    assert (dataset.classes, dataset.category_ids) == (["disc", "ring", "star"], [1, 2, 3])
    assert names_in(tmp_path) == ["ring", "disc"]
    assert open_for_evaluation(tmp_path, ["shapes", "disc", "ring"])[0].box_labels.tolist() == [2, 1]


def test_a_parent_with_a_box_in_any_split_is_a_class(tmp_path):
    categories = [("shapes", "none"), ("disc", "shapes"), ("star", "star")]
    one_box_each(one_box_each(tmp_path, categories, [1], "train/a.json"), categories, [0], "valid/a.json")
    assert visgraft.open_dataset(tmp_path, "train").classes == ["shapes", "disc", "star"]


def test_namesakes_with_different_parents_stay_apart(tmp_path):
    mice = [("mouse", "animal"), ("mouse", "device")]
    one_box_each(one_box_each(tmp_path, mice, [0, 1], "train/a.json"), mice[1:], [0], "val/a.json")
    assert names_in(tmp_path, "train") == ["mouse (animal)", "mouse (device)"]
    assert names_in(tmp_path, "val") == ["mouse (device)"]
    assert open_splits(tmp_path / "train", tmp_path / "val")[1][0].box_labels.tolist() == [1]
    assert open_for_evaluation(tmp_path / "train", ["cat", "mouse"])[0].box_labels.tolist() == [1, 1]


def spelt(root, kind, names):
    """One image with a box of each name."""
    distinct = list(dict.fromkeys(names))
    numbers = list(map(distinct.index, names))
    if kind == "coco":
        return one_box_each(root, [(name, "") for name in distinct], numbers)
    rows = "".join(f"{number} 0.5 0.5 0.5 0.5\n" for number in numbers)
    files = {"voc": {"a.xml": voc(*((name, *CORNERS) for name in names))}}
    files["yolo"] = {"a.txt": rows, "classes.txt": "\n".join(distinct)}
    return write_files(root, {"a.png": IMAGE, **files[kind]})


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
@pytest.mark.parametrize("other", ["Thin Café", "thin\u00a0café", "thin  café", "thin_café", "thin cafe\u0301\u200b"])
def test_one_class_spelt_two_ways_takes_the_commoner(tmp_path, kind, other):
    spelt(tmp_path, kind, [other, "thin café", "disc", "thin café"])
    assert names_in(tmp_path) == ["thin café", "thin café", "disc", "thin café"]
    assert len(visgraft.open_dataset(tmp_path).classes) == 2 and f"--format {kind}:literal" in notes_of(tmp_path)
    assert names_in(tmp_path, format=f"{kind}:literal")[0] == other


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_letters_and_signs_are_no_spellings(tmp_path, kind):
    names = ["a", "A", "letter_b", "letter_B", "1", "-1", "B-", "B+"]
    assert names_in(spelt(tmp_path, kind, names)) == names


def test_a_models_spellings_hold(tmp_path):
    spelt(tmp_path, "voc", ["cat", "Cat", "DOG"])
    assert open_for_evaluation(tmp_path, ["Cat", "cat", "dog"])[0].box_labels.tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    "name",
    [
        "..\\..\\label-studio\\media\\upload\\2\\{}",
        "/data/upload/2/{}",
        "C:\\Users\\ann\\{}",
        "/data/local-files/?d=set/{}",
        "/data/local-files/?d={}",
        "https://store.example/set/{}?signature=a/b",
        "images/2/{}",
    ],
)
@pytest.mark.parametrize("first", [[], ["images/b.png"]])
def test_paths_of_another_machine(tmp_path, name, first):
    files = [*first, name.format("a%201.png" if "?" in name else "a 1.png")]
    content = coco(files, [(len(first), 0, XYWH, {})])
    root = write_files(tmp_path / "set", {"result.json": content, "images/a 1.png": IMAGE, "images/b.png": IMAGE})
    if first and name.startswith("images"):  # Where the other paths are right, this image is missing.
        with pytest.raises(DataError, match=r"cannot read .*2/a 1\.png"):
            boxes_in(root)
    else:
        assert boxes_in(root)["a 1.png"] == boxes_in(pack(root, "zip"))["a 1.png"] == [("disc", *CORNERS)]


def test_two_images_never_become_one_file(tmp_path):
    content = coco(["/upload/1/a.png", "/upload/2/a.png"], [(0, 0, XYWH, {})])
    with pytest.raises(DataError, match=r"cannot read /upload/1/a\.png"):
        boxes_in(write_files(tmp_path, {"result.json": content, "images/a.png": IMAGE}))


@pytest.mark.parametrize("change", [{"annotations": []}, {"annotations": None}, {"annotations": [], "images": []}])
def test_a_coco_test_split_without_boxes_is_not_background(tmp_path, change):
    content = coco(["t.png"], []) | change
    write_files(tmp_path, {"test/_annotations.coco.json": content, "test/t.png": IMAGE})
    one_box_each(tmp_path, [("disc", "")], [0], "train/a.json")
    assert list(boxes_in(tmp_path)) == ["a.png"]
    if content["images"]:
        assert visgraft.open_dataset(tmp_path, "test")[0].boxes is None


@pytest.mark.parametrize("more", [{}, {"Annotations/t.xml": voc()}])
def test_a_voc_test_split_without_boxes_is_not_background(tmp_path, more):
    files = {"Annotations/a.xml": voc(("disc", *CORNERS)), "JPEGImages/a.png": IMAGE, "JPEGImages/t.png": IMAGE}
    write_files(tmp_path, files | more | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/test.txt": "t"})
    assert list(boxes_in(tmp_path)) == ["a.png"] and visgraft.open_dataset(tmp_path, "test")[0].boxes is None


@pytest.mark.parametrize("more", [{}, {"ImageSets/Main/train.txt": "a\nb"}])
def test_a_voc_image_without_xml_is_left_out_and_named(tmp_path, more):
    files = {"Annotations/a.xml": voc(("disc", *CORNERS)), "JPEGImages/a.png": IMAGE, "JPEGImages/b.png": IMAGE}
    assert list(boxes_in(write_files(tmp_path, files | more))) == ["a.png"]
    assert notes_of(tmp_path).count("b.png") == 1


@pytest.mark.parametrize(
    ("folders", "lists"),
    [(("train", "val"), {}), (("day/1", "night"), {"Train": "day/1/a", "Validation": "night/a"})],
)
def test_voc_files_in_subfolders(tmp_path, folders, lists):
    for folder, left in zip(folders, (1, 2), strict=True):
        xml = voc(("disc", left, 4, 40, 20))
        write_files(tmp_path, {f"Annotations/{folder}/a.xml": xml, f"JPEGImages/{folder}/a.png": IMAGE})
    write_files(tmp_path, {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()})
    for split, folder, left in zip(("train", "val"), folders, (1, 2), strict=True):
        (sample,) = visgraft.open_dataset(tmp_path, split)
        assert (sample.key, sample.boxes[0, 0]) == (f"{folder}/a.png", left)


@pytest.mark.parametrize(
    ("head", "format", "first"),
    [("", None, 11), ("<source><annotation>PASCAL VOC2007</annotation></source>", None, 10), ("", "voc:from-1", 10)],
)
def test_no_box_is_lost_to_vocs_way_of_counting(tmp_path, head, format, first):
    boxes = [("a", 11, 11, 20, 20), ("a", 30, 11, 30, 20), ("a", 0, 5, 0, 5), ("a", 80, 40, 80, 40), ("a", 0, 0, 0, 0)]
    write_files(tmp_path, {"a.xml": voc(*boxes, head=head), "a.png": IMAGE})
    expected = [("a", first, first, 20, 20), ("a", 29, first, 30, 20), ("a", 0, 4, 1, 5), ("a", 79, 39, 80, 40)]
    assert boxes_in(tmp_path, format=format) == {"a.png": expected}


def test_the_captions_of_a_photo_are_held_out_together(tmp_path):
    files = [f"{number // 5}.png" for number in range(50)]
    content = coco(files, [(number, 0, XYWH, {"tokens_positive": [[2, 6]]}) for number in range(50)], caption="a disc")
    write_files(tmp_path / "set", {"a.json": content} | dict.fromkeys(files, IMAGE))
    visgraft.data.pack_dataset(tmp_path / "set", tmp_path / "pack")
    for name in ("set", "pack"):
        train, val = ({sample.key.partition("#")[0] for sample in part} for part in open_splits(tmp_path / name))
        assert (len(train), len(val)) == (8, 2)
        assert "a detector cannot use its captions" in visgraft.data.check_data(tmp_path / name).notes[-1]
