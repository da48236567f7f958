"""How the time to keep near-copies together grows with the number of images, and how many it finds.

    python benchmarks/near_copies.py [--images 2000]

It divides that many pictures, and then ten times as many. A quarter of the objects have three shots each, shifted
and darkened, under names that give nothing away. The files are made in a temporary folder.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

import visgraft
from visgraft.data.leaks.groups import find_groups
from visgraft.data.screening import examine


def draw(folder: Path, count: int) -> dict[str, int]:
    """Returns the object of each key."""
    rng, owners = np.random.default_rng(count), dict[str, int]()
    names = rng.permutation(count).tolist()
    for number in range(count):
        whole = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize((104, 104), Image.Resampling.BICUBIC)
        for left, top in rng.integers(0, 9, (min(1 if number % 4 else 3, len(names)), 2)).tolist():
            owners[key := f"{'abc'[number % 3]}/{names.pop()}.jpg"] = number
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            shot = ImageEnhance.Brightness(whole.crop((left, top, left + 96, top + 96))).enhance(rng.uniform(0.8, 1))
            shot.save(folder / key)
    return owners


def measure(folder: Path, count: int) -> tuple[float, float]:
    """The processor's seconds for reading the images, and for the search."""
    owners, dataset = draw(folder, count), visgraft.open_dataset(folder)
    started = time.process_time()
    found = examine(dataset, workers=1)
    read = time.process_time()
    groups = find_groups(dataset.key_list(), found, dataset.labels, None)
    search = time.process_time() - read
    truth = np.array([owners[key] for key in dataset.key_list()])
    pieces = np.bincount(np.unique(np.column_stack([truth, groups]), axis=0)[:, 0])[np.bincount(truth) > 1]
    print(
        f"{count} images: reading {read - started:.2f} s, search {search:.2f} s; {(pieces == 1).mean():.1%} of the "
        f"objects are whole, and {(truth != truth[groups]).sum()} images are with a stranger"
    )
    return read - started, search


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=2000)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VISGRAFT_CACHE"] = str(Path(scratch, "cache"))
        # The first builds the search's tables, which would flatter the ratio.
        _, few, many = (measure(Path(scratch, str(turn)), each) for turn, each in enumerate((30, count, 10 * count)))
    print(f"ten times the images: {many[1] / few[1]:.1f} times the search, {sum(many) / sum(few):.1f} times in all")


if __name__ == "__main__":
    main()
