"""Reading single rows, with pyarrow's writer as the truth."""

import multiprocessing
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from visgraft.core.errors import DataError
from visgraft.data.archives import members
from visgraft.data.archives.ranges import FileRanges
from visgraft.data.formats.shards.binary_column import BinaryColumn
from visgraft.data.formats.shards.pages import find_spans
from visgraft.data.formats.shards.scratch import Scratch


def some_values(draw, count):
    """Noise, text that packs well, repeats, and values that are empty or missing."""
    values = []
    for _ in range(count):
        size = draw.choice([0, 1, 60, 3000, 65532, 65536, 150_000])
        kinds = [draw.randbytes(size), draw.randbytes(size // 2).hex().encode(), bytes(size), None, *values[-2:]]
        values.append(draw.choice(kinds))
    return values


def column_of(path, values, *, nesting="struct", **options):
    cells = pa.array(values, pa.binary())
    if nesting == "struct":
        cells = pa.StructArray.from_arrays([cells], ["bytes"])
    pq.write_table(
        pa.table([cells], pa.schema([pa.field("image", cells.type, nesting != "required")])), path, **options
    )
    return BinaryColumn(FileRanges(path), pq.read_metadata(path), 0)


@pytest.mark.parametrize("seed", range(32))
def test_any_row_is_found_by_walking_the_pages(tmp_path, seed, monkeypatch):
    monkeypatch.delattr(BinaryColumn, "_unpack")
    draw, codec = random.Random(seed), ["none", "snappy", "zstd", ["gzip", "brotli"][seed // 16]][seed % 4]
    if codec in ("none", "snappy"):
        monkeypatch.delattr(Scratch, "store")
    nesting = draw.choice(["struct", "optional", "required"])
    values = [value for value in some_values(draw, 70) if value is not None or nesting != "required"]
    column = column_of(
        tmp_path / "a.parquet", values, nesting=nesting, compression=codec,
        use_dictionary=seed % 8 < 4, data_page_version=["1.0", "2.0"][seed % 16 // 8],
        version=draw.choice(["1.0", "2.6"]), row_group_size=draw.choice([9, 100]),
        write_batch_size=draw.choice([3, 1024]),
        data_page_size=draw.choice([1000, 2**20]), write_page_checksum=draw.random() < 0.5,
    )  # fmt: skip
    order = draw.sample(range(len(values)), len(values))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(column.read, order)) == [values[row] for row in order]


OTHER_WAYS = [
    *({"compression": codec} for codec in ("zstd", "lz4")),
    {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"},
]


@pytest.mark.parametrize("options", OTHER_WAYS)
def test_other_pages_go_through_a_file_without_a_name(tmp_path, options, monkeypatch):
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "cache"))
    values = some_values(random.Random(0), 40)
    column = column_of(tmp_path / "a.parquet", values, row_group_size=15, **options)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(column.read, range(39, -1, -1))) == values[::-1]
    assert list(map(pickle.loads(pickle.dumps(column)).read, range(40))) == values
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("codec", ["snappy", "zstd"])
def test_forks_read_what_their_parent_began(tmp_path, codec):
    values = some_values(random.Random(1), 40)
    column = column_of(tmp_path / "a.parquet", values, row_group_size=5, compression=codec)
    column.read(0)

    def read_all(step):
        assert list(map(column.read, range(40)[::step])) == values[::step]

    forks = [multiprocessing.get_context("fork").Process(target=read_all, args=(step,)) for step in (1, -1)]
    for fork in forks:
        fork.start()
    read_all(-1)
    assert [(fork.join(60), fork.exitcode)[1] for fork in forks] == [0, 0]


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd"])
def test_one_huge_page_is_never_held_whole(tmp_path, codec, monkeypatch):
    values = [random.Random(seed).randbytes(100_000) for seed in range(200)]
    monkeypatch.delattr(BinaryColumn, "_unpack")  # pyarrow's memory is not traced.
    limits = {"data_page_size": 2**30, "dictionary_pagesize_limit": 2**30}
    column = column_of(tmp_path / "a.parquet", values, compression=codec, **limits)
    tracemalloc.start()
    try:
        assert all(column.read(row) == values[row] for row in range(199, 0, -7))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("codec", ["none", "snappy"])
def test_damaged_pages_never_lead_outside_the_file(tmp_path, codec):
    draw, path = random.Random(0), tmp_path / "a.parquet"
    column_of(path, [draw.randbytes(9) * draw.randrange(3) for _ in range(20)], compression=codec)
    sound, chunk = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0)
    for position in range(4, 4 + chunk.total_compressed_size):
        path.write_bytes(sound[:position] + draw.randbytes(1) + sound[position + 1 :])
        spans = find_spans(FileRanges(path), 4, 20, 2, chunk.compression, Scratch(FileRanges(path), 0))
        assert spans is None or (spans[:, 0] + spans[:, 1] <= len(sound)).all()


def test_repeats_of_one_value_unpack_only_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(DataError, match="unpacks past the limit"):
        column_of(tmp_path / "a.parquet", [bytes(2**16)] * 100, compression="zstd", use_dictionary=False).read(0)
