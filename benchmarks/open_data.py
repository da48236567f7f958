"""How opening a folder or a label table scales: ten times the samples should cost at most ten times as much.

    python benchmarks/open_data.py [--samples 100000]

Each figure comes from a fresh process. The images are hard links to a few small files, so they take little space.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

CLASSES = 100
GROWTH = 10


def make_data(root: Path, count: int) -> None:
    lines = ["path,label"]
    for label in range(CLASSES):
        folder = root / "photos" / f"class{label}"
        folder.mkdir(parents=True)
        first = folder / f"photo{label}.jpg"
        Image.new("RGB", (8, 8)).save(first)
        for number in range(label, count, CLASSES):
            if number != label:
                (folder / f"photo{number}.jpg").hardlink_to(first)
            lines.append(f"photos/class{label}/photo{number}.jpg,class{label}")
    (root / "labels.csv").write_text("\n".join(lines))


def measure(path: str) -> dict[str, float]:
    """Open and divide the data as training does, then read every training file."""
    from visgraft.data.open import open_splits

    process = psutil.Process()
    baseline = process.memory_info().rss
    started = time.perf_counter()
    train, _ = open_splits(path)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    opened = process.memory_info().rss
    for index in range(len(train)):
        train.encoded(index)
    epoch = process.memory_info().rss - opened
    return {"seconds": seconds, "peak_mb": (peak - baseline) / 1e6, "epoch_mb": epoch / 1e6}


def run(*arguments: object) -> str:
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000, help="the smaller of the two sizes")
    parser.add_argument("--make", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make:
        return make_data(options.make, options.samples)
    if options.measure:
        return print(json.dumps(measure(options.measure)))
    counts = (options.samples, GROWTH * options.samples)
    with tempfile.TemporaryDirectory() as scratch:
        for count in counts:
            # In another process, because a child starts with the peak memory of its parent.
            run("--make", Path(scratch, str(count)), "--samples", count)
        for kind, name in (("folder", "photos"), ("table", "labels.csv")):
            small, large = (json.loads(run("--measure", Path(scratch, str(count), name))) for count in counts)
            for count, result in zip(counts, (small, large), strict=True):
                print(
                    f"{kind:6} {count:>9,} samples: opens in {result['seconds']:.2f} s with {result['peak_mb']:.0f} MB"
                    f" at its peak; an epoch adds {result['epoch_mb']:.1f} MB"
                )
            time_ratio, memory_ratio = (large[key] / small[key] for key in ("seconds", "peak_mb"))
            print(f"{kind:6} {GROWTH}x the samples: {time_ratio:.1f}x the time, {memory_ratio:.1f}x the memory")


if __name__ == "__main__":
    main()
