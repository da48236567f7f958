"""Label tables as people keep them: one for each split, those of competitions, and lists of path and number."""

import shutil

import pytest
from evaluation_support import open_for_evaluation
from hypothesis import given, settings
from hypothesis import strategies as st
from image_sets import contents, make_files

from visgraft import open_dataset
from visgraft.core.errors import DataError
from visgraft.data.formats.table import read_splits
from visgraft.data.screening import fingerprint


@pytest.fixture
def make(tmp_path):
    def make(images, tables):
        """`images` are separated by commas, and the lines of a table by " / "."""
        root = make_files(tmp_path / "set", *images.split(","))
        for name, text in tables.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text.replace(" / ", "\n") + "\n", encoding="utf-8")
        return root

    return make


def read(path, task=None, **options):
    """Each split's targets by key."""
    return {
        split: {part.key(index): part.truth and part.truth.text(index) for index in range(len(part))}
        for split, part in read_splits(path, task, **options).items()
    }


def notes(path, **options):
    return " ".join(open_dataset(path, **options).notes)


SPLIT_IMAGES = "train/1.png,train/2.png,val/1.png,test/1.png"
SPLIT_LABELS = {
    "train": {"train/1.png": "cat", "train/2.png": "dog"},
    "val": {"val/1.png": "dog"},
    "test": {"test/1.png": "cat"},
}


@pytest.mark.parametrize(
    ("name", "train", "val", "test"),
    [
        ("{}/_classes.csv", "filename, dog, cat / 1.png, 0, 1 / 2.png, 1, 0", "filename,dog / 1.png,1",
         "filename,cat,dog / 1.png,1,0"),
        ("{}/metadata.csv", "file_name,label / 1.png,cat / 2.png,dog", "file_name,label / 1.png,dog", "1.png,cat"),
        ("{}.csv", "id,label / 1,cat / 2,dog", "label;id / dog;1", "id,class / 1,cat"),
        ("{}Labels.CSV", "path,label / 1.png,cat / 2.png,dog", "path,label / val\\1.png,dog",
         "path,label / /mnt/test/1.png,cat"),
        ("annotations/labels_{}.tsv", "1.png\tcat / 2.png\tdog", "val/1.png\tdog", "1.png\tcat"),
        ("lists/{}_list.txt", "./train/1.png cat / ./train/2.png dog", "1.png dog", "../test/1.png cat"),
    ],
    ids=lambda text: text[:24],
)  # fmt: skip
def test_a_table_for_each_split(make, name, train, val, test):
    root = make(SPLIT_IMAGES, {name.format("train"): train, name.format("val"): val, name.format("test"): test})
    assert read(shutil.make_archive(root.parent / "download", "zip", root.parent, "set")) == read(root)
    assert read(root) == SPLIT_LABELS and open_dataset(root, "test").classes == ["cat", "dog"]


def test_tags_in_any_split_make_all_of_them_tags(make):
    tables = {"train/_classes.csv": "file,a,b / 1.png,1,0 / 2.png,0,1", "val/_classes.csv": "file,a,b,c / 1.png,1,0,1"}
    root = make(SPLIT_IMAGES, tables)
    assert (open_dataset(root, "train").task, read(root)["val"]) == ("multilabel", {"val/1.png": "a; c"})


def test_the_training_table_settles_how_the_others_are_read(make):
    tables = {"train.csv": "id,x,y / 1,0.5,1.5 / 2,2.5,3", "val.csv": "id,y,x,z / 1,4,0,7"}
    assert read(make(SPLIT_IMAGES, tables))["val"] == {"val/1.png": "x 0; y 4"}
    tables = {"train.csv": "id,label / 1,1 / 2,0", "val.csv": "id,label / 1,1.0"}
    assert read(make(SPLIT_IMAGES, tables))["val"] == {"val/1.png": "1"}


def test_a_one_hot_table_may_have_classes_of_any_name(make):
    table = "filename,student id,target,Unlabeled / 1.png,1,0,0 / 2.png,0,1,0 / 3.png,0,0,1"
    root = make("train/1.png,train/2.png,train/3.png", {"train/_classes.csv": table})
    assert read(root) == {None: {"train/1.png": "student id", "train/2.png": "target"}}
    assert "left out 1 rows without a label, on lines 4" in notes(root)


@pytest.mark.parametrize(
    ("val", "message"),
    [
        ("id,label / 1,dog,7", r"line 2 of .*val\.csv has 3 cells"),
        ("id,label / 9,dog", r"cannot find the images of .*val\.csv"),
        ("id,label", r"val\.csv has a header but no rows"),
        ("id,y / 1,0.5", r"val\.csv has numbers .*the same columns"),
    ],
)
def test_a_bad_validation_table_does_not_pass_for_none(make, val, message):
    with pytest.raises(DataError, match=message):
        open_dataset(make(SPLIT_IMAGES, {"train.csv": "id,label / 1,cat / 2,dog", "val.csv": val}))


def test_an_image_that_is_judged_is_not_trained_on(make):
    root = make("images/1.png,images/2.png", {"train.csv": "id,label / 1,a / 2,b", "val.csv": "id,label / 2,b"})
    assert read(root) == {"train": {"images/1.png": "a"}, "val": {"images/2.png": "b"}}
    assert "images/2.png on line 3" in notes(root)
    with pytest.raises(DataError, match=r"every training image .* in val or test too"):
        open_dataset(make("images/1.png", {"val.csv": "id,label / 1,a / 2,b"}))


@pytest.mark.parametrize(
    ("images", "others"),
    [
        ("train/a1.jpg,train/b2.jpg", "test/a1.jpg,train_masks/a1.png,train_masks/b2.png"),
        ("train_images/a1.PNG,train_images/b2.jpeg", "test_images/c3.png,train_thumbnails/a1.png"),
        ("train/train/a1.tif,train/train/b2.tif", "test/test/c3.tif"),
        ("jpeg/train/a1.jpg,jpeg/train/b2.jpg", "jpeg/test/a1.jpg,jpeg/test/b2.jpg"),
        ("images_001/images/a1.png,images_002/images/b2.png", "images_002/images/c3.png"),
        ("train_images/cat/a1.png,train_images/dog/b2.png", "test_images/c3.png"),
        ("train/a/a1.png,train/b/b2.png", "test/c/c3.png"),
        ("a1.png,b2.png", "c3.png"),
    ],
)
@pytest.mark.parametrize("header", ["image_id,label", "StudyInstanceUID;breed"])
def test_a_competition_opens_alike_from_its_folder_and_its_table(make, images, others, header):
    mark = ";" if ";" in header else ","
    tables = {"train.csv": f"{header} / b2{mark}dog / a1{mark}cat", "test.csv": "image_id / c3"}
    root = make(f"{images},{others}", tables | {"sample_submission.csv": f"{header} / c3{mark}cat"})
    expected = list(zip(images.split(","), ["cat", "dog"], strict=True))
    assert contents(open_dataset(root / "train.csv")) == expected
    assert contents(open_dataset(root)) == expected
    assert "test.csv: left out, since it has no labels" in notes(root) and "sample_submission.csv" in notes(root)


@pytest.mark.parametrize(
    "test",
    ["id,age,sex / 1,30,f", "id,age,sex,ill / 1,30,f,", "id,age,sex,ill / 1,30,f,NaN", "id,age,sex", "id / 77"],
)
def test_the_submission_shows_the_targets_among_other_columns(make, test):
    tables = {"train.csv": "id,age,sex,ill / 1,31.5,f,0 / 2,60,m,1", "sampleSubmission.csv": "id,ill / 1,0.5"}
    root = make(SPLIT_IMAGES, tables | {"test.csv": test})
    assert read(root) == read(root / "train.csv") == {None: {"train/1.png": "0", "train/2.png": "1"}}


def test_ids_are_told_from_other_numbers_and_may_have_lost_their_zeros(make):
    table = ",grade,number / 0,1,3 / 1,1,1 / 2,0,2 / 3,0,4"
    root = make("train/001.png,train/002.png,train/003.png,train/004.png", {"labels.csv": table})
    assert list(read(root)[None].values()) == ["1", "0", "1", "0"]


def test_a_missing_image_is_not_taken_from_another_split(make):
    root = make("train/1.png,test/2.png", {"train.csv": "id,label / 1,a / 2,b"})
    with pytest.raises(DataError, match=r"train/2\.png \(line 3 of .*train\.csv\)"):
        open_dataset(root)[1]


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        ("train/1.png,train/1.jpg", {"train.csv": "id,label / 1,a"}, "could be train/1.jpg or train/1.png"),
        ("left/1.png,right/1.png", {"train.csv": "id,label / 1,a"}, "could be those in left, right"),
        ("train/a.png,train/b.png", {"train.csv": "a,cat / b,dog"}, "has no header"),
        ("train/1.png,test/2.png", {"train.csv": "key,label / x,a"}, "cannot find the images .* none of 'key'"),
        ("images/1.png", {"a.csv": "id,label / 1,a", "b.csv": "id,label / 1,b"}, r"a\.csv, b\.csv\. Name the table"),
        ("cat/1.png,dog/2.png", {"train.csv": "path,label / cat/1.png,"}, "(?s)--format folder.*line 2 "),
        ("x_1/1.png,x_2/2.png", {"train.csv": "id,note / 1,a / 2,b"}, "no label column"),
        ("cat/1.png,cat/2.png,dog/3.png", {"labels.csv": "file,label / 1.png,cat / 2.png,dog / 3.png,dog"}, "2 ways"),
        ("seen/1.png,seen/2.png,new/3.png", {"labels.csv": "file,label / 1.png,cat / 2.png,dog"}, "--format table"),
    ],
)
def test_what_could_be_read_in_several_ways_is_refused(make, images, tables, message):
    with pytest.raises(DataError, match=message):
        open_dataset(make(images, tables))


@pytest.mark.parametrize(
    "table",
    [
        "path,label / cat/1.png,0 / dog/3.png,1",
        "path,label,confidence / cat/1.png,cat,0.9 / cat/2.png,dog,0.5 / dog/3.png,dog,0.8",
        "path,licence / cat/1.png,mine / dog/3.png,yours",
        "path,label / elsewhere/9.png,owl",
        "id,class / 1,cat / 3,dog",
    ],
)
def test_class_folders_stay_so_beside_a_table_that_adds_nothing(make, table):
    root = make("cat/1.png,cat/2.png,dog/3.png", {"list.csv": table})
    assert fingerprint(open_dataset(root)) == fingerprint(open_dataset(root, format="folder"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", "id,class / 1,a / 2,b"),
        ("masks.csv", "image,label / 1.png,m/1.png / 2.png,m/2.png"),
        ("train.txt", "images/1.png Annotations/1.xml / images/2.png Annotations/2.xml"),
        ("out.csv", "path,label,confidence / 1.png,cat,0.5 / 2.png,cat,0.6"),
        ("out.csv", "path,labels,cat,dog / 1.png,cat,0.5,0.1 / 2.png,,0.1,0.2"),
        ("credits.csv", "file,author / 1.png,me / 2.png,you"),
    ],
)
def test_other_tables_are_told_from_that_of_the_labels(make, name, text):
    root = make("images/1.png,images/2.png", {"images/pets.csv": "id,label / 2,cat / 1,dog", name: text})
    assert read(root) == {None: {"images/1.png": "dog", "images/2.png": "cat"}}


def test_a_point_is_a_target_when_numbers_are_asked_for(make):
    root = make("1.png,2.png", {"t.csv": "file,width,height,x,y / 1.png,16,12,0.5,3 / 2.png,16,12,7.5,1"})
    assert open_dataset(root, task="regress").classes == ["x", "y"]


def test_a_list_with_several_labels_is_refused_with_its_line(make):
    with pytest.raises(DataError, match=r"line 1 .* one label"):
        open_dataset(make("1.png", {"t.txt": "1.png 0 1 0 7 2 3 9"}) / "t.txt")


def test_tables_give_their_splits_to_class_folders(make):
    root = make("cat/1.png,cat/2.png,dog/3.png", {"train.txt": "cat/1.png 0 / dog/3.png 1", "test.txt": "cat/2.png 0"})
    assert read(root) == {"train": {"cat/1.png": "0", "dog/3.png": "1"}, "test": {"cat/2.png": "0"}}


def test_a_table_for_the_test_images_alone_is_not_trained_on(make):
    root = make("train/cat/1.png,train/dog/2.png,test/3.png", {"test.csv": "file,label / 3.png,cat"})
    assert [label for _, label in contents(open_dataset(root, "train"))] == ["cat", "dog"]


@pytest.mark.parametrize("gap", " \t")
def test_list_numbers_are_the_class_indices(make, gap):
    lines = " / ".join(f"a b/my photo {number}.png{gap}{number % 12}" for number in range(24))
    images = ",".join(f"train/a b/my photo {number}.png" for number in range(24))
    root = make(f"{images},val/x.png", {"meta/train.txt": lines, "meta/val.txt": "x.png 10"})
    assert open_dataset(root, "val")[0].label == 10
    assert contents(open_dataset(root / "meta/val.txt")) == [("val/x.png", "10")]
    assert contents(open_dataset(root, "train")) == contents(open_dataset(root / "meta/train.txt"))
    assert open_dataset(root / "meta/train.txt").classes[2] == ("2" if gap == " " else "10")


@pytest.mark.parametrize(
    ("name", "text", "first"),
    [
        ("classes.txt", "sea lion / ant / owl", 0),
        ("meta/labels.txt", "sea lion / ant / owl", 1),
        ("meta/label_list.txt", "2 owl / 0 sea lion / 1 ant", 0),
        ("class_names.txt", "1: sea lion / 2: ant / 3: owl", 1),
        ("obj.names", "sea lion,0 / ant,1 / owl,2", 0),
    ],
)
def test_a_names_file_names_the_numbers(make, name, text, first):
    lists = {"meta/train.txt": f"1.png {first} / 2.png {first + 2}", "meta/val.txt": f"1.png {first + 1}"}
    root = make(SPLIT_IMAGES, lists | {name: text, "README.txt": "a / b / c"})
    assert read(root) == {"train": {"train/1.png": "sea lion", "train/2.png": "owl"}, "val": {"val/1.png": "ant"}}
    assert open_dataset(root).classes == ["sea lion", "ant", "owl"]
    assert open_for_evaluation(root / "meta/val.txt", ["ant", "owl"], task="classify").labels.tolist() == [0]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1.png  0\r\n\r\n2.png 1  \r\n",
        "My photos / path label / 1.png 0 / # checked / 2.png\t1 / 1.png 0",
        '"1.png" 0 / "2.png" 1',
        "1 0 / 2 1",
        "1.png\t0 / 2.png\t1",
        ".\\1.png 0 / 2.png\u00a01",
    ],
)
def test_a_list_as_people_type_it(make, text):
    assert read(make("1.png,2.png", {"list.txt": text})) == {None: {"1.png": "0", "2.png": "1"}}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"train.txt": "1.png 0 / 2.png 1 / 1.png 0 7"}, r"line 3 of .*train\.txt reads '1.png 0 7'"),
        ({"train.txt": "1.png 0 / 1.png 0 / 2.png"}, r"line 3 of .*train\.txt has no label"),
        ({"train.txt": "1.png 0 / 2.png -1"}, r"line 2 of .*train\.txt has no label"),
        ({"train.txt": "1.png 0 / 2.png 2", "classes.txt": "a / b"}, r"line 2 .* number 2, but .*classes\.txt"),
        ({"train.txt": "1.png 0 / 2.png 1", "classes.txt": "a / b", "names.txt": "b / a"}, "both name the classes"),
    ],
)
def test_a_bad_list_is_refused_with_its_line(make, tables, message):
    with pytest.raises(DataError, match=message):
        open_dataset(make(SPLIT_IMAGES, tables))


@pytest.mark.parametrize("label", ["", " -1", " 0"])
def test_a_test_list_without_true_labels_is_not_scored(make, label):
    images = ",".join(f"test/{number}.png" for number in range(10))
    test = " / ".join(f"{number}.png{label}" for number in range(10))
    root = make(f"{SPLIT_IMAGES},{images}", {"train.txt": "1.png 0 / 2.png 1", "test.txt": test})
    assert len(open_for_evaluation(root, ["0", "1"], task="classify")) == 2


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("data_split", "train train val test"),
        ("Split Name", "Training TRAIN validation Test"),
        ("fold", "train train dev testing"),
        ("Teil", "train train valid test"),
        ("is_valid,is_test", "False,0 False,0 True,0 False,1"),
        ("is_train,is_val", "yes,no yes,no no,yes no,no"),
    ],
)
@pytest.mark.parametrize("target", ["label", "y"])
def test_a_split_column_is_known_by_its_content(make, header, cells, target):
    rows = [f"{row}.png,{row}.5,{cell}" for row, cell in enumerate(cells.split())]
    root = make("0.png,1.png,2.png,3.png", {"t.csv": " / ".join([f"path,{target},{header}", *rows])})
    found = {split: list(part) for split, part in read(root / "t.csv").items()}
    assert found == {"train": ["0.png", "1.png"], "val": ["2.png"], "test": ["3.png"]}


def test_a_split_that_starts_far_down_is_found(make):
    table = "path,label,part / " + "1.png,a,train / " * 500 + "2.png,b,test"
    assert list(read(make("1.png,2.png", {"t.csv": table}) / "t.csv")) == ["train", "test"]


def test_the_folders_of_the_images_give_the_splits_where_no_column_does(make):
    root = make(
        SPLIT_IMAGES, {"t.csv": "path,label / train/1.png,cat / train/2.png,dog / val/1.png,dog / test/1.png,cat"}
    )
    assert read(root / "t.csv") == read(root) == SPLIT_LABELS
    bare = "file,label,use / 1.png,cat,train / 2.png,dog,train / 1.png,dog,val / 1.png,cat,test"
    assert read(make(SPLIT_IMAGES, {"t.csv": bare})) == SPLIT_LABELS


@pytest.mark.parametrize(
    ("header", "cells"),
    [("vehicle", "train bus train"), ("fold", "0 1 2"), ("is_valid", "1 1 0"), ("use", "train " * 3)],
)
def test_other_columns_are_no_splits(make, header, cells):
    rows = [f"{row}.png,a,{cell}" for row, cell in enumerate(cells.split())]
    assert list(read(make("0.png,1.png,2.png", {"t.csv": " / ".join([f"path,label,{header}", *rows])}))) == [None]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,label,use / 1.png,a,train / 2.png,b,test / 3.png,a,", "line 4 .* split '' in the column 'use'"),
        ("path,label,data_split / 1.png,a,train / 2.png,b,extra", "line 3 .* split 'extra'"),
        ("path,label,f1,f2 / 1.png,a,train,val / 2.png,b,val,train", "'f1' and 'f2'.*split_column"),
        ("path,label / 1.png,a / 2.png,b / 1.png,b", "1.png on lines 2 and 4.*--task multilabel"),
        ("path,y / 1.png,0.5 / 2.png,1 / ./1.png,2", "1.png on lines 2 and 4.*--task regress"),
        ("path,label / 1.png,a / 2.png,N/A / 3.png,nan", r"line 3 .*'N/A'.*2 in all.*table:labelled.*--task classify"),
        ("path,tags / 1.png,a;b / 2.png,nan", "line 3 .*'nan'.*empty the cell"),
        ("path,label / 1.png,0 / 2.png,1 / 3.png,None", "line 4 .*'None'"),
        ("path,dx,age / 1.png,a,0.5 / 2.png,b,1 / 3.png,a,2 / 4.png,b,7", "no label column.*label_column"),
    ],
)
def test_unclear_rows_are_refused_with_their_lines(make, table, message):
    with pytest.raises(DataError, match=message):
        open_dataset(make("1.png,2.png,3.png,4.png", {"t.csv": table}) / "t.csv")


@pytest.mark.parametrize(
    ("table", "kept"),
    [
        ("path,label / 1.png,none / 2.png, / 3.png,b / 4.png,#N/A", ["none", "b"]),
        ("path,y / 1.png,0.5 / 2.png, / 3.png,2 / 4.png,NaN", ["y 0.5", "y 2"]),
        ("path,a,b / 1.png,1,1 / 2.png,, / 3.png,0,1 / 4.png,1,NA", ["a; b", "b"]),
    ],
)
def test_rows_without_a_label_can_be_left_out(make, table, kept):
    root = make("1.png,2.png,3.png,4.png", {"t.csv": table})
    assert list(read(root, format="table:labelled")[None].values()) == kept
    assert "2 rows without a label, on lines 3, 5" in notes(root, format="table:labelled")


def test_a_whole_number_is_one_class_however_it_is_written(make):
    root = make("1.png,2.png,3.png,4.png", {"t.csv": "path;label / 1.png;1 / 2.png;1.0 / 3.png;0,0 / 4.png;0"})
    assert list(read(root)[None].values()) == ["1", "1", "0", "0"]


@pytest.mark.parametrize(
    "columns",
    ["xmin,ymin,xmax,ymax", "x,y,w,h", "bbox_x,bbox_y,bbox_width,bbox_height", "Left,Top,Right,Bottom", "X1,Y1,X2,Y2"],
)
@pytest.mark.parametrize("task", [None, "classify"])
def test_a_table_of_boxes_never_labels_whole_images(make, columns, task):
    root = make("1.png,2.png", {"t.csv": f"file,class,{columns} / 1.png,a,1,1,5,5 / 1.png,a,2,2,6,6 / 2.png,b,1,1,5,5"})
    for path in (root, root / "t.csv"):
        try:
            assert open_dataset(path, task=task).task == "detect"
        except DataError as error:
            assert "box" in str(error).replace(str(root), "")


@pytest.mark.parametrize(
    ("table", "labels"),
    [
        ("path,label,data_split / 1.png,a,train / 2.png,b,test", ["a", "b"]),
        ("path,label / train/1.png,NA / test/1.png,1 / test/1.png,1.0", ["1", "1.0", "NA"]),
        ("path,label,x,y,w,h / 1.png,a,1,1,5,5 / 1.png,b,2,2,5,5", ["a", "b"]),
        ("path,target,b,c / 1.png,1,0,0 / 2.png,0,1,0", ["1", "0"]),
    ],
)
def test_the_first_releases_runs_get_the_reading_that_they_began_with(make, table, labels):
    root = make(f"1.png,2.png,{SPLIT_IMAGES}", {"t.csv": table})
    assert [label for _, label in contents(read_splits(root / "t.csv", "classify", version=1)[None])] == labels


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["train", "val"]), st.integers(0, 3)), min_size=1, max_size=8), st.randoms())
def test_every_layout_gives_the_same_samples(tmp_path_factory, samples, random):
    samples = list(enumerate([("train", 0), ("train", 1), ("val", 0), *samples]))
    random.shuffle(samples)
    expected = {
        split: {f"{split}/n {n}.png": str(c) for n, (s, c) in samples if s == split} for split in ("train", "val")
    }
    layouts = [
        ("{}.csv", "uid,label", lambda n, c: f"n {n},{c}"),
        ("meta/{}.txt", "", lambda n, c: f"n {n}.png {c}"),
        ("{}/_classes.csv", "filename,0,1,2,3", lambda n, c: f"n {n}.png," + ",".join("01"[c == k] for k in range(4))),
    ]
    for name, header, row in layouts:
        root = make_files(tmp_path_factory.mktemp("set"), *expected["train"], *expected["val"])
        for split in expected:
            (root / name.format(split)).parent.mkdir(exist_ok=True)
            rows = [row(n, c) for n, (s, c) in samples if s == split]
            (root / name.format(split)).write_text("\n".join([header, *rows]))
        assert read(root) == expected
