import subprocess
import sys

import numpy as np
import pytest
from evaluation_support import open_for_evaluation
from image_sets import contents, make_classes, make_files

from visgraft import VisgraftError
from visgraft.core.errors import DataError
from visgraft.data.formats.csv_out import write_csv
from visgraft.data.open import open_dataset, open_splits
from visgraft.data.pack.write import pack_dataset


def test_bare_class_folders_are_divided_the_same_way_by_every_function(tmp_path):
    train, val = open_splits(make_classes(tmp_path, 10))
    assert np.bincount(train.labels).tolist() == [8, 8] and np.bincount(val.labels).tolist() == [2, 2]
    assert sorted(contents(train) + contents(val)) == contents(open_dataset(tmp_path))
    assert contents(open_dataset(tmp_path, "train")) == contents(train)
    assert contents(open_dataset(tmp_path, "Validation")) == contents(val)
    assert contents(open_for_evaluation(tmp_path, train.classes, split="val")) == contents(val)
    assert len(open_for_evaluation(tmp_path, train.classes)) == 20


@pytest.mark.parametrize("split_folders", [[""], ["train", "val"]])
def test_a_folder_its_table_and_their_packs_give_the_same_samples(tmp_path, split_folders):
    photos = tmp_path / "photos"
    for folder in split_folders:
        make_classes(photos / folder, 11, ["a", "a b", "a-b", "B", "10", "9"])
    rows = [(path.relative_to(tmp_path), path.parent.name, path.parent.parent.name) for path in photos.rglob("*.png")]
    np.random.default_rng(0).shuffle(rows)
    width = len(split_folders) + 1
    write_csv(tmp_path / "labels.csv", ["path", "label", "split"][:width], [row[:width] for row in rows])
    pack_dataset(photos, tmp_path / "pack", shards=2)
    pack_dataset(tmp_path / "labels.csv", tmp_path / "pack2")

    def seen(name):
        parts = open_splits(tmp_path / name)
        return [(part.classes, [(sample.label, sample.image.tobytes()) for sample in part]) for part in parts]

    assert seen("photos") == seen("labels.csv") == seen("pack") == seen("pack2")


def test_a_test_split_is_kept_out_of_training_and_is_evaluated_on(tmp_path):
    make_classes(tmp_path / "train"), make_classes(tmp_path / "test", 3)
    assert [len(part) for part in open_splits(tmp_path)] == [8, 2]
    assert len(open_for_evaluation(tmp_path, ["cat", "dog"])) == 6
    assert len(open_dataset(tmp_path, "train")) == 10
    everything = open_dataset(tmp_path)
    assert [everything[index].key for index in (0, 10, -1)] == [
        "train/cat/cat0.png",
        "test/cat/cat0.png",
        "test/dog/dog2.png",
    ]
    with pytest.raises(DataError, match="no val split; it has only train and test"):
        open_dataset(tmp_path, "val")


def test_a_class_missing_from_separate_validation_data_does_not_shift_the_labels(tmp_path):
    train, val = open_splits(make_classes(tmp_path / "a"), make_classes(tmp_path / "b", 1, ["dog"]))
    assert len(train) == 10 and val.classes == ["cat", "dog"]
    assert val.labels.tolist() == [1] and val[0].label == 1


def test_a_class_only_in_val_raises(tmp_path):
    make_classes(tmp_path / "train"), make_classes(tmp_path / "val", 1, ["cat", "dogs"])
    for arguments in ([tmp_path], [tmp_path / "train", tmp_path / "val"]):
        with pytest.raises(DataError, match=r"training data lacks: 'dogs'\. Did you mean dog\?"):
            open_splits(*arguments)


def test_evaluation_matches_classes_by_name(tmp_path):
    dataset = open_for_evaluation(make_classes(tmp_path, 1), ["dog", "eel", "cat"])
    assert [sample.label for sample in dataset] == dataset.labels.tolist() == [2, 0]
    with pytest.raises(DataError, match="the model lacks: 'cat', 'dog'"):
        open_for_evaluation(tmp_path, ["ant", "eel"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "holds no images"),
        (["cat/1.png", "cat/2.png"], "only one class to train on, 'cat'"),
        (["1.png", "2.png"], "without labels"),
        (["cat/1.png", "dog/1.png"], "too few images"),
        (["val/cat/1.png", "test/cat/1.png"], "no train split"),
        (["train/cat/1.png", "train/dog/1.png", "val/1.png"], "without labels, such as val/1.png"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(tmp_path, keys, message):
    with pytest.raises(DataError, match=message):
        open_splits(make_files(tmp_path, *keys))


def test_what_is_not_a_dataset_is_refused(tmp_path):
    make_classes(tmp_path / "flowers")
    (tmp_path / "flowers.zip").write_bytes(b"PK")
    for data, message in [
        (tmp_path / "flower", "does not exist. Did you mean flowers"),
        (tmp_path / "flowers.zip", "damaged or cut short"),
        ("", "is empty"),
        (iter([]), "map-style"),
    ]:
        with pytest.raises(DataError, match=message):
            open_dataset(data)
    with pytest.raises(DataError, match="no split called 'vall'"):
        open_dataset(tmp_path / "flowers", "vall")


def test_a_tab_separated_table_is_not_taken_for_packed_images(tmp_path):
    (make_files(tmp_path, "1.png") / "labels.tsv").write_text("path\tlabel\n1.png\tcat\n")
    assert contents(open_dataset(tmp_path / "labels.tsv")) == [("1.png", "cat")]


def test_opening_data_does_not_import_torch(tmp_path):
    code = "import sys, visgraft; visgraft.open_dataset(sys.argv[1])[0]; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, make_classes(tmp_path)], check=False).returncode == 0


def test_the_flowers_open_as_torchvision_opens_them(shared_data):
    from torchvision.datasets import ImageFolder

    for ours, split in zip(open_splits(shared_data / "flowers"), ("train", "val"), strict=True):
        theirs = ImageFolder(shared_data / "flowers" / split)
        assert (ours.classes, ours.labels.tolist()) == (theirs.classes, theirs.targets)
        np.testing.assert_array_equal(ours[-1].image, theirs[-1][0])


def test_boxes_are_divided_and_renumbered_by_name(shared_data):
    path = shared_data / "coco/annotations/instances_val2017.json"
    train, val = open_splits(path)
    assert (len(train), len(val)) == (63, 16)
    turned = open_for_evaluation(path, val.classes[::-1], split="val")
    assert [turned.classes[label] for label in turned[0].box_labels] == [
        val.classes[label] for label in val[0].box_labels
    ]
    assert (turned.annotation(0).box_labels + val.annotation(0).box_labels == len(val.classes) - 1).all()


def test_a_misspelt_option_is_refused(photos):
    with pytest.raises(VisgraftError, match="Did you mean split"):
        open_dataset(photos, splt="val")
