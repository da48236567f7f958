"""What each data format costs: to open, for an epoch, and in memory.

    python benchmarks/open_data.py open [FORMAT...] [--samples 10000]      ten times the samples: at most 12x the time
    python benchmarks/open_data.py epoch FOLDER_OF_IMAGES [--samples 2000]  at most 1.2x the time from loose files
    python benchmarks/open_data.py memory FOLDER_OF_IMAGES [--samples 2000] one shard, and one of ten times the size

Figures of opening and of memory each come from a fresh process. With --cpu-time, other work on the machine counts less.
"""

import argparse
import io
import json
import logging
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from data_writers import CONTAINERS, WRITERS, Photos
from measure import MEAN, STD, describe_machine, use_one_thread

GROWTH = 10


def write(writer, root, photo_folder, count):
    from PIL import Image

    from visgraft.data.images.listing import find_images

    if photo_folder:
        encoded = [path.read_bytes() for path in find_images(photo_folder)]
    else:
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
        encoded = [file.getvalue()]
    root.mkdir()
    return writer(root, Photos(encoded, count))


def written(*arguments):
    """In another process, because a child starts with the peak memory of its parent."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(write, *arguments).result()


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def probe(path, clock, *, reads):
    """Open and divide the data as training does. With `reads`, then read each training image in a shuffled order."""
    import pyarrow.parquet  # noqa: F401 - imports would hide how opening grows

    from visgraft.data.open import open_splits

    logging.disable(logging.WARNING)
    baseline, started = peak_mb(), clock()
    train, _ = open_splits(path)
    seconds = clock() - started
    for index in random.Random(0).sample(range(len(train)), len(train)) if reads else ():
        train.encoded(index)
    print(json.dumps([seconds, peak_mb() - baseline]))


def probed(path, options):
    command = [sys.executable, __file__, options.figure, "--probe", path, *["--cpu-time"] * options.cpu_time]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def opening(options):
    counts = [(options.samples or 10_000) * factor for factor in (1, GROWTH)]
    print(f"{'Seconds and MB to open':24}" + "".join(f"{count:>19,}" for count in counts) + "   growth in time")
    for name in options.names or WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            paths = [written(WRITERS[name], Path(scratch, str(count)), None, count) for count in counts]
            small, large = (min(probed(path, options) for _ in range(options.rounds)) for path in paths)
        cells = "".join(f"{seconds:11.2f} s{megabytes:6.0f}" for seconds, megabytes in (small, large))
        print(f"  {name:22}{cells}{large[0] / small[0]:9.1f}x", flush=True)


def memory(options):
    counts = [(options.samples or 2000) * factor for factor in (1, GROWTH)]
    print("Peak MB to open one shard and read its images in a shuffled order (and the shard's MB)")
    for name, writer in list(CONTAINERS.items())[1:]:
        cells = ""
        for count in counts:
            with tempfile.TemporaryDirectory() as scratch:
                path = written(writer, Path(scratch, "data"), options.names[0], count)
                size = sum(file.stat().st_size for file in Path(scratch).rglob("*")) / 1e6
                cells += f"{probed(path, options)[1]:8.0f} ({size:5.0f})"
        print(f"  {name:36}{cells}", flush=True)


def epochs(options, clock):
    import visgraft
    from visgraft import augment as A

    count = options.samples or 2000
    pipeline = A.Pipeline([A.RandomResizedCrop(options.image_size), A.HorizontalFlip(), A.Normalize(MEAN, STD)])
    with tempfile.TemporaryDirectory() as scratch:
        loaders = {}
        for number, (name, writer) in enumerate(CONTAINERS.items()):
            path = write(writer, Path(scratch, str(number)), options.names[0], count)
            loaders[name] = visgraft.Loader(visgraft.open_dataset(path), pipeline, cache="off")
        next(iter(loaders["folder"].epoch(0)))
        times = {name: [] for name in loaders}
        for epoch in range(options.rounds + 1):  # They take turns, so that noise hits all alike.
            for name, loader in loaders.items():
                started = clock()
                assert sum(map(len, loader.epoch(epoch))) == count
                times[name].append((clock() - started) / count * 1e3)
    print(f"{'ms an image, shuffled, without the cache':42}first epoch    later ones")
    loose = statistics.median(times["folder"][1:])
    for name, (first, *later) in times.items():
        cells = "".join(f"{each:8.2f}{each / loose:6.2f}x" for each in (first, statistics.median(later)))
        print(f"  {name:36}{cells}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=["open", "epoch", "memory"])
    parser.add_argument("names", nargs="*", metavar="FORMAT_OR_FOLDER")
    parser.add_argument("--samples", type=int, help="the smaller of the two sizes")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--probe", help=argparse.SUPPRESS)
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    use_one_thread()
    if options.probe:
        return probe(options.probe, clock, reads=options.figure == "memory")
    if options.figure != "open" and len(options.names) != 1:
        parser.error("give one folder of images")
    describe_machine("pyarrow")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["VISGRAFT_CACHE"] = cache
        if options.figure == "epoch":
            return epochs(options, clock)
        return (opening if options.figure == "open" else memory)(options)


if __name__ == "__main__":
    main()
