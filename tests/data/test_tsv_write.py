import os
from pathlib import Path

import pytest
from disk_support import disk_full_at
from hypothesis import example, given
from hypothesis import strategies as st
from tsv_samples import snapshot, usual_rows

from visgraft.core.errors import DataError, WriteError
from visgraft.data.formats.tsv.file import TsvFile
from visgraft.data.formats.tsv.write import concat_tsv, index_tsv, remove_tsv, write_tsv

CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\t\n\r"), max_size=8)
TABLES = st.lists(st.lists(CELLS, min_size=1, max_size=3), max_size=5)
BIG = [[f"k{row}", "x" * 100] for row in range(100)]


def stripped(rows):
    return [[cell.strip() for cell in row] for row in rows]


@given(st.lists(st.tuples(TABLES, st.booleans()), max_size=3))
@example([([["\ufeffa"]], False), ([["\ufeffb"], [""]], False)])
def test_any_text_survives_write_and_concat(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("any")
    paths = [folder / f"{number}.tsv" for number in range(len(shards))]
    for path, (rows, cut_newline) in zip(paths, shards, strict=True):
        assert write_tsv(rows, path) == len(rows)
        if cut_newline and rows and rows[-1] != [""]:
            path.write_bytes(path.read_bytes()[:-1])
        assert list(TsvFile(path)) == stripped(rows)
    expected = stripped(row for rows, _ in shards for row in rows)
    assert concat_tsv(paths, folder / "all.tsv") == len(expected)
    assert usual_rows(folder / "all.tsv")[1:] == expected[1:]
    assert list(TsvFile(folder / "all.tsv")) == expected


def test_cells_may_be_bytes_and_numbers(tmp_path):
    write_tsv(iter([("é", b"QQ==", 3, 0.5), ["b"]]), tmp_path / "new" / "a.tsv")
    assert usual_rows(tmp_path / "new" / "a.tsv") == [["é", "QQ==", "3", "0.5"], ["b"]]


@pytest.mark.parametrize("row", [["a\tb"], ["a\n"], ["a\rb"], ["\ud800"], [b"\xff"], [None], [[1]], [], "text", 5])
def test_a_row_that_would_not_read_back_is_refused(tmp_path, row):
    write_tsv([["old"]], tmp_path / "a.tsv")
    before = snapshot(tmp_path)
    with pytest.raises(DataError, match=r"a\.tsv, row 2"):
        write_tsv([["fine"], row], tmp_path / "a.tsv")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("kernel_copies", [True, False])
def test_concat_keeps_rows_whole(tmp_path, monkeypatch, kernel_copies):
    if not kernel_copies:
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    contents = {"a": "a\té\nb\t2", "b": "", "c": "\ufeffc\t3\r\nd\t4\r\n", "d": "e\t5"}
    for name, content in contents.items():
        (tmp_path / f"{name}.tsv").write_bytes(content.encode())
    (tmp_path / "a.lineidx").write_text("0\n4\n")
    concat_tsv([tmp_path / f"{name}.tsv" for name in contents], tmp_path / "a.tsv", overwrite=True)
    assert usual_rows(tmp_path / "a.tsv") == [["a", "é"], ["b", "2"], ["c", "3"], ["d", "4"], ["e", "5"]]


@pytest.mark.parametrize(
    "write", [lambda out: write_tsv(BIG, out), lambda out: concat_tsv([out.with_stem("b")], out, overwrite=True)]
)
def test_a_full_disk_leaves_the_earlier_files(tmp_path, write):
    write_tsv([["old"]], tmp_path / "a.tsv")
    write_tsv(BIG, tmp_path / "b.tsv")
    before = snapshot(tmp_path)
    with pytest.raises(WriteError, match=r"a\.tsv.*free space"), disk_full_at(5000):
        write(tmp_path / "a.tsv")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("renames", range(3))
def test_a_stop_between_the_renames_leaves_no_stale_index(tmp_path, monkeypatch, renames):
    write_tsv([["old"]], path := tmp_path / "a.tsv")
    write_tsv(BIG, tmp_path / "b.tsv")
    allowed, rename = iter(range(renames)), Path.replace

    def stop_or_rename(*paths):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return rename(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", stop_or_rename)
        concat_tsv([tmp_path / "b.tsv"], path, overwrite=True)
    for suffix in (".lineidx", ".lineidx.8b"):
        index = path.with_suffix(suffix)
        assert not index.exists() or index.read_bytes() == (tmp_path / f"b{suffix}").read_bytes()
    assert list(TsvFile(path)) == (BIG if renames else [["old"]])


def test_concat_of_a_missing_shard_writes_nothing(tmp_path):
    with pytest.raises(DataError, match=r"gone\.tsv"):
        concat_tsv([tmp_path / "gone.tsv"], tmp_path / "out.tsv")
    assert not snapshot(tmp_path)


def test_index_writes_both_forms(tmp_path):
    (tmp_path / "a.tsv").write_bytes("é\nb".encode())
    assert index_tsv(tmp_path / "a.tsv") == 2
    assert usual_rows(tmp_path / "a.tsv") == [["é"], ["b"]]


def test_remove_takes_the_indexes_and_nothing_else(tmp_path):
    for name in ("a.tsv", "a.label.tsv"):
        write_tsv([["x"]], tmp_path / name)
    with pytest.raises(DataError, match=r"typo\.tsv.*Nothing was removed"):
        remove_tsv(tmp_path / "a.label.tsv", tmp_path / "typo.tsv")
    remove_tsv(tmp_path / "a.tsv")
    assert sorted(snapshot(tmp_path)) == ["a.label.lineidx", "a.label.lineidx.8b", "a.label.tsv"]
