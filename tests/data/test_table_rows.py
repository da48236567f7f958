"""What the rows of a table or a shard say beside their labels: their splits, their files, and that they are faulty."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from archive_support import PACKINGS, pack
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


@pytest.fixture(params=["csv", "jsonl", "parquet", "tar"])
def store(request, tmp_path):
    def store(**columns):
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        if request.param == "parquet":
            return write_parquet(tmp_path / "data.parquet", range(len(rows)), **columns)
        if request.param == "tar":
            write_shard(tmp_path / "0.tar", range(len(rows)), json=rows)
            return tmp_path / "0.tar"
        make_files(tmp_path, *(f"{row}.png" for row in range(len(rows))))
        if request.param == "jsonl":
            return write(tmp_path, "t.jsonl", *(json.dumps({"path": f"{n}.png", **row}) for n, row in enumerate(rows)))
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
        ("split", ["a", "b", "val", "test"], "*=train"),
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
    with pytest.raises(
        DataError, match=r"(line 6 of .*csv|line 5 of .*jsonl|row 4 of|0004\.png).* 'x'.*--task classify"
    ):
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


def labels(path, **options):
    part = next(iter(read_splits(path, **options).values()))
    return [part.truth.text(index).replace("; ", ";") for index in range(len(part))]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["0 0.png", "1 1.png", "0 2.png"], ["dog", "cat", "dog"]),
        (["7\t0.000000\t0.png", "8\t1.000000\t1.png", "9\t0.000000\t2.png"], ["dog", "cat", "dog"]),
        (["0.png\t1,0", "1.png\t0,1", "2.png\t1,0"], ["dog", "cat", "dog"]),
        (["0.png 1,0", "1.png 0,1", "2.png 1,1"], ["dog", "cat", "cat;dog"]),
        (["0.png 1 0", "1.png 0 0", "2.png 1 1"], ["dog", "", "cat;dog"]),
        (["0.png Great Dane", "1.png pug", "2.png Great Dane"], ["Great Dane", "pug", "Great Dane"]),
        (["0 707-320", "1 Cessna 172", "2 707-320"], ["707-320", "Cessna 172", "707-320"]),
    ],
)
def test_the_forms_of_a_list(tmp_path, lines, expected):
    root = make_files(tmp_path, *IMAGES[:3])
    write(root, "classes.txt", "dog", "cat")
    write(root, "train_list.txt", *lines)
    assert [set(text.split(";")) for text in labels(root)] == [set(text.split(";")) for text in expected]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["0.png cat train", "1.png dog test", "2.png cat train"], "line 1 .* reads '0.png cat train'"),
        (["0.png 1 0 0", "1.png 0 1 1"], r"has 3 flags, but .*classes\.txt has 2 names"),
        (["0.png 1 0", "1.png 0 1", "2.png 1 1", "3.png 1 0 0"], "line 4 .* a list of 2 numbers"),
        (["0 1 1", "1 2 1"], "several numbers.*'column 2', 'column 3'"),
        (["1 0.png", "2 1.png"], "no path column"),
    ],
)
def test_a_list_of_unclear_form_is_refused(tmp_path, lines, message):
    write(make_files(tmp_path, *IMAGES), "classes.txt", "dog", "cat")
    with pytest.raises(DataError, match=message):
        read_splits(write(tmp_path, "train.txt", *lines))


def test_one_of_several_numbers_is_chosen_as_a_column(tmp_path):
    table = write(make_files(tmp_path, *IMAGES), "trainval.txt", "0 1 1 1", "1 3 2 1")
    assert (labels(table, label_column="column 2"), labels(table, label_column="column 3")) == (["1", "3"], ["1", "2"])


def test_a_header_tells_the_columns_of_what_could_be_a_list(tmp_path):
    lines = ["label\tsite\tpath", "0\t5\t0.png", "1\t5\t1.png"]
    assert labels(write(make_files(tmp_path, *IMAGES), "t.tsv", *lines)) == ["0", "1"]


@pytest.mark.parametrize("task", [None, "multilabel"])
def test_a_column_whose_name_ends_in_label_goes_before_other_facts(tmp_path, task):
    root = make_files(tmp_path, *(f"images_00{row % 2}/images/{row}.png" for row in range(4)))
    rows = ["0.png,Mass|Edema,0,30,PA", "1.png,Mass,1,31,AP", "2.png,Edema,0,47,PA", "3.png,Mass,1,52,AP"]
    write(root, "entries.csv", "Image Index,Finding Labels,Follow-up #,Patient Age,View", *rows)
    assert labels(root, task=task) == ["Edema;Mass", "Edema", "Mass", "Mass"]


@pytest.mark.parametrize("packing", [None, *PACKINGS])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [(['a, "b"', "cät"], ['a, "b"', "cät"]), ([["sea", "sun set"], []], ["sea;sun set", ""]), ([3, 0], ["3", "0"])],
)
def test_the_metadata_files_of_the_hub(tmp_path, packing, suffix, cells, expected):
    root = tmp_path / "set"
    rows = [{"file_name": f"{n}.png", "label": cell, "by": {"note": "a\nb"}} for n, cell in enumerate(cells)]
    for split in ("train", "test"):
        make_files(root / split, *IMAGES[:2])
        if suffix == "jsonl":
            write(root, f"{split}/metadata.jsonl", "", *map(json.dumps, rows))
        else:
            pq.write_table(pa.Table.from_pylist(rows), root / split / "metadata.parquet")
    path = pack(root, packing) if packing else root
    assert sizes(path) == {"train": 2, "test": 2} and labels(path) == expected


@pytest.mark.parametrize("line", ['{"file_name": "1.png", ', "[1]", '{"file_name": "1.png"}'])
def test_a_bad_line_of_json_is_named(tmp_path, line):
    write(make_files(tmp_path, *IMAGES), "metadata.jsonl", '{"file_name": "0.png", "label": "a"}', "", line)
    with pytest.raises(DataError, match=r"line 3 of .*metadata\.jsonl"):
        read_splits(tmp_path)
