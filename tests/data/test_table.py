import pytest
from image_sets import contents, make_files

from visgraft.core.errors import DataError
from visgraft.data.formats.csv_out import write_csv
from visgraft.data.formats.delimited.text import MAX_LINE_CHARACTERS
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.format import open_table_splits

EXPECTED = [("x/1.png", "cat"), ("x/2.png", "dog")]


@pytest.fixture
def read(tmp_path):
    make_files(tmp_path, "x/1.png", "x/2.png", "x/3.png")

    def read(text, **columns):
        table = tmp_path / "labels.csv"
        table.write_bytes(text if isinstance(text, bytes) else text.replace("ROOT", str(tmp_path)).encode())
        return open_table_splits(table, DataOptions(**columns))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/2.png,dog\nx/1.png,cat",
        "\ufeffFile Name;CLASS\r\nx\\1.png;cat\r\n.\\x\\2.png;dog\r\n;\r\n",
        "sep=;\nimage;category\nx/1.png;cat\nx/2.png;dog\n",
        "Category\tFilepaths\rcat\tx/1.png\rdog\tx/2.png\r",
        ",file,label\n0,x/1.png,cat\n1,x/2.png,dog\n",
        'My photos, spring\n\n path , label ,\n\n x/1.png , cat ,\n"x/2.png", "dog"\n',
        'path,label\n"x/1.png" ,"cat" \n"x/2.png" ,"dog"\n',
        "path,label\nROOT/x/1.png,cat\npath,label\n./x//2.png,dog\n",
        'path,label,note\nx/1.png,cat,"two\nlines; a, b"\nx/2.png,dog\n',
        "filename,path,label,class_name,stage\n1.png,x/1.png,1,cat,young\n2.png,x/2.png,0,dog,old\n",
        "x/1.png,cat\nx/2.png,dog\n",
        "My photos\ncat;x/1.png\ndog;x/2.png\n",
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, text):
    splits = read(text)
    assert list(splits) == [None]
    assert contents(splits[None]) == EXPECTED


def test_columns_can_be_named(read):
    text = "Bild;Tier;label;Teil\nx/1.png;cat;a;train\nx/2.png;dog;a;Train\n"
    assert contents(read(text, path_column="bild", label_column="Tier", split_column="Teil")["train"]) == EXPECTED
    with pytest.raises(DataError, match=r"no column 'Tire'.*Did you mean Tier"):
        read(text, path_column="Bild", label_column="Tire")


def test_a_split_column_divides_the_rows_and_test_rows_need_no_labels(read):
    splits = read("path,label,Set\nx/1.png,cat,Training\nx/2.png,dog,valid\nx/3.png,,TEST\n")
    assert contents(splits["train"]) + contents(splits["val"]) == EXPECTED
    assert splits["test"].labels is None and splits["val"].classes == ["cat", "dog"]


def test_labels_stay_text(read):
    assert read("path,label\nx/2.png,007\nx/3.png,7\n")[None].classes == ["007", "7"]
    named = read("path,label\nx/1.png,NA\nx/2.png,EU\n", task="classify")[None]
    assert named.classes == ["EU", "NA"] and "'NA'" in named.notes[0]


def test_our_own_csv_reads_back(tmp_path):
    rows = [("-1.png", "=a"), ("@2.png", "'+b")]
    write_csv(make_files(tmp_path, "-1.png", "@2.png") / "out.csv", ["path", "label"], rows)
    assert contents(open_table_splits(tmp_path / "out.csv")[None]) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("path,score\nx/1.png,3\n", "no label column.*'score'.*--task regress"),
        ("path,id,note\nx/1.png,3,blurred\n", "no label column.*'path', 'id', 'note'"),
        ("path,price,area\n,EUR,m2\nx/1.png,3.5,2\n", "line 2 .* no usable path"),
        ("Foto,Art\nx/1.png,cat\n", "no label column.*'Foto', 'Art'"),
        ("Foto\nx/1.png\n", "no path column.*'Foto'"),
        ("path,label\nx/1.png,cat\n\nx/2.png\n", "line 4 .* has 1 cells"),
        ("path,label\nx/1.png,cat, tabby\n", "line 2 .* has 3 cells"),
        ("path,label\nx/1.png,cat\nx/2.png,\n", "line 3 .* no label"),
        ("path,label\nx/1.png,cat\n,dog\n", "line 3 .* no usable path"),
        ('path,label,note\nx/1.png,cat,"open\nx/2.png,dog,\n', "line 2 .*quote"),
        ('path,label,note\nx/1.png,cat,"open\nx/2.png,dog,"shut"\n', "line 2 .*quote"),
        ("path,label\nx/1.png,cat\nx/2.png,Cat\n", "'cat' on line 2 and 'Cat' on line 3"),
        ("path,label\nx/1.png,cat\nx/2.png,cat\0\n", "line 3 .*control character"),
        ("path,label,split\nx/1.png,cat,train\nx/2.png,dog,vall\n", "line 3 .* split 'vall'"),
        ("path,label,category\nx/1.png,cat,pet\nx/2.png,dog,pet\n", "'label' and 'category'.*label_column"),
        ("image,file,label\nx/1.png,x/2.png,cat\n", "'image' and 'file'.*path_column"),
        ("path,label\nC:\\me\\91.png,cat\n", "line 2 names .*1.png.*relative to the table"),
        ("path,label\nx/1.png,café\n".encode("cp1252"), "not UTF-8"),
        ("path,label\nx/1.png,cat\n".encode("utf-16"), "not UTF-8"),
        pytest.param("a," * MAX_LINE_CHARACTERS, "a line of over", id="endless line"),
    ],
)
def test_a_bad_table_is_refused_with_its_line_and_the_cause(read, text, message):
    with pytest.raises(DataError, match=message) as caught:
        read(text)
    assert "labels.csv" in str(caught.value)


def test_a_missing_image_is_named_with_its_line(read):
    dataset = read("path,label\nx/9.png,dog\nx/1.png,cat\n")[None]
    with pytest.raises(DataError, match=r"x/9\.png \(line 2 of .*labels\.csv\): No such file"):
        dataset[1]
