"""How many labels that were made wrong `data audit` puts in its first rows. The backbone runs once for all seeds.

python benchmarks/audit.py DATA... [--task regress] [--seeds 5] [--wrong 0.03] [--rows 0.06] [--copies 4]

A wrong label is that of another image. With --copies, the first seed is tried again with that many cropped and
compressed copies of each such image, which carry its wrong label too.
"""

import argparse
import io
import time

import numpy as np
import torch
from measure import describe_machine
from PIL import Image

import visgraft
from visgraft.config.request import gather_request
from visgraft.training.audit import Judge


def spoilt(truth, share, factor, rng):
    """The truth with a `share` of wrong rows, and their indices."""
    wrong, changed = rng.permutation(len(truth))[: round(share * len(truth))], truth.copy()
    for index in wrong:
        others = np.flatnonzero((truth != truth[index]).reshape(len(truth), -1).any(axis=1))
        changed[index] = truth[index] * factor if factor else truth[rng.choice(others)]
    return changed, wrong


def near_copy(pixels, rng):
    height, width = pixels.shape[:2]
    box = (rng.uniform(0, 0.04, 4) * (1, 1, -1, -1) + (0, 0, 1, 1)) * (width, height, width, height)
    Image.fromarray(pixels).crop(tuple(box)).save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(50, 90)))
    return Image.open(file).convert("RGB")


def found(scores, wrong, rows):
    return np.isin(wrong, np.argsort(-scores)[:rows]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--task")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--wrong", type=float, default=0.03)
    parser.add_argument("--times", type=float, help="A wrong value is the right one times this.")
    parser.add_argument("--rows", type=float, default=0.06)
    parser.add_argument("--copies", type=int, default=4)
    options = parser.parse_args()
    describe_machine("timm")
    for data in options.data:
        dataset, started = visgraft.open_dataset(data, task=options.task), time.process_time()
        judge = Judge.for_data(dataset, gather_request(None, {}, ()), visgraft.setup(0))
        features, rows, shares = judge.features(dataset), round(options.rows * len(dataset)), []
        seconds = time.process_time() - started
        generators = map(np.random.default_rng, range(options.seeds))
        trials = [spoilt(dataset.truth.rows(), options.wrong, options.times, rng) for rng in generators]
        for truth, wrong in trials:
            shares.append(found(judge.doubts(features, truth).scores, wrong, rows))
        print(
            f"{data}: {len(dataset)} images, {dataset.task}, features in {seconds:.0f} CPU s. The first {rows} rows "
            f"hold {np.mean(shares):.2f} of the wrong labels ({', '.join(f'{each:.2f}' for each in shares)})."
        )
        if options.copies:
            (truth, wrong), rng = trials[0], np.random.default_rng(0)
            copied = wrong.repeat(options.copies)
            copies = visgraft.open_dataset([(near_copy(dataset.image(at), rng), 0) for at in copied.tolist()])
            joined = [torch.cat(pair) for pair in zip(features, judge.features(copies), strict=True)]
            scores = judge.doubts(joined, np.concatenate([truth, truth[copied]])).scores[: len(dataset)]
            print(f"  With {options.copies} copies of each, among the originals: {found(scores, wrong, rows):.2f}")


if __name__ == "__main__":
    main()
