"""A column of groups, named or plain, in every format that has columns."""

import io
import json
import tarfile

import pytest
from image_sets import encode, make_files, pixels_of
from leak_support import on_both_sides, sides
from table_support import write_table

import visgraft
from visgraft.core.errors import ConfigError, DataError
from visgraft.data import check_data, pack_dataset
from visgraft.data.open import open_splits

KEYS = [f"{number}.png" for number in range(60)]
TARGETS = {
    "classify": (["label"], lambda number: ["ab"[number % 2]]),
    "multilabel": (["tags"], lambda number: [("a", "b", "a b")[number % 3]]),
    "regress": (["price"], lambda number: [number // 4 + 0.5]),
    "detect": (["label", "xmin", "ymin", "xmax", "ymax"], lambda number: ["a", 1, 1, 5, 6]),
}


def owner(key):
    return int(key.rpartition("/")[2].partition(".")[0]) // 4


def table(folder, column, task="classify", group=lambda number: number // 4):
    header, cells = TARGETS[task]
    rows = [(key, *cells(number), group(number)) for number, key in enumerate(KEYS)]
    return write_table(make_files(folder, *KEYS) / "labels.csv", ["image", *header, column], rows)


@pytest.mark.parametrize("task", TARGETS)
def test_a_named_column_keeps_its_groups_and_is_no_target(tmp_path, task):
    data = table(tmp_path, "herd", task)
    assert not on_both_sides(data, owner, group_column="herd")
    val = visgraft.open_dataset(data, "val", group_column="Herd")
    assert (val.task, len(val)) == (task, 12) and "herd" not in val.classes


@pytest.mark.parametrize("column", ["patient_id", "Subject", "lot", "video", "lesionID", "group"])
def test_a_plain_column_is_used_unasked_and_can_be_turned_off(tmp_path, column, caplog):
    caplog.set_level("INFO", "visgraft")
    data = table(tmp_path, column)
    assert not on_both_sides(data, owner) and open_splits(data)[1].key_list() == sides(data)[1]
    assert f"the same {column!r}" in caplog.text and column in check_data(data).notes[0]
    assert on_both_sides(data, owner, group_column="none") == on_both_sides(data, owner, group_column=False) != set()


def test_blank_cells_are_no_group_and_a_stored_run_keeps_its_division(tmp_path):
    data = table(tmp_path, "patient", group=lambda number: ("", "NA")[number % 2])
    assert sides(data) == (plain := sides(data, group_column="none"))
    assert open_splits(table(tmp_path, "patient"), version=1)[1].key_list() == plain[1]


def test_too_few_groups_are_said_with_the_option(tmp_path, caplog):
    data = table(tmp_path, "lot", group=lambda number: number % 2)
    with pytest.raises(DataError, match=r"'lot'.* has 2 groups.*data\.group_column"):
        open_splits(data, group_column="lot")
    assert "data.group_column" in check_data(data, group_column="lot").errors[0]
    assert len(open_splits(data)[1]) == 12 and "both sides" in caplog.text and "data.group_column" in caplog.text


def test_a_class_within_one_group_trains_and_is_named(tmp_path, caplog):
    train, val = open_splits(table(tmp_path, "patient", group=lambda number: number % 2 and number // 4 + 1))
    assert (set(train.labels), set(val.labels)) == ({0, 1}, {1}) and "hold out any of 'a'" in caplog.text


def test_a_column_that_is_not_there_is_an_error(tmp_path):
    with pytest.raises(DataError, match=r"no column 'patien'.*patient"):
        visgraft.open_dataset(table(tmp_path / "table", "patient"), group_column="patien")
    folder = make_files(tmp_path / "folder", "a/1.png", "b/2.png")
    with pytest.raises(ConfigError, match="group_column is set"):
        visgraft.open_dataset(folder, group_column="patient")
    assert len(visgraft.open_dataset(folder, group_column="none")) == 2


def test_a_pack_says_that_it_loses_the_column(tmp_path, caplog):
    pack_dataset(table(tmp_path / "data", "patient"), tmp_path / "pack")
    assert "will not heed 'patient'" in caplog.text


def parquet(path, column):
    pyarrow = pytest.importorskip("pyarrow")
    images = [{"bytes": encode(pixels_of(key)), "path": key} for key in KEYS]
    content = {"image": images, "label": [number % 2 for number in range(60)], column: list(map(owner, KEYS))}
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(content), path := path / "data.parquet")
    return path


def webdataset(path, column):
    with tarfile.open(path := path / "data.tar", "w") as file:
        for number, key in enumerate(KEYS):
            about = json.dumps({column: owner(key)}).encode()
            for ending, content in (("png", encode(pixels_of(key))), ("cls", b"%d" % (number % 2)), ("json", about)):
                (member := tarfile.TarInfo(f"{number}.{ending}")).size = len(content)
                file.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("write", [parquet, webdataset])
@pytest.mark.parametrize(("column", "named"), [("herd", "herd"), ("patient_id", None)])
def test_shards_have_groups_too(tmp_path, write, column, named):
    train, val = (
        {index // 4 for index in part.indices} for part in open_splits(write(tmp_path, column), group_column=named)
    )
    assert (len(train), len(val)) == (12, 3)
