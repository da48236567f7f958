import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from visgraft.data.formats.tsv import lineidx

NEAR_POWERS_OF_TEN = st.builds(lambda power, step: 10**power + step, st.integers(0, 18), st.integers(-1, 1))


@given(st.sets(st.integers(0, 2**62) | NEAR_POWERS_OF_TEN))
def test_decimal_index_is_what_str_writes(numbers):
    offsets = np.array([*sorted(numbers), 2**63 - 1], np.int64)
    assert b"".join(lineidx.decimal_index(offsets)).decode() == "".join(f"{n}\n" for n in sorted(numbers))


def test_scan_agrees_with_readline_across_blocks(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 40, 70_000).tolist()
    lines = [b"x" * length + b"\n" for length in [2**18 - 1, 0, *lengths]] + [b"unended"]
    (path := tmp_path / "a.tsv").write_bytes(b"".join(lines))
    with lineidx.open_tsv(str(path)) as file:
        offsets = lineidx.scan_offsets(file, path.stat().st_size)
    assert np.diff(offsets).tolist() == list(map(len, lines))
    assert b"".join(lineidx.decimal_index(offsets)).split() == [b"%d" % offset for offset in offsets[:-1]]
