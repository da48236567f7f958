"""What the rows of a table or a shard say beside their labels: their splits, their files, and that they are faulty."""

import pytest
from image_sets import make_files
from shard_support import write_parquet, write_shard

from visgraft.core.errors import DataError
from visgraft.data.formats.table import read_splits

IMAGES = [f"{row}.png" for row in range(4)]
LABELS = ["cat", "dog", "cat", "dog"]


def write(root, name, *lines):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return root / name


@pytest.fixture(params=["csv", "parquet", "tar"])
def store(request, tmp_path):
    def store(**columns):
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        if request.param == "parquet":
            return write_parquet(tmp_path / "data.parquet", range(len(rows)), **columns)
        if request.param == "tar":
            write_shard(tmp_path / "0.tar", range(len(rows)), json=rows)
            return tmp_path / "0.tar"
        make_files(tmp_path, *(f"{row}.png" for row in range(len(rows))))
        lines = [",".join([f"{row}.png", *map(str, each.values())]) for row, each in enumerate(rows)]
        return write(tmp_path, "t.csv", ",".join(["path", *columns]), *lines)

    return store


def sizes(path, **options):
    return {split: len(part) for split, part in read_splits(path, **options).items()}


@pytest.mark.parametrize("target", [{"label": LABELS}, {"price": [0.5, 1.5, 2.5, 7.25]}])
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("train", [True, True, True, False]),
        ("test", [0, 0, 0, 1]),
        ("is_test", [False, False, False, True]),
        ("isTrainingImage", [1, 1, 1, 0]),
        ("in_test_set", ["no", "no", "no", "yes"]),
        ("Usage", ["Training", "Training", "Training", "PrivateTest"]),
        ("conjunto", ["entrenamiento", "entrenamiento", "Entrenamiento", "prueba"]),
        ("jeu", ["Entraînement", "Entraînement", "entrainement", "test"]),
        ("source", ["train2017", "train2017", "train_set", "holdout"]),
    ],
)
def test_every_format_tells_the_same_splits(store, target, name, cells):
    splits = read_splits(store(**target, **{name: cells}))
    assert {split: len(part) for split, part in splits.items()} == {"train": 3, "test": 1}
    assert "3.png" in splits["test"].key(0) and splits["train"].classes in (["cat", "dog"], ["price"])


@pytest.mark.parametrize(
    ("name", "cells", "meanings"),
    [
        ("split", ["train", "train", "extra", "test"], "Extra=val"),
        ("split", [0, 0, 1, 2], "0=train, 1=valid, 2=test"),
        ("partition", [0, 0, 1, 2], "1=val,2=test,*=train"),
    ],
)
def test_splits_of_unknown_meaning_are_refused_until_the_option_gives_it(store, name, cells, meanings):
    path = store(label=LABELS, **{name: cells})
    with pytest.raises(DataError, match=f"has the split .* as '{name}:\\w+=SPLIT"):
        read_splits(path)
    assert sizes(path, split_column=f"{name}:{meanings}") == {"train": 2, "val": 1, "test": 1}


@pytest.mark.parametrize(
    "columns",
    [
        {"bus": [0, 0, 0, 1], "train": [1, 1, 1, 0]},
        {"bus": [1, 1, 0, 1], "train": [1, 0, 0, 0]},
        {"label": ["train", "train", "train", "bus"], "train": [1, 1, 1, 0]},
    ],
)
def test_a_train_among_vehicles_is_no_split(store, columns):
    splits = read_splits(store(**columns))
    assert list(splits) == [None] and splits[None].classes == ["bus", "train"]


def test_a_flag_that_could_be_a_tag_or_a_split_is_refused(store):
    path = store(cat=[1, 1, 0, 1], dog=[0, 1, 1, 1], train=[1, 1, 1, 0])
    with pytest.raises(DataError, match="could mark the training rows, or be a tag"):
        read_splits(path)
    assert sizes(path, split_column="train") == {"train": 3, "test": 1}
    assert read_splits(path, label_column="cat,dog,train")[None].classes == ["cat", "dog", "train"]


def test_a_stray_word_among_class_numbers_is_refused_with_its_place(store):
    path = store(label=["0", "1", "0", "1", "x"])
    with pytest.raises(DataError, match=r"(line 6 of|row 4 of|0004\.png).* 'x'.*--task classify"):
        read_splits(path)
    assert read_splits(path, "classify")[None].classes == ["0", "1", "x"]


def test_a_stray_word_in_a_list_or_a_cls_is_never_a_class(tmp_path):
    write_shard(tmp_path / "0.tar", range(4), cls=[0, 1, 0, "x?"])
    lines = (f"{image} {label}" for image, label in zip(IMAGES, "010x", strict=True))
    for path in (tmp_path / "0.tar", write(make_files(tmp_path, *IMAGES), "t.txt", *lines)):
        with pytest.raises(DataError, match=r"(line 4 of|0003\.png).* 'x"):
            read_splits(path, "classify")


def test_minus_one_beside_class_numbers_is_no_label(tmp_path):
    root = make_files(tmp_path, *IMAGES)
    table = write(root, "t.csv", "path,label", "0.png,0", "1.png,1", "2.png,-1")
    with pytest.raises(DataError, match=r"line 4 .* '-1'.*table:labelled"):
        read_splits(table)
    assert read_splits(table, format="table:labelled")[None].classes == ["0", "1"]
    for options in ({"task": "classify"}, {"version": 1}):
        assert read_splits(table, **options)[None].classes == ["-1", "0", "1"]
    write(root, "t.csv", "path,label", "0.png,1", "1.png,-1")
    assert read_splits(table)[None].classes == ["-1", "1"]
    write(root, "t.csv", "path,label,split", "0.png,0,train", "1.png,1,train", "2.png,-1,test")
    assert read_splits(table)["test"].truth is None


def keys(path, **options):
    splits = read_splits(path, **options)
    return {split: [part.key(index) for index in range(len(part))] for split, part in splits.items()}


@pytest.mark.parametrize("first_is_local", [False, True])
@pytest.mark.parametrize(
    "cell",
    [
        "/{}",
        "/content/drive/set/{}",
        "D:\\set\\{}",
        "gs://bucket/set/{}",
        "https://example.org/set/{}?token=a.b",
        "/data/local-files/?d=images/{}",
        "/data/upload/1/ab12cd00-{}",
    ],
)
def test_paths_of_other_places_are_cut_to_the_end_that_is_here(tmp_path, cell, first_is_local):
    first = "images/0.png" if first_is_local else cell.format("0.png")
    root = make_files(tmp_path, "images/0.png", "images/1.png")
    write(root, "t.csv", "image,label", f"{first},cat", f"{cell.format('1.png')},dog")
    assert keys(root) == {None: ["images/0.png", "images/1.png"]}


@pytest.mark.parametrize(
    ("images", "missing"),
    [
        (["cats/0.png", "dogs/1.png"], "/x/cats/1.png"),
        (["train/0.png", "train/1.png"], "/x/val/1.png"),
        (["all/0.png"], "/y/0.png"),
    ],
)
def test_a_missing_image_is_not_taken_from_another_folder(tmp_path, images, missing):
    table = write(make_files(tmp_path, *images), "t.csv", "path,label", f"/x/{images[0]},cat", f"{missing},dog")
    assert missing in keys(table)[None]


def test_a_list_whose_images_are_not_found_is_not_left_out(tmp_path):
    root = make_files(tmp_path, "data_256/a/arch/0.png", "data_256/b/bar/0.png", "val_256/1.png")
    write(root, "places_val.txt", "1.png 0")
    write(root, "places_train_standard.txt", "/a/arch/0.png 0", "/b/bar/0.png 1")
    assert keys(root) == {"train": ["data_256/a/arch/0.png", "data_256/b/bar/0.png"], "val": ["val_256/1.png"]}
    write(root, "places_val.txt", "9.png 0")
    with pytest.raises(DataError, match=r"cannot find the images of .*places_val"):
        read_splits(root)
    write(root, "places_val.txt", "1.png 0")
    write(root, "places_train_standard.txt", "/a/arch/8.png 0", "/b/bar/9.png 1")
    with pytest.raises(DataError, match=r"cannot find the images of .*places_train_standard"):
        read_splits(root)


def test_the_masks_beside_a_list_are_not_its_images(tmp_path):
    root = make_files(
        tmp_path, *(f"{folder}/{name}" for folder in ("images", "annotations/trimaps") for name in IMAGES)
    )
    assert keys(write(root, "annotations/all.txt", "0 1", "1 2")) == {None: ["images/0.png", "images/1.png"]}
