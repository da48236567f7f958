"""Tags and values in label tables."""

import numpy as np
import pytest
from evaluation_support import open_for_evaluation
from hypothesis import given, settings
from hypothesis import strategies as st
from image_sets import contents, make_classes, make_files

from visgraft import open_dataset
from visgraft.core.errors import DataError
from visgraft.data.formats.csv_out import write_csv
from visgraft.data.open import open_splits
from visgraft.data.screening import fingerprint

TAGS = [["cat", "dog"], ["cat"], [], ["dog"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_files(tmp_path_factory.mktemp("photos"), *(f"{number:02}.png" for number in range(60)))


@pytest.fixture
def table(folder):
    def table(header, *rows, name="labels.csv"):
        """A table with a path in front of each row, and the separator that the header has."""
        lines = [f"{number:02}.png{header[4]}{row}" for number, row in enumerate(rows)]
        (folder / name).write_text("\n".join([header, *lines]), encoding="utf-8")
        return folder / name

    return table


def tags_of(dataset):
    assert dataset.task == "multilabel" and dataset.labels is None
    return [[dataset.classes[tag] for tag in sample.tags] for sample in dataset]


@pytest.mark.parametrize(
    "lines",
    [
        ["path,cat,dog", "1,1", "1,0", "0,0", "0,1"],
        ["path,dog,cat", "1.0,1.0", "0.0,1.0", "0.0,0.0", "1.0,0.0"],
        ["path;cat;dog", "1,0;1,0", "1,0;0,0", "0,0;0,0", "0,0;1,0"],
        ["path,cat,dog", "TRUE,true", "True,FALSE", "false,false", "False,True"],
        ["path,cat,dog", "yes,Y", "Yes,no", "n,No", "no,yes"],
        ["path,cat,dog", "x,X", "x", ",", ",x"],
        ["path,cat,dog", "1,1", "1,-1", "-1,-1", "-1,1"],
        ["path,id,cat,dog,fold,note,is_valid", "1,1,1,0,a,True", "0,1,0,1,b,False", "1,0,0,0,,False", "1,0,1,1,,True"],
        ["path,cat,dog,width,height", "1,1,16,12", "1,0,16,12", "0,0,16,12", "0,1,16,12"],
        ["path,labels", '"cat, dog"', "cat", "", "dog"],
        ["path,label", "dog;cat;dog", "cat;", "", "dog"],
        ["path;class", "cat|dog", "cat", "", "dog"],
        ["path,labels", "cat dog", "cat", "", "dog"],
        ["path,Tags", "cat dog", "cat", "", "dog"],
        ["path;label", '["cat", "dog"]', '["cat"]', "[]", '["dog"]'],
        ["path;label", "['cat', 'dog']", "['cat']", "", "('dog',)"],
        ["path;label", "['cat' 'dog']", "['cat']", "[]", "[dog]"],
        ["path;label", "{'cat', 'dog'}", "{'cat'}", "set()", "frozenset({'dog'})"],
        ["path;label", "[np.str_('cat'), np.str_('dog')]", "array(['cat'], dtype='<U3')", "[]", "['dog']"],
        ["path,animals", "cat|dog", "cat", "", "dog"],
        ["path,labels,cat,dog", "cat;dog,0.9,0.8", "cat,0.7,0.1", ",0.2,0.3", "dog,0,1"],
        ["path,labels,cat,dog,age", "cat;dog,1,1,30", "cat,1,0,1", ",0,0,2", "dog,0,1,9"],
    ],
    ids=lambda lines: " ".join(lines[:2]),
)
@pytest.mark.parametrize("task", [None, "multilabel"])
def test_every_spelling_of_tags_gives_the_same_dataset(table, lines, task):
    clean = fingerprint(open_dataset(table("path,cat,dog", "1,1", "1,0", "0,0", "0,1")))
    dataset = open_dataset(table(*lines), task=task)
    assert (dataset.classes, tags_of(dataset), fingerprint(dataset)) == (["cat", "dog"], TAGS, clean)


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["red car", "red bus", "blue car", "blue bus"],
        ["hot dog", "hot", "dog"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "maillot", "maillot, tank suit"],
        ["Paris, France", "Lyon, France", "Rome, Italy"],
        ["0", "1", "2"],
        ["0.0", "1.0"],
        ["001", "250", "977"],
        ["404", "500", "404", "500"],
        ["(none)", "cat"],
        [str(number) for number in range(30)] * 2,
    ],
    ids=lambda names: names[0],
)
def test_classes_that_resemble_tags_or_values_stay_classes(table, names):
    assert [name for _, name in contents(open_dataset(table("path;label", *names)))] == names


def test_a_space_separates_tags_only_if_nothing_else_does(table):
    assert tags_of(open_dataset(table("path,tags", "sea lion;sea", "sea", "lion")))[0] == ["sea", "sea lion"]
    assert tags_of(open_dataset(table("path,label", "sea lion", "sea"), task="multilabel"))[0] == ["lion", "sea"]
    assert tags_of(open_dataset(table("path,tags", "golden retriever", "flat retriever")))[0] == ["golden retriever"]
    assert tags_of(open_dataset(table("path,Target", "16 0", "0", "16", "7 0", "7")))[0] == ["0", "16"]
    known = open_for_evaluation(table("path,label", "sea lion", "sea"), ["sea lion", "sea"], task="multilabel")
    assert tags_of(known) == [["sea lion"], ["sea"]]


def test_words_that_never_occur_apart_are_one_tag(table):
    names = ["hot dog", "dog", "traffic light", "cat"]
    assert open_dataset(table("path,tags", *names * 2)).classes == sorted(names)
    mixed = table("path,tags", "cat dog", "cat", "dog", "traffic light", "traffic light")
    assert open_dataset(mixed).classes == ["cat", "dog", "traffic light"]


@pytest.mark.parametrize(
    ("name", "cells", "task"),
    [
        ("Target", ["0", "1 6", "2", "3 5 6"], None),
        ("Target", ["0", "1 6", "2", "3 5 6"], "multilabel"),
        ("attribute_ids", ["13 405 896 1092", "51 616", "13", "13 51"], None),
        ("attribute_ids", ["1", "2 501", "2", "1 501"], "multilabel"),
    ],
)
def test_numbers_between_spaces_are_tags(table, name, cells, task):
    assert tags_of(open_dataset(table(f"path,{name}", *cells), task=task)) == [sorted(cell.split()) for cell in cells]


@pytest.mark.parametrize(
    "write",
    [
        lambda row: str(row.tolist()),
        str,
        repr,
        lambda row: str(list(row)),
        lambda row: str(row.astype(float)),
        lambda row: str(tuple(row.astype(bool).tolist())),
        *(lambda row, separator=separator: separator.join(map(str, row)) for separator in " ,|"),
    ],
)
@pytest.mark.parametrize("name", ["labels", "tags", "encoded"])
def test_a_row_of_flags_in_one_cell_is_a_column_for_each(table, name, write):
    for task in (None, "multilabel"):
        path = table(f"path;{name}", *map(write, np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]])))
        assert tags_of(open_dataset(path, task=task)) == [["0", "2"], [], ["1"]]
    for task in (None, "classify"):
        path = table(f"path;{name}", *map(write, np.array([[0, 0, 1], [1, 0, 0]])))
        assert [label for _, label in contents(open_dataset(path, task=task))] == ["2", "0"]


@pytest.mark.parametrize("task", [None, "regress"])
@pytest.mark.parametrize(
    "cells", [("[1.234, -2e3]", "[3, 4.0]"), ("[ 1.234 -2.e+03]", "[3. 4.]"), ("1.234 -2000", "3 4")]
)
def test_a_row_of_numbers_in_one_cell_is_a_target_for_each(table, cells, task):
    dataset = open_dataset(table("path;target", *cells), task=task)
    assert (dataset.classes, dataset.truth.rows().tolist()) == (["value 0", "value 1"], [[1.234, -2000], [3, 4]])


@pytest.mark.parametrize(
    ("lines", "task", "names"),
    [
        (["path,target,target2,age", "0.5,1.5,7", "2,3,9"], "regress", ["target", "target2"]),
        (["path,stain,fold,tear", "1,1,0", "0,0,1", "1,0,1", "0,0,0"], "multilabel", ["fold", "stain", "tear"]),
        (["path,y", "-3.2e+30", "5.7e+30", "4.4e+30"], "regress", ["y"]),
        (["path,label", *["12345678901234567890", "7"] * 2], "classify", ["12345678901234567890", "7"]),
        (["path,target,is_male,site", "1,1,arm", "0,1,leg"], "classify", ["0", "1"]),
    ],
    ids=str,
)
def test_the_same_targets_are_found_with_the_task_and_without(table, lines, task, names):
    for dataset in (open_dataset(table(*lines)), open_dataset(table(*lines), task=task)):
        assert (dataset.task, dataset.classes) == (task, names)


def test_a_column_that_might_be_a_target_is_never_left_out_in_silence(table):
    assert "and not 'age'" in open_dataset(table("path,target,age", "0.5,7", "2,9")).notes[0]
    assert "and not 'fold'" in open_dataset(table("path,stain,fold,tear", "1,1,1", "0,0,1")).notes[0]
    assert "--task multilabel" in open_dataset(table("path,label,cap", "1,1", "0,1")).notes[0]


def test_a_flag_called_label_is_one_tag_or_the_class_as_the_task_says(table):
    path = table("path,bottle,label,cap", "1,1,0", "0,0,0", "1,0,1")
    assert open_dataset(path, task="multilabel").classes == ["bottle", "cap", "label"]
    assert open_dataset(path, task="classify").classes == ["0", "1"]


def test_na_beside_other_tags_is_a_name(table):
    assert open_dataset(table("path,tags", "NA;EU", "NA", "EU")).classes == ["EU", "NA"]


def test_a_tag_may_be_called_as_other_columns_usually_are(table):
    assert open_dataset(table("path,photo,stage", "1,1", "0,1")).classes == ["photo", "stage"]


def test_the_task_that_was_told_opens_the_same_columns_again(table):
    path = table("path,label,tags,a,b", "x;y,old,1,1", "x,new,0,1", "y,new,0,0")
    assert open_dataset(path).classes == open_dataset(path, task="multilabel").classes == ["x", "y"]


def test_a_one_hot_table_has_classes_unless_tags_are_asked_for(table):
    path = table("path,dog,cat", "0,1", "1,0")
    assert contents(open_dataset(path)) == [("00.png", "cat"), ("01.png", "dog")]
    assert tags_of(open_dataset(path, task="multilabel")) == [["cat"], ["dog"]]


def test_classify_takes_each_cell_whole(table):
    assert open_dataset(table("path,label", "a;b", "a", "b"), task="classify").classes == ["a", "a;b", "b"]
    assert open_dataset(table("path,label", "0.5", "1500"), task="classify").classes == ["0.5", "1500"]


def test_a_row_for_each_tag_makes_one_sample(folder):
    (path := folder / "long.csv").write_text("path,label\n00.png,b\n01.png,a\n00.png,a\n02.png,c\n02.png,a\n")
    with pytest.raises(DataError, match=r"several labels to 2 of its images, such as 00.png on lines 2 and 4.*--task"):
        open_dataset(path)
    assert tags_of(open_dataset(path, task="multilabel")) == [["a", "b"], ["a"], ["a", "c"]]
    assert len(open_dataset(path, task="classify")) == 5


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["path,y", "1.5", "-2e-3", "+.25", "\u22124"], [1.5, -0.002, 0.25, -4]),
        (["path,target", "1.234", "5.678"], [1.234, 5.678]),
        (["path;y", "1,234", "-5,678"], [1.234, -5.678]),
        (["path;y", "1.234,5", "1.000", "1,5E+03"], [1234.5, 1000, 1500]),
        (["path;y", "1.234", "0.5"], [1.234, 0.5]),
        (["path,y", '"1,234.5"', '"869,500"', '"12,34,567"'], [1234.5, 869500, 1234567]),
        (["path,y", '"1,5"', '"2,250"'], [1.5, 2.25]),
        (["path\ty", "$1,234", "-$5", "($7)", "8"], [1234, -5, -7, 8]),
        (["path;y", "1.234 \u20ac", "950 \u20ac"], [1234, 950]),
        (["path;y", "1\u00a0234,5 EUR", "2 000 EUR"], [1234.5, 2000]),
        (["path,y", "1'234.50", "'-3"], [1234.5, -3]),
        (["path,y", "12.5%", "3%"], [12.5, 3]),
        (["path,id,houseId,y,zipcode,Unnamed: 0,city", "7,1,0.5,85255,0,Rome", "9,2,2,85262,1,Oslo"], [0.5, 2]),
        (["path,category,y", "a,0.5", "b,2"], [0.5, 2]),
        (["path,class_id,y", "0,0.5", "1,2"], [0.5, 2]),
        (["path,width,height,y", "16,12,0.5", "16,12,2"], [0.5, 2]),
    ],
    ids=lambda each: str(each[:2]),
)
def test_numbers_read_as_they_were_meant(table, lines, expected):
    dataset = open_dataset(table(*lines), task="regress")
    assert [sample.values for sample in dataset] == [[value] for value in expected]


def test_several_columns_keep_their_order_and_can_be_named(table):
    path = table("path,weight,id,height", "70.5,1,180", "60,2,165")
    dataset = open_dataset(path)
    assert (dataset.task, dataset.classes, dataset[1].values) == ("regress", ["weight", "height"], [60, 165])
    assert "taking 'weight', 'height' as the targets, and not 'id'" in dataset.notes[0]
    for named in (["Height", "weight"], "height, weight"):
        assert open_dataset(path, label_column=named)[1].values == [165, 60]
    assert open_dataset(path, task="regress", label_column="id")[1].values == [2]
    flags = table("path,a,b,c", "1,1,0", "0,1,1")
    assert tags_of(open_dataset(flags, label_column=["a", "b"])) == [["a", "b"], ["b"]]
    assert tags_of(open_dataset(flags, task="multilabel", label_column="c")) == [[], ["c"]]


def test_a_count_of_the_rows_before_the_path_is_no_target(folder):
    (path := folder / "counted.csv").write_text("house,path,y\n1,00.png,0.5\n2,01.png,3\n3,02.png,1\n")
    assert open_dataset(path).classes == ["y"]


def test_small_whole_numbers_that_repeat_are_classes_in_any_column(table):
    dataset = open_dataset(table("path,grade", *"012012"))
    assert dataset.classes == ["0", "1", "2"] and "--task regress" in dataset.notes[0]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e38, 1e38), min_size=1, max_size=20))
def test_predicted_values_read_back_exactly(folder, values):
    write_csv(folder / "out.csv", ["path", "=y"], [(f"{row:02}.png", value) for row, value in enumerate(values)])
    dataset = open_dataset(folder / "out.csv", task="regress")
    assert dataset.classes == ["=y"] and dataset.truth.rows().tobytes() == np.array(values).tobytes()


def test_predicted_tags_read_back_with_every_class(folder):
    classes = ["-a", "class", "photo", "sea", "sea lion", "split", "x, y"]
    rows = [("00.png", "sea lion", *[0.5] * 7), ("01.png", "", *[0.1] * 7), ("02.png", "x, y", *[0.5] * 7)]
    write_csv(folder / "out.csv", ["path", "labels", *classes], [*rows, ("03.png", "-a;sea", *[0.5] * 7)])
    dataset = open_dataset(folder / "out.csv")
    assert (dataset.classes, tags_of(dataset)) == (classes, [["sea lion"], [], ["x, y"], ["-a", "sea"]])


@pytest.mark.parametrize(
    ("lines", "task", "message"),
    [
        (["path,price", "869500", "71000"], None, "'price'.*--task regress.*--task classify"),
        (["path,label", "869500", "71000"], None, "unclear.*--task regress.*--task classify"),
        (["path,x,y", "31,7", "2,90"], None, "'x', 'y'.*--task regress"),
        (["path,a,b,age", "1,1,31.5", "0,1,9"], None, "--task multilabel.*--task regress"),
        (["path;label", "cat", "cat,dog", "owl"], None, "--task classify.*--task multilabel"),
        (["path;label", "1", "1,2", "2"], None, "--task regress.*--task multilabel"),
        (["path,label", "cat", ""], None, "line 3 .* no label.*--task multilabel"),
        (["path,y", "1.5", ""], None, "line 3 .*'y' is missing"),
        (["path,target", "1.5", "NaN"], None, "line 3 .*'target' is missing"),
        (["path,y", "1.5", "-inf"], None, "line 3 .*'y' is infinite"),
        (["path,y", "1.5", "1e999"], None, "line 3 .*'y' is infinite"),
        (["path,x,y", "1,1.5", "2,2", "3,2..5"], None, "line 4 .*'y' is not a number: '2..5'"),
        (["path,x,y", "1.5,", "2,nan", "3,1"], "regress", "line 2 .*'y' is missing"),
        (["path;y", "1.234", "5.678"], "regress", r"line 2 .*could be 1\.234 or 1234"),
        (["path\ty", "1,234", "5"], "regress", r"line 2 .*could be 1\.234 or 1234"),
        (["path;y", "1.5", "2,5"], "regress", "line 2 .* line 3.*one decimal mark"),
        (["path,y", "$5", "\u20ac6"], "regress", "line 2 .* line 3.*one unit"),
        (["path,y", "5%", "0.06"], "regress", "one unit"),
        (["path,y,y", "1.5,2", "2,3"], None, "2 columns called 'y'"),
        (["path,label", "cat", "dog"], "regress", "line 2 .*'label' is not a number"),
        (["path,id", "5", "6"], "regress", "no label column.*No column holds numbers"),
        (["path,label,target", "0.5,1.5", "2.5,6"], None, "'label' and 'target'.*label_column"),
        (["path,label,price", "0,5.5", "1,6"], "regress", "'label' and 'price'.*label_column"),
        (["path,a,b", "1,1", "0,", "1,0"], None, "line 3 .*'b' is missing"),
        (["path,a,b", "1,1", "0,maybe", "1,0"], None, "line 3 .*'b' is 'maybe'"),
        (["path,a,b", *["1,1"] * 9, "0,11"], None, "line 11 .*'b' is '11'"),
        (["path,a,b", "1,1", "0,2", "1,0"], "multilabel", "line 3 .*'b' is '2'"),
        (["path,a,b", "1,1", "0,-1", "1,0"], "multilabel", "line 3 .*'b' is '-1'"),
        (["path,a,b", "1,0", "1,1"], "classify", "line 3 .* 2 classes.*--task multilabel"),
        (["path,y", "1.5", "2"], "classify", "no label column.*--task regress"),
        (["path,target", "1.5", "2"], "multilabel", "measurements"),
        (["path,tags", "cat;dog", "Cat"], None, "'cat' on line 2 and 'Cat' on line 3"),
        (["path,bow,target,arrow", "1,1,0", "0,0,0"], None, "unclear.*--task multilabel.*--task classify for 'target'"),
        (["path,price,area", *["unknown,1.5"] * 4, "1.5,2", "2,3", "7,4"], None, "line 2 .*'price' is not a number"),
        (["path,genres,rating", "a|b,1.5", "a,2", "b|c,3", "c,1"], None, "'genres', 'rating'.*multilabel.*regress"),
        (["path,attribute_ids", "1", "2 501", "2", "1 501"], None, "--task regress.*--task multilabel"),
        (["path,tags", "a;b", "NA", "a"], "multilabel", "line 3 .*'NA'.*empty the cell"),
        (["path;labels", *["[1, 0, 1]"] * 3, "[1, 0]"], None, "line 5 .*a list of 3 numbers"),
        (["path;labels", "[1, 0, 1]", "[0, 0, 1]", ""], None, "line 4 .*a list of 3 numbers"),
        (["path;labels", *["[1, 0, 1]"] * 3, "[1, 2, 0]"], None, "line 5 .*'1' is '2'"),
        (["path,price", "950", "1 234", "2 500", "12 50"], "regress", "line 5 .*not a number"),
        (["path;labels", "[0.9, 0.1]", "[0.2, 0.8]"], "multilabel", "no tags.*--task regress"),
        (["path,label", "cat", "dog"], "detect", "label table.*cannot be detect"),
        (["path,label", "cat", "dog"], "regres", "Did you mean regress"),
    ],
    ids=str,
)
def test_what_is_unclear_or_wrong_is_refused_with_the_cause(table, lines, task, message):
    with pytest.raises(DataError, match=message) as caught:
        open_dataset(table(*lines), task=task)
    assert "labels.csv" in str(caught.value)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["path,x,y", "1.5,7", "2,7", "3,7"], r"'y' is constant: it is 7 for .*line 2 of .*labels\.csv"),
        (["path,a,b", "1,1", "1,1", "1,1"], "every training image .* the same tags, 'a; b'"),
        (["path,a,b,split", "1,1,train", "0,1,train", "0,0,val"], "none of these 1 images .* has a tag"),
    ],
)
def test_targets_that_teach_or_show_nothing_are_refused(table, lines, message):
    with pytest.raises(DataError, match=message):
        open_splits(table(*lines))


def test_a_tag_that_training_lacks_is_reported(table, caplog):
    open_splits(table("path,tags,split", "a;b,train", "a,train", "b,train", "c;a,val"))
    assert "on no training image, so they cannot be learnt: 'c'" in caplog.text


def test_a_test_split_needs_no_targets(table):
    for header, first, second, blank in (("path,y,split", "1.5", "2", ""), ("path,a,b,split", "1,1", "0,1", ",")):
        path = table(header, f"{first},train", f"{blank},test", f"{second},train")
        train, test = open_dataset(path, "train"), open_dataset(path, "test")
        assert (len(train.truth), test.truth, test.classes) == (2, None, train.classes)


def test_other_data_is_matched_by_name_in_any_order(table):
    values = table("path,Y,z,x", "1,5,2", "3,6,4")
    assert open_for_evaluation(values, ["x", "y"], task="regress").truth.rows().tolist() == [[2, 1], [4, 3]]
    with pytest.raises(DataError, match="lacks targets that the model has: 'w'"):
        open_for_evaluation(values, ["x", "w"], task="regress")
    tags = table("path,a,b", "1,1", "0,1")
    turned = open_for_evaluation(tags, ["b", "c", "a"], task="multilabel")
    assert turned.truth.rows().tolist() == [[1, 0, 1], [1, 0, 0]] and turned[0].tags == [0, 2]
    with pytest.raises(DataError, match="the model lacks: 'b'"):
        open_for_evaluation(tags, ["a", "c"], task="multilabel")
    _, val = open_splits(tags, table("path,label", "b", name="val.csv"))
    assert (val.classes, val[0].tags) == (["a", "b"], [1])


def test_a_folder_opens_as_its_one_table_unless_it_has_classes(tmp_path):
    make_files(tmp_path / "set", "images/1.png", "images/2.png", "masks/.keep.png")
    (tmp_path / "set/prices.csv").write_text("file,price\n1.png,1.5\n2.png,2\n")
    (tmp_path / "set/credits.csv").write_text("author,licence\nme,mine\n")
    assert open_dataset(tmp_path / "set")[1].values == [2]
    (make_classes(tmp_path / "pets", 1) / "ages.csv").write_text("path,age\ncat/cat0.png,1.5\ndog/dog0.png,3\n")
    assert open_dataset(tmp_path / "pets").classes == ["cat", "dog"]
    assert open_dataset(tmp_path / "pets", task="regress").classes == ["age"]


def test_images_that_several_folders_could_hold_are_not_guessed(tmp_path):
    (make_files(tmp_path, "a/1.png", "b/1.png") / "t.csv").write_text("file,y\n1.png,1.5\n")
    with pytest.raises(DataError, match="could be those in a, b"):
        open_dataset(tmp_path / "t.csv")


def test_the_public_tables_open(shared_data):
    columns, lists = (open_dataset(shared_data / "scenes" / name, "val") for name in ("columns.csv", "lists.csv"))
    assert len(columns) == 250 and columns.classes == lists.classes == ["desert", "mountains", "sea", "sunset", "trees"]
    np.testing.assert_array_equal(columns.truth.rows(), lists.truth.rows())
    with pytest.raises(DataError, match="--task regress"):
        open_dataset(shared_data / "houses")
    houses = open_dataset(shared_data / "houses", "val", "regress")
    assert (len(houses), houses[0].key, houses[0].values) == (134, "images/1.jpg", [869500])
