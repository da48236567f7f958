"""Agreement with timm's own transform, `predict` beside a plain timm loop, and the time of `--help`.

python benchmarks/predict.py FOLDER_OF_PHOTOS [--count 1000]
"""

import argparse
import csv
import itertools
import shutil
import tempfile
from pathlib import Path

from measure import describe_machine, medians, timed_process

TIMM_LOOP = """
import sys, pathlib, timm, torch
from PIL import Image
model = timm.create_model(sys.argv[1], pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
paths = sorted(pathlib.Path(sys.argv[2]).iterdir())
with torch.inference_mode():
    for first in range(0, len(paths), 32):
        batch = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths[first : first + 32]])
        print(*model(batch).argmax(1).tolist())
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--models", nargs="+", default=["resnet18.a1_in1k", "resnet50.a1_in1k"])
    options = parser.parse_args()
    describe_machine("timm")
    seconds = medians(
        {
            "help": lambda _: timed_process("-m", "visgraft", "--help"),
            "torch": lambda _: timed_process("-c", "import torch"),
        },
        5,
    )
    print("--help {help:.3f} s, import torch {torch:.2f} s:".format(**seconds), seconds["help"] / seconds["torch"])

    import visgraft

    photos = sorted(options.folder.rglob("*.jpg"))
    distinct = min(len(photos), options.count)
    with tempfile.TemporaryDirectory() as scratch:
        for number, photo in zip(range(options.count), itertools.cycle(photos)):
            shutil.copy(photo, Path(scratch, f"{number:06}.jpg"))
        for model in options.models:
            predictor = visgraft.load(f"hf:timm/{model}")
            predictor.predict(photos[0])  # Weights and kernels are now in their caches.
            their_time, _, printed = timed_process("-c", TIMM_LOOP, model, scratch)
            our_time, _, table = timed_process("-m", "visgraft", "predict", f"hf:timm/{model}", scratch)
            ours = [row["label"] for row in csv.DictReader(table.splitlines())]
            theirs = [predictor.spec.classes[int(number)] for number in printed.split()]
            same = sum(ours[index] == theirs[index] for index in range(distinct))
            print(
                f"{model}: the same top class on {same} of {distinct} photos ({same / distinct:.1%}); "
                f"{options.count} photos in {our_time:.1f} s, timm {their_time:.1f} s: {their_time / our_time:.2f}x"
            )


if __name__ == "__main__":
    main()
