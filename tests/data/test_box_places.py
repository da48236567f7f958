"""Annotations and lists of splits that lie in no usual place."""

import pytest
from archive_support import pack
from box_support import IMAGE, boxes_in, coco, voc, write_files

import visgraft
from visgraft.core.errors import DataError
from visgraft.data.formats.format import as_read_before
from visgraft.data.formats.table import read_splits

BOXES = {"a": ("disc", 8, 4, 40, 20), "b": ("disc", 50, 10, 70, 30), "c": ("disc", 20, 10, 40, 30)}
YOLO = {"a": "0 0.3 0.3 0.4 0.4", "b": "0 0.75 0.5 0.25 0.5", "c": "0 0.375 0.5 0.25 0.5"}
SPLITS = {"a": "train", "b": "val", "c": "test"}


def expected(stems):
    return {f"{stem}.png": [BOXES[stem]] for stem in stems}


def files(image, label):
    """Both paths may hold {stem} and {split}."""
    found = {"classes.txt": "disc"} if label.endswith(".txt") else {}
    for stem, split in SPLITS.items():
        found[image.format(stem=stem, split=split)] = IMAGE
        found[label.format(stem=stem, split=split)] = YOLO[stem] if label.endswith(".txt") else voc(BOXES[stem])
    return found


@pytest.mark.parametrize("label", ["labels/{stem}.txt", "yolo_labels/{stem}.txt", "xml/{stem}.xml"])
@pytest.mark.parametrize("line", ["{}", "{}.png", "images/{}.png", "images\\{}"])
@pytest.mark.parametrize("place", ["{}.txt", "splits/{}_list.txt", "ImageSets/Main/{}.txt"])
def test_lists_of_splits(tmp_path, label, line, place):
    lists = {place.format(split): f"\ufeff{line.format(stem)}\r\n" for stem, split in SPLITS.items()}
    root = write_files(tmp_path, files("images/{stem}.png", label) | lists)
    assert {split: boxes_in(root, split) for split in SPLITS.values()} == {SPLITS[s]: expected(s) for s in SPLITS}


@pytest.mark.parametrize("label", ["labels/{stem}.txt", "Annotations/{stem}.xml"])
@pytest.mark.parametrize("ending", ["", ".png"])
def test_what_no_list_names_is_trained_on_only_without_a_list_for_training(tmp_path, label, ending):
    root = write_files(tmp_path, files("images/{stem}.png", label) | {"val.txt": f"b{ending}"})
    assert (boxes_in(root, "train"), boxes_in(root, "val")) == (expected("ac"), expected("b"))
    assert boxes_in(write_files(root, {"train.txt": f"a{ending}"}), "train") == expected("a")


def test_a_stem_without_an_image_is_named(tmp_path):
    root = write_files(tmp_path, files("images/{stem}.png", "labels/{stem}.txt") | {"train.txt": "a\nx"})
    write_files(root, {"data.yaml": "train: train.txt\nnames: [disc]"})
    with pytest.raises(DataError, match=r"train\.txt, line 2: 'x'"):
        boxes_in(root)


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{split}/images/{stem}.png", "{split}/labels/{stem}.xml"),
        ("img/{split}/{stem}.png", "xml/{split}/{stem}.xml"),
        ("{split}_photos/{stem}.png", "boxes/{stem}.xml"),
        ("photos/{stem}.png", "Annotations/{split}/{stem}.xml"),
    ],
)
def test_voc_in_any_folders(tmp_path, image, label):
    root = write_files(tmp_path / "set", files(image, label))
    for path, options in ((root, {}), (root, {"format": "voc"}), (pack(root, "zip"), {})):
        assert (boxes_in(path, "train", **options), boxes_in(path, "val", **options)) == (expected("a"), expected("b"))


def test_voc_files_of_one_name_go_to_the_images_of_their_folder(tmp_path):
    found = {f"{SPLITS[stem]}/{kind}/1.png": IMAGE for stem in "ab" for kind in ("images", "masks")}
    root = write_files(tmp_path, found | {f"{SPLITS[stem]}/xml/1.xml": voc(BOXES[stem]) for stem in "ab"})
    assert boxes_in(root, "val", task="detect") == {"1.png": [BOXES["b"]]}
    assert visgraft.open_dataset(root, "val", task="detect").key(0) == "val/images/1.png"


IN_CLASSES = ["train/cat/a.png", "train/dog/b.png"]
XYWH = [(0, 0, [8, 4, 32, 16], {}), (1, 0, [50, 10, 20, 20], {})]


@pytest.mark.parametrize(
    ("name", "annotations"),
    [
        ("voc", {key.replace("png", "xml"): voc(BOXES[key[-5]]) for key in IN_CLASSES}),
        ("coco", {"ann/all.json": coco(IN_CLASSES, XYWH)}),
        ("coco", {"meta/v2/all.json": coco(["a.png", "b.png"], XYWH)}),
    ],
)
def test_boxes_among_class_folders_are_a_choice(tmp_path, name, annotations):
    root = write_files(tmp_path, dict.fromkeys(IN_CLASSES, IMAGE) | annotations)
    with pytest.raises(DataError, match=f"--format {name} or --task detect"):
        visgraft.open_dataset(root)
    for options in ({"task": "detect"}, {"format": name}, as_read_before(2, name)):
        (part,) = read_splits(root, **options).values()
        assert [part[index].boxes.tolist() for index in range(2)] == [[list(BOXES[stem][1:])] for stem in "ab"]
    for options in ({"task": "classify"}, as_read_before(1, None), as_read_before(2, "folder")):
        assert read_splits(root, **options)["train"].classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"train/cat/Label/a.txt": "Tabby cat 8 4 40 20"}, r"a\.txt, line 1: .* starts with a name"),
        ({"annotations.xml": "<annotations><version>1.1</version></annotations>"}, "CVAT's own format"),
    ],
)
def test_boxes_that_cannot_be_read_are_named(tmp_path, more, cause):
    with pytest.raises(DataError, match=cause):
        visgraft.open_dataset(write_files(tmp_path, dict.fromkeys(IN_CLASSES, IMAGE) | more))


def test_a_description_in_a_folder_of_its_own(tmp_path):
    found = files("images/{split}/{stem}.png", "labels/{split}/{stem}.txt")
    del found["classes.txt"]
    root = write_files(tmp_path, found | {"config/x.yaml": "train: images/train\nval: images/test\nnames: [disc]"})
    assert boxes_in(root, "val") == boxes_in(root / "config/x.yaml", "val") == expected("c")


def test_missing_coco_images_are_not_taken_from_another_split(tmp_path):
    lists = {f"ann/{split}.json": coco(["a.png"], XYWH[:1]) for split in ("train", "val")}
    root = write_files(tmp_path, {"shots/train/a.png": IMAGE} | lists)
    assert boxes_in(root, "train") == expected("a")
    with pytest.raises(DataError, match=r"a\.png"):
        boxes_in(root, "val")


def test_a_table_in_another_encoding_is_the_reason_given(tmp_path):
    rows = ["file\tclass\txmin\tymin\txmax\tymax", *(f"{stem}.png\tdisc\t8\t4\t40\t20" for stem in BOXES)]
    images = {f"images/{stem}.png": IMAGE for stem in BOXES}
    with pytest.raises(DataError, match=r"labels\.csv is not UTF-8"):
        visgraft.open_dataset(write_files(tmp_path, images | {"labels.csv": "\n".join(rows).encode("utf-16")}))


def test_a_list_of_paths_beside_one_of_stems(tmp_path):
    lists = {"train.txt": "images/a.png", "val.txt": "b", "test.txt": "c"}
    root = write_files(tmp_path, files("images/{stem}.png", "labels/{stem}.txt") | lists)
    assert (boxes_in(root, "val"), boxes_in(root, "test")) == (expected("b"), expected("c"))
