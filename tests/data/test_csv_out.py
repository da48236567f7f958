import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from visgraft.data.formats.csv_out import unguard, write_csv


def test_formulas_stay_text_and_numbers_stay_numbers():
    stream = io.StringIO()
    write_csv(stream, ["path", "=x"], [[Path("@a.png"), "=1+1"], ["-b", "+c"], ["a-b", -0.5]])
    assert stream.getvalue() == "path,'=x\n'@a.png,'=1+1\n'-b,'+c\na-b,-0.5\n"


@given(st.lists(st.lists(st.text("=+-@'\", \t\r\né", max_size=5), min_size=2, max_size=2)))
def test_any_text_reads_back(rows):
    stream = io.StringIO(newline="")
    write_csv(stream, ["a", "b"], rows)
    _, *written = csv.reader(io.StringIO(stream.getvalue(), newline=""))
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in written for cell in row)
    assert [[unguard(cell) for cell in row] for row in written] == rows


def test_a_failure_half_way_leaves_the_earlier_file(tmp_path):
    write_csv(tmp_path / "out.csv", ["n"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "out.csv", ["n"], ([1 / number] for number in (2, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["n\n1\n"]
