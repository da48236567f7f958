import base64
import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tsv_samples import write_rows

from visgraft.core.errors import DataError
from visgraft.data.formats.tsv.file import TsvFile

ROWS = [[f"k{row}", str(row) * (row % 400 + 1), "end"] for row in range(3000)]
CONTENT = bytes(range(256))
CELL = base64.b64encode(CONTENT).decode()


@pytest.fixture
def rows(tmp_path):
    return TsvFile(write_rows(tmp_path / "a.tsv", ROWS))


def reads_right(rows, seed):
    return all(rows[row] == ROWS[row] for row in np.random.default_rng(seed).permutation(len(ROWS)))


def test_it_is_a_sequence(rows):
    assert (len(rows), rows[-1], rows[np.uint8(200)], list(rows)) == (3000, ROWS[-1], ROWS[200], ROWS)
    assert all(rows.head(row, 2) == ROWS[row][:2] and rows.head(row) == ROWS[row][:1] for row in range(0, 3000, 7))
    for index in (3000, -3001):
        with pytest.raises(IndexError, match="3000 rows"):
            rows[index]


def test_threads_share_it(rows):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(reads_right, [rows] * 4, range(4)))


def test_threads_share_it_without_pread(rows, monkeypatch):
    monkeypatch.delattr(os, "pread")
    test_threads_share_it(rows)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_share_it(rows):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=lambda seed=seed: os._exit(not reads_right(rows, seed))) for seed in (1, 2)]
    for child in children:
        child.start()
    assert reads_right(rows, 0)
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]


def test_a_pickle_reads_from_another_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "a.tsv", ROWS)
    pickled = pickle.dumps(TsvFile("a.tsv"))
    monkeypatch.chdir(tmp_path.parent)
    assert reads_right(pickle.loads(pickled), 0)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", []),
        (b"a\t1", [["a", "1"]]),
        (b"\xef\xbb\xbfa\t1\r\n b \t\r\n", [["a", "1"], ["b", ""]]),
        (b'"a\t1\n\nb"\n', [['"a', "1"], [""], ['b"']]),
        ("a\u2028b\x0cc\x85d\n".encode(), [["a\u2028b\x0cc\x85d"]]),
    ],
)
def test_what_a_row_is(tmp_path, content, expected):
    (tmp_path / "a.tsv").write_bytes(content)
    rows = TsvFile(tmp_path / "a.tsv")
    assert list(rows) == [rows[row] for row in range(len(rows))] == expected


@pytest.mark.parametrize(
    "cell",
    [CELL, f" {CELL} \r", f"{CELL}\t", f"label\t{CELL}", base64.urlsafe_b64encode(CONTENT).decode()],
)
def test_decode(tmp_path, cell):
    assert TsvFile(write_rows(tmp_path / "a.tsv", [["k", cell]])).decode(0, key="k") == CONTENT


@pytest.mark.parametrize(
    ("row", "cause"),
    [(["k"], "short"), (["k", ""], "short"), (["k", CELL[:-3]], "base64"), (["k", CELL.replace("A", "!")], "base64")],
)
def test_a_bad_cell_is_named(tmp_path, row, cause):
    with pytest.raises(DataError, match=rf"a\.tsv, row 2.*{cause}"):
        TsvFile(write_rows(tmp_path / "a.tsv", [["j", CELL], row])).decode(1)


def test_other_encodings_are_named(tmp_path):
    (tmp_path / "a.tsv").write_bytes("a\nb\ncafé\n".encode("latin-1"))
    with pytest.raises(DataError, match="row 3 is not UTF-8"):
        list(TsvFile(tmp_path / "a.tsv"))


def test_what_is_not_a_tsv_file_is_refused(rows, tmp_path):
    os.mkfifo(tmp_path / "pipe.tsv")
    for name, cause in {"no.tsv": "No such file", "pipe.tsv": "regular", ".": "regular", "a.lineidx": "index"}.items():
        with pytest.raises(DataError, match=cause):
            TsvFile(tmp_path / name)


def test_a_file_that_changes_while_open_is_not_misread(rows, tmp_path):
    write_rows(tmp_path / "a.tsv", ROWS[3:])
    with pytest.raises(DataError, match="changed while it was open"):
        rows[2000]


def test_the_index_of_a_million_rows_is_an_array(tmp_path):
    (path := tmp_path / "a.tsv").write_bytes(b"key\tcell\n" * 1_000_000)
    TsvFile(path)
    tracemalloc.start()
    rows = TsvFile(path)
    assert all(rows[row] == ["key", "cell"] for row in range(0, len(rows), 100))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(rows) == 1_000_000
    assert peak < 8.5e6
