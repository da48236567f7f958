"""A default run on tags or values, beside a default run that classifies the same images. Times are of whole processes.

python benchmarks/tags_and_values.py TABLE [--task regress] [--seeds 3]
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from measure import describe_machine, timed_process

import visgraft


def write_classes(data, task, folder):
    """The same files in the same splits, in two classes by their first tag or target."""
    for split in ("train", "val"):
        dataset = visgraft.open_dataset(data, split, task=task)
        first = dataset.truth.rows()[:, 0]
        for index, is_high in enumerate(first > np.mean(first)):
            place = folder / split / str(is_high)
            place.mkdir(parents=True, exist_ok=True)
            (place / f"{index}{Path(dataset.key(index)).suffix}").write_bytes(dataset.encoded(index))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--task")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    describe_machine("timm")
    with tempfile.TemporaryDirectory() as scratch:
        commands = {
            "ours": [options.data, *(["--task", options.task] if options.task else [])],
            "classify": [write_classes(options.data, options.task, Path(scratch, "classes"))],
        }
        times = {name: [] for name in commands}
        for seed in range(options.seeds):
            for name, words in commands.items():
                out = Path(scratch, f"{name}-{seed}")
                seconds, memory, _ = timed_process("-m", "visgraft", "train", *words, "--seed", seed, "--out", out)
                summary = json.loads((out / "summary.json").read_text())
                figures = {key: round(value, 4) for key, value in summary["metrics"].items() if type(value) is float}
                print(
                    f"{name}: {figures} from step {summary['model_step']} in {seconds:.0f} s, {memory:.2f} GB",
                    flush=True,
                )
                times[name].append(seconds)
    print(f"{statistics.mean(times['ours']) / statistics.mean(times['classify']):.2f}x the time of classifying")


if __name__ == "__main__":
    main()
