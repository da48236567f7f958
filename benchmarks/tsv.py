"""TSV beside the usual reader and `cat`, and how a TSV dataset scales with its rows.

python benchmarks/tsv.py [--rows 1000000] [--image-mb 1000] [--repeats 5] [--folder DIR]

Files are in the page cache for both sides. Each time is the best of the repeats, with the two sides taking turns.
"""

import argparse
import base64
import io
import logging
import multiprocessing
import os
import platform
import random
import shutil
import subprocess
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from visgraft.data.formats.tsv.file import TsvFile
from visgraft.data.formats.tsv.write import concat_tsv, remove_tsv, write_tsv
from visgraft.data.open import open_dataset

SHARDS = 4


class UsualReader:
    """A list of ints, `seek`, `readline`, `split` and `base64`."""

    def __init__(self, path):
        with path.with_suffix(".lineidx").open() as index:
            self.offsets = [int(line) for line in index]
        self.file = path.open()

    def decode(self, row):
        self.file.seek(self.offsets[row])
        return base64.b64decode([cell.strip() for cell in self.file.readline().split("\t")][-1])


def usual_indexing(path):
    size = path.stat().st_size
    with path.open("rb") as rows, path.with_suffix(".lineidx").open("w") as index:
        position = 0
        while position < size:
            index.write(f"{position}\n")
            rows.readline()
            position = rows.tell()


def lean_indexing(path):
    """The quickest loop in Python: no `tell`, and one write."""
    with path.open("rb") as rows:
        offsets = list(accumulate(map(len, rows), initial=0))[:-1]
    path.with_suffix(".lineidx").write_text("\n".join(map(str, offsets)) + "\n")


def race(usual, ours, repeats, prepare=lambda: None):
    best = [float("inf")] * 2
    for _ in range(repeats):
        for side, work in enumerate((usual, ours)):
            prepare()
            started = time.perf_counter()
            result = work()
            best[side] = min(best[side], time.perf_counter() - started)
            del result
    return best


def report(title, times, target):
    usual, ours = times
    print(f"{title:<52} {usual * 1e3:10.2f} {ours * 1e3:10.2f} {usual / ours:8.2f}x  {target}")


def peak_bytes(work):
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def forget_checks():
    shutil.rmtree(os.environ["VISGRAFT_CACHE"], ignore_errors=True)


def compare_opening(name, path, repeats):
    sides = (lambda: UsualReader(path), lambda: TsvFile(path))
    report(f"{name}: first open, with the check of the index", race(*sides, repeats, forget_checks), "")
    report(f"{name}: open", race(*sides, repeats), "10x")
    usual, ours = map(peak_bytes, sides)
    print(f"{name + ': memory to open (MB)':<52} {usual / 1e6:10.2f} {ours / 1e6:10.2f} {usual / ours:8.2f}x  4x")


def compare_indexing(path, repeats):
    def drop_indexes():
        forget_checks()
        for suffix in (".lineidx", ".lineidx.8b"):
            path.with_suffix(suffix).unlink(missing_ok=True)

    for title, loop in (("readline and tell", usual_indexing), ("summed line lengths", lean_indexing)):
        times = race(partial(loop, path), partial(TsvFile, path), repeats, drop_indexes)
        report(f"short rows: index, beside {title}", times, "3x")


def compare_reading(path, repeats):
    usual, ours = UsualReader(path), TsvFile(path)
    rows = random.Random(0).choices(range(len(ours)), k=2000)
    assert all(usual.decode(row) == ours.decode(row) for row in rows[:50])
    sides = [lambda reader=reader: sum(len(reader.decode(row)) for row in rows) for reader in (usual, ours)]
    report(f"images: {len(rows)} random rows to bytes", race(*sides, repeats), "3x")


def compare_joining(name, shards, repeats):
    joined = shards[0].with_name("joined.tsv")

    def cat():
        with joined.open("wb") as output:
            subprocess.run(["cat", *shards], stdout=output, check=True)

    def clear():
        if joined.exists():
            remove_tsv(joined)

    report(f"{name}: concat beside cat", race(cat, lambda: concat_tsv(shards, joined), repeats, clear), "0.77x")
    clear()


def write_sharded(folder, name, row, count):
    shards = [folder / f"{name}{shard}.tsv" for shard in range(SHARDS)]
    for shard, path in enumerate(shards):
        write_tsv(map(row, range(count * shard // SHARDS, count * (shard + 1) // SHARDS)), path)
    concat_tsv(shards, folder / f"{name}.tsv")
    os.sync()
    return shards, folder / f"{name}.tsv"


def open_and_walk(path):
    """In a fresh process: seconds and memory to open a dataset, and the memory gained while reading every row."""
    process = psutil.Process()
    before = process.memory_info().rss
    started = time.perf_counter()
    dataset = open_dataset(path)
    seconds = time.perf_counter() - started
    order = np.random.default_rng(0)
    opened = process.memory_info().rss
    for _ in range(0, len(dataset), 1000):
        for index in order.integers(len(dataset), size=1000).tolist():
            dataset.encoded(index)
    return seconds, (opened - before) / 1e6, (process.memory_info().rss - opened) / 1e6


def measure_scaling(folder, counts):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    image = base64.b64encode(file.getvalue())
    print(f"\n{'samples':>10} {'open (s)':>10} {'open (MB)':>10} {'MB gained over an epoch':>25}")
    for count in counts:
        path = folder / f"set{count}.tsv"
        write_tsv(((f"{row}.png", image) for row in range(count)), path)
        labels = ((f"{row}.png", f'[{{"class": "c{row % 1000}"}}]') for row in range(count))
        write_tsv(labels, path.with_suffix(".label.tsv"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, opening, epoch = pool.submit(open_and_walk, path).result()
        print(f"{count:>10} {seconds:10.3f} {opening:10.1f} {epoch:25.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--image-mb", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write the files: three times --image-mb")
    options = parser.parse_args()
    logging.getLogger("visgraft").setLevel(logging.WARNING)
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}, numpy {np.__version__}")
    print(f"{'':<52} {'usual (ms)':>10} {'ours (ms)':>10} {'ratio':>9}  target")

    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch)
        os.environ["VISGRAFT_CACHE"] = str(folder / "cache")
        shards, path = write_sharded(
            folder, "short", lambda row: (f"image{row}", f'[{{"class": "c{row % 1000}"}}]'), options.rows
        )
        compare_opening("short rows", path, options.repeats)
        compare_indexing(path, options.repeats)
        for shard in shards:
            TsvFile(shard)
        compare_joining("short rows", shards, options.repeats)

        # Rows of about 100 kB. Compressed images are as good as random bytes to a reader of rows.
        noise = random.Random(0)
        shards, path = write_sharded(
            folder,
            "images",
            lambda row: (row, base64.b64encode(noise.randbytes(noise.randrange(25_000, 125_000)))),
            options.image_mb * 10,
        )
        compare_joining("images", shards, options.repeats)
        compare_opening("images", path, options.repeats)
        compare_reading(path, options.repeats)
        measure_scaling(folder, (options.rows // 10, options.rows))


if __name__ == "__main__":
    main()
