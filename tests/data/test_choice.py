"""Which format reads a path, what it leaves, and data in several places."""

import json
import logging

import pytest
from image_sets import contents, make_classes, make_files

from visgraft import open_dataset
from visgraft.core.errors import DataError
from visgraft.data import check_data, pack_dataset
from visgraft.data.formats.table import read_splits
from visgraft.data.open import open_splits


def write_voc(folder, *names):
    for number, name in enumerate(names):
        make_files(folder, f"{folder.name}{number}.png")
        corners = "<xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax>"
        body = f"<annotation><object><name>{name}</name><bndbox>{corners}</bndbox></object></annotation>"
        (folder / f"{folder.name}{number}.xml").write_text(body, encoding="utf-8")
    return folder


def write_captions(folder, photos=10):
    make_files(folder, *(f"{number}.png" for number in range(photos)))
    images = [{"id": n, "file_name": f"{n // 5}.png", "caption": f"disc {n}"} for n in range(5 * photos)]
    boxes = [{"id": n, "image_id": n, "bbox": [1, 1, 5, 5], "tokens_positive": [[0, 4]]} for n in range(5 * photos)]
    (folder / "phrases.json").write_text(json.dumps({"images": images, "annotations": boxes}))
    return folder / "phrases.json"


def box_names(dataset):
    return [dataset.classes[label] for sample in dataset for label in sample.box_labels]


def test_a_pack_among_its_photos_is_no_tie_until_they_differ(tmp_path):
    pack_dataset(make_classes(tmp_path), tmp_path)
    assert len(open_dataset(tmp_path)) == 10
    make_files(tmp_path, "eel/1.png")
    with pytest.raises(DataError, match=r"(?s)--format folder.*11 samples.*--format tsv.*10 samples"):
        open_dataset(tmp_path)
    assert [len(open_dataset(tmp_path, format=name)) for name in ("folder", "tsv")] == [11, 10]


def test_what_another_format_leaves_is_counted(tmp_path):
    write_captions(tmp_path, 2)
    (make_files(tmp_path, "more/1.png", "more/2.png") / "film.mp4").write_text("a film")
    (tmp_path / "README.txt").write_text("for people")
    notes = " ".join(open_dataset(tmp_path).notes)
    assert "(2): more/1.png, more/2.png." in notes and "(1): film.mp4." in notes


def test_any_format_is_found_in_a_wrapper_and_in_a_folder_for_each_split(tmp_path):
    write_voc(tmp_path / "download/my_training", "dog", "cat"), write_voc(tmp_path / "download/my_testing", "Dog")
    splits = read_splits(tmp_path)
    assert {split: box_names(part) for split, part in splits.items()} == {"train": ["dog", "cat"], "test": ["dog"]}
    assert splits["test"].format == "voc" and not splits["test"].notes


def test_batches_of_boxes_are_not_taken_for_classes(tmp_path):
    write_voc(tmp_path / "monday", "dog", "cat"), write_voc(tmp_path / "tuesday", "eel")
    with pytest.raises(DataError, match=r"(?s)--task classify.*--format voc or --task detect"):
        open_dataset(tmp_path)
    assert box_names(open_dataset(tmp_path, task="detect")) == ["dog", "cat", "eel"]
    assert open_dataset(tmp_path, task="classify").classes == ["monday", "tuesday"]


def test_several_sources_are_joined_with_classes_matched_by_name(tmp_path):
    first = make_classes(tmp_path / "first", 1, ["dog", "eel"])
    make_classes(tmp_path / "second/train", 1, ["cat", "Dog"]), make_classes(tmp_path / "second/val", 1, ["cat"])
    train, val = open_splits([first, str(tmp_path / "second")])
    assert contents(train) == [
        ("first/dog/dog0.png", "dog"), ("first/eel/eel0.png", "eel"),
        ("second/train/Dog/Dog0.png", "dog"), ("second/train/cat/cat0.png", "cat"),
    ]  # fmt: skip
    assert (train.classes, val[0].key, val[0].label) == (["cat", "dog", "eel"], "second/val/cat/cat0.png", 0)
    for other, message in [
        (first, "given twice"),
        (write_voc(tmp_path / "boxes", "dog"), "cannot be classify"),
        (make_files(tmp_path / "bare", "1.png"), "bare has no labels"),
    ]:
        with pytest.raises(DataError, match=message):
            open_dataset([first, other])


def test_all_captions_of_a_photo_stay_on_one_side_whatever_their_keys(tmp_path):
    (path,) = pack_dataset(write_captions(tmp_path / "photos"), tmp_path / "pack")
    for file in (tmp_path / "pack").glob("*.tsv"):
        file.write_text(file.read_text().replace(".png#", "-cap-"))
    train, val = ([part.encoded(index) for index in range(len(part))] for part in open_splits(path))
    assert (len(val), len(set(val))) == (10, 2) and not set(train) & set(val)


def test_all_rows_of_a_photo_stay_on_one_side(tmp_path):
    rows = [f"{n}.png,{name}" for n in range(60) for name in ("a", "b", "c") if (n + ord(name)) % 4]
    (make_files(tmp_path, *(f"{n}.png" for n in range(60))) / "t.csv").write_text("\n".join(["path,label", *rows]))
    train, val = ({key for key, _ in contents(part)} for part in open_splits(tmp_path / "t.csv", task="classify"))
    assert len(val) > 8 and not train & val


def test_the_first_line_says_what_was_understood(tmp_path, caplog):
    make_classes(tmp_path / "training_set"), make_files(tmp_path, "test_set/1.png", "stray.png")
    with caplog.at_level(logging.INFO, "visgraft"):
        open_splits(tmp_path)
    assert caplog.messages[0] == (
        "The task is classify: format folder; 11 images; 2 classes (cat, dog); splits train 10, test 1 without labels."
    )


@pytest.mark.parametrize(
    "keys",
    [
        ["cat/1.png", "cat/2.png"],
        ["1.png", "2.png"],
        ["cat/1.png", "dog/1.png"],
        ["val/cat/1.png", "test/cat/1.png"],
        ["train/cat/1.png", "train/dog/1.png", "val/1.png"],
        ["train/cat/1.png", "train/dog/1.png", "val/cat/1.png", "val/eel/1.png"],
    ],
)
def test_the_check_gives_the_very_refusal_of_training(tmp_path, keys):
    with pytest.raises(DataError) as refusal:
        open_splits(make_files(tmp_path, *keys))
    assert check_data(tmp_path).errors == [str(refusal.value)]


def test_the_check_takes_validation_data_as_training_does(tmp_path):
    data = make_classes(tmp_path / "data", 1)
    assert not check_data(data, val=make_classes(tmp_path / "good", 1)).errors
    assert "lacks: 'eel'" in check_data(data, val=make_classes(tmp_path / "bad", 1, ["eel"])).errors[0]
