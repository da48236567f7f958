"""Finding the mask of each photo, and the splits."""

import shutil

import numpy as np
import pytest
from mask_support import class_map, expected, make_pairs, maps_of, photo, save

from visgraft import open_dataset
from visgraft.core.errors import DataError
from visgraft.data.formats.format import as_read_before
from visgraft.data.formats.table import read_splits

BOX = "<annotation><object><name>a</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></annotation>"  # noqa: E501


def other_kind(number):
    return class_map(number)[::-1].copy()


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Images/IMG_{}.JPG", "Ground Truth/img_{}.PNG"),
        ("images/{}.png", "labels/{}.bmp"),
        ("Bilder/{}.jpg", "Masken/{}_gt.tif"),
        ("x/{}.jpg", "y/{}.gif"),
        ("a/img{}.jpg", "a/mask{}.png"),
        ("{}.jpg", "{}.png"),
        ("p{}_jpg.rf.0a1b.jpg", "p{}_jpg.rf.0a1b_mask.png"),
        ("benign/b ({}).png", "benign/b ({})_mask.png"),
        ("case{}/scan.png", "case{}/seg.png"),
        ("raw/0006R0_f0{}.png", "LabeledApproved_full/0006R0_f0{}_L.png"),
        ("Task1-2_Input/ISIC_{}.jpg", "Task1_GroundTruth/ISIC_{}_segmentation.png"),
        ("images/Bengal_{}.jpg", "annotations/trimaps/Bengal_{}.png"),
        ("image_2/um_{}.png", "gt_image_2/um_road_{}.png"),
        ("imagesTr/c_{}_0000.png", "labelsTr/c_{}.png"),
        ("images/breed{}/p{}.jpg", "masks/p{}.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("Tile {}/images/part.jpg", "Tile {}/masks/part.png"),
        ("{}.jpg", "masks/{}.png"),
    ],
)
def test_each_photo_gets_its_mask(tmp_path, photos, masks):
    data = open_dataset(make_pairs(tmp_path, photos=photos, masks=masks))
    assert (data.task, data.format, data.classes, data.notes) == ("segment", "masks", ["0", "1", "2"], [])
    assert maps_of(data) == expected()


@pytest.mark.parametrize(
    ("photos", "masks", "val"),
    [
        ("@/{}.jpg", "@annot/{}.png", "val"),
        ("@/images/{}.jpg", "@/masks/{}.png", "Valid"),
        ("images/@/ADE_{}.jpg", "annotations/@/ADE_{}.png", "validation"),
        ("set/img_dir/@/{}.jpg", "set/ann_dir/@/{}.png", "val"),
        ("@_images/{}.jpg", "@_masks/{}.png", "val"),
        ("@/{}.jpg", "@_labels/{}_L.png", "val"),
        ("@/images/{}_@.tif", "@/1st_manual/{}_manual1.gif", "val"),
        ("leftImg8bit/@/ulm/ulm_0_{}_leftImg8bit.png", "gtFine/@/ulm/ulm_0_{}_gtFine_labelIds.png", "val"),
    ],
)
def test_splits_may_reuse_names(tmp_path, photos, masks, val):
    for split, first in (("train", 1), (val, 5)):
        for name in range(3):
            save(tmp_path / photos.replace("@", split).format(name), photo(first + name))
            save(tmp_path / masks.replace("@", split).format(name), class_map(first + name))
    splits = read_splits(tmp_path)
    assert {split: maps_of(part) for split, part in splits.items()} == {"train": expected(), "val": expected((5, 6, 7))}
    assert not splits["train"].notes


def test_splits_named_in_different_ways_and_a_test_split_without_masks(tmp_path):
    make_pairs(tmp_path, (1, 2, 3), "train/images/{}.jpg", "train/masks/{}.png")
    make_pairs(tmp_path, (4, 5), "val/images/{}.jpg", "val/gt/{}_gt.png")
    make_pairs(tmp_path, (6,), "test/images/{}.jpg", "")
    splits = read_splits(tmp_path)
    assert maps_of(splits["val"]) == expected((4, 5))
    assert (len(splits["train"]), len(splits["test"]), splits["test"].truth) == (3, 1, None)


def test_tiles_with_the_same_numbers_are_not_mixed_up(tmp_path):
    for number in range(1, 10):
        make_pairs(tmp_path, [number], *(f"{kind}/t_{number % 3}_{number // 3}.png" for kind in ("images", "masks")))
    assert maps_of(open_dataset(tmp_path)) == expected(range(1, 10))


@pytest.mark.parametrize(
    ("meant", "others"),
    [
        ("gt/{}_gtFine_labelIds.png", ["gt/{}_gtFine_color.png", "gt/{}_gtFine_instanceIds.png"]),
        ("gt/{}_gtFine_labelTrainIds.png", ["gt/{}_gtFine_labelIds.png", "gt/{}_gtFine_color.png"]),
        ("1st_manual/{}_manual1.gif", ["mask/{}_mask.gif", "2nd_manual/{}_manual2.gif"]),
        ("masks/{}.png", ["depth/{}.png"]),
    ],
)
def test_the_class_masks_are_chosen_among_several_kinds(tmp_path, meant, others):
    for other in others:
        make_pairs(tmp_path, masks=other, mask=other_kind)
    data = open_dataset(make_pairs(tmp_path, masks=meant))
    assert maps_of(data) == expected()
    assert "left out" in data.notes[0]


def test_kinds_of_mask_that_are_alike_ask_for_a_choice(tmp_path):
    make_pairs(make_pairs(tmp_path, masks="masks/anna/{}.png"), masks="masks/ben/{}.png", mask=other_kind)
    with pytest.raises(DataError, match=r"(?s)2 ways.*--format masks:anna/"):
        open_dataset(tmp_path)
    assert maps_of(open_dataset(tmp_path, format="masks:anna/")) == expected()
    with pytest.raises(DataError, match=r"no masks in .* have 'carl'"):
        open_dataset(tmp_path, format="masks:carl")


def test_voc_gives_boxes_unless_masks_are_asked_for(tmp_path):
    make_pairs(tmp_path, range(1, 10), "JPEGImages/{}.jpg", "")
    make_pairs(tmp_path, (1, 2, 3), "", "SegmentationClass/{}.png")
    make_pairs(tmp_path, (1, 2, 3), "", "SegmentationObject/{}.png", other_kind)
    for name, text in {"Segmentation/train": "1\n2\n", "Segmentation/val": "3\r\n", "Main/train": "3\n4\n"}.items():
        save(tmp_path / f"ImageSets/{name}.txt", text)
    assert maps_of(open_dataset(tmp_path, "train")) == expected((1, 2))
    for number in range(1, 10):
        save(tmp_path / f"Annotations/{number}.xml", BOX)
    assert open_dataset(tmp_path).task == "detect"
    assert "--task segment" in open_dataset(tmp_path).notes[-1]
    splits = read_splits(tmp_path, "segment")
    assert [maps_of(part) for part in splits.values()] == [expected((1, 2)), expected((3,))]
    save(tmp_path / "ImageSets/Segmentation/val.txt", "3\n2\n")
    with pytest.raises(DataError, match=r"both name JPEGImages/2\.jpg"):
        open_dataset(tmp_path, task="segment")


def test_a_table_may_give_the_splits(tmp_path):
    rows = "".join(f"{n - 1},{'valid' if n == 2 else 'train'},images/{n}.jpg,masks/{n}.png\n" for n in (1, 2, 3))
    save(make_pairs(tmp_path) / "metadata.csv", f"id,split,image_path,mask_path\n{rows}")
    assert [maps_of(part) for part in read_splits(tmp_path).values()] == [expected((1, 3)), expected((2,))]


def test_an_archive_is_read_in_place(tmp_path):
    save(make_pairs(tmp_path / "set") / "classes.txt", "soil\ncrop\nweed\n")
    data = open_dataset(shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set"))
    assert (maps_of(data), data.classes, data.notes) == (expected(), ["soil", "crop", "weed"], [])


def test_a_photo_without_a_mask_and_a_mask_without_a_photo_are_named(tmp_path):
    make_pairs(make_pairs(make_pairs(tmp_path), [4], masks=""), [5], photos="")
    data = open_dataset(tmp_path)
    assert "masks without a photo (1): masks/5.png" in data.notes[0]
    assert "4.jpg has no mask" in data.notes[1]
    with pytest.raises(DataError, match=r"4\.jpg has no mask"):
        data[3]


def test_photos_alone_are_no_data_for_segmentation(tmp_path):
    with pytest.raises(DataError, match=r"found no masks.*holds both"):
        open_dataset(make_pairs(tmp_path) / "images", task="segment")


def test_classes_of_photos_stay_classes(tmp_path):
    for folders in (("mask", "no_mask"), ("cat", "dog")):
        root = make_pairs(tmp_path / folders[0], (1, 2, 3), *(f"{name}/{{}}.png" for name in folders), photo)
        assert open_dataset(root).classes == list(folders)


def test_what_may_be_classes_asks_for_the_task(tmp_path):
    make_pairs(
        tmp_path,
        photos="photo/{}.jpg",
        masks="sketch/{}.jpg",
        mask=lambda _: np.repeat([0, 255], 384).reshape(24, 32).astype(np.uint8),
    )
    with pytest.raises(DataError, match=r"--task segment.*--format folder"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, task="segment").classes == ["0", "255"]
    assert open_dataset(tmp_path, format="folder").classes == ["photo", "sketch"]


def test_masks_are_no_class_but_for_a_run_that_took_them_for_one(tmp_path):
    with pytest.raises(DataError, match="photos with masks"):
        open_dataset(make_pairs(tmp_path), task="classify")
    for before in (as_read_before(1, None), as_read_before(2, "folder")):
        assert read_splits(tmp_path, "classify", **before)[None].classes == ["images", "masks"]


def test_camvid(shared_data):
    data = open_dataset(shared_data / "camvid", "val", unlabelled=11)
    assert (len(data), data.classes) == (101, list(map(str, range(11))))
    assert data[0].class_map.min() == -1
