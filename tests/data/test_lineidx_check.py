import os
from itertools import accumulate

import numpy as np
import pytest
from tsv_samples import snapshot, usual_rows, write_rows

from visgraft.core.errors import DataError, WriteError
from visgraft.data.formats.tsv import lineidx, lineidx_check
from visgraft.data.formats.tsv.file import TsvFile

ROWS = [[f"k{row}", "é" * (row % 7) + "x"] for row in range(600)]
LINES = ["\t".join(row) + "\n" for row in ROWS]
RIGHT = list(accumulate((len(line.encode()) for line in LINES), initial=0))[:-1]
WRONG = {
    "counts characters": list(accumulate(map(len, LINES), initial=0))[:-1],
    "rows were appended": RIGHT[:-1],
    "rows were cut": [*RIGHT, 10**6],
    "end marker": [*RIGHT, sum(len(line.encode()) for line in LINES)],
    "lost entry": RIGHT[:300] + RIGHT[301:],
    "repeated entry": RIGHT[:300] + RIGHT[299:],
    "first row missing": RIGHT[1:],
    "shuffled": [0, *RIGHT[:0:-1]],
    "negative": [0, -5, *RIGHT[2:]],
    "empty": [],
}


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.tsv", ROWS)


@pytest.fixture(params=["small", "remembered", "sampled"])
def any_size(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(lineidx_check, "_SMALL_BYTES", 0)
    if request.param == "sampled":
        monkeypatch.setattr(lineidx_check, "_FULL_CHECK_BYTES", 1000)


def write_index(path, suffix, offsets):
    content = (
        "".join(f"{n}\n" for n in offsets).encode() if suffix == ".lineidx" else np.array(offsets, "<i8").tobytes()
    )
    path.with_suffix(suffix).write_bytes(content)


def forbid_scans(monkeypatch):
    monkeypatch.setattr(lineidx, "scan_offsets", lambda *_: pytest.fail("the file was scanned"))


def test_a_missing_index_is_built(path, any_size):
    assert list(TsvFile(path)) == usual_rows(path) == ROWS


@pytest.mark.parametrize("suffix", lineidx.INDEX_SUFFIXES)
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_index_is_rebuilt(path, any_size, suffix, fault, caplog):
    TsvFile(path)
    os.utime(path, ns=(1, 1))  # Without this, a coarse clock could hide the next write.
    write_index(path, suffix, WRONG[fault])
    rows = TsvFile(path)
    assert [rows[row] for row in range(len(rows))] == usual_rows(path) == ROWS
    assert "rebuilt" in caplog.text


@pytest.mark.parametrize("suffix", lineidx.INDEX_SUFFIXES)
def test_an_index_of_garbage_is_rebuilt(path, any_size, suffix):
    path.with_suffix(suffix).write_bytes(b"\xff\x00 not numbers")
    assert list(TsvFile(path)) == usual_rows(path) == ROWS


@pytest.mark.parametrize(("ending", "last"), [("\n", "\n"), ("\n", ""), ("\r\n", "\r\n")])
def test_a_folder_with_a_right_index_is_left_alone(path, any_size, ending, last):
    path.with_suffix(".lineidx").write_bytes((ending.join(map(str, RIGHT)) + last).encode())
    before = snapshot(path.parent)
    assert list(TsvFile(path)) == list(TsvFile(path)) == ROWS
    assert snapshot(path.parent) == before


def test_a_rewrite_with_the_same_size_and_time_is_noticed(path, any_size):
    TsvFile(path)
    status = path.stat()
    write_rows(path.with_name("new"), ROWS[::-1]).replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert TsvFile(path)[1] == ROWS[-2]
    assert usual_rows(path) == ROWS[::-1]


def test_a_read_only_folder_gets_its_index_in_the_cache(path, monkeypatch):
    def refuse(*_):
        raise WriteError("read-only file system")

    # Permissions do not stop the superuser, who runs the tests in most containers.
    monkeypatch.setattr(lineidx_check, "write_indexes", refuse)
    monkeypatch.setattr(lineidx_check, "_SMALL_BYTES", 0)
    write_index(path, ".lineidx.8b", WRONG["counts characters"])
    assert list(TsvFile(path)) == ROWS
    forbid_scans(monkeypatch)
    assert list(TsvFile(path)) == ROWS


def test_an_unwritable_cache_costs_only_time(path, monkeypatch):
    monkeypatch.setattr(lineidx_check, "_SMALL_BYTES", 0)
    monkeypatch.setenv("VISGRAFT_CACHE", str(path / "below a file"))
    assert list(TsvFile(path)) == ROWS


def test_a_huge_file_with_a_right_index_is_not_scanned(path, monkeypatch):
    monkeypatch.setattr(lineidx_check, "_FULL_CHECK_BYTES", 1000)
    write_index(path, ".lineidx", RIGHT)
    forbid_scans(monkeypatch)
    assert list(TsvFile(path)) == ROWS


@pytest.mark.parametrize("read", [lambda rows: rows[301], lambda rows: list(rows)[301]])
def test_a_fault_that_the_sample_misses_is_found_by_the_read(path, monkeypatch, read):
    monkeypatch.setattr(lineidx_check, "_FULL_CHECK_BYTES", 1000)
    monkeypatch.setattr(lineidx_check, "_passes_sample", lambda *_: True)
    write_index(path, ".lineidx", [*RIGHT[:301], RIGHT[301] + 1, *RIGHT[302:]])
    assert read(TsvFile(path)) == ROWS[301]
    assert usual_rows(path) == ROWS

    path.with_suffix(".lineidx.8b").unlink()
    write_index(path, ".lineidx", RIGHT[:302] + RIGHT[303:])
    with pytest.raises(DataError, match="600 rows, not 599"):
        read(TsvFile(path))
    assert len(TsvFile(path)) == 600
