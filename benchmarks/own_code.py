"""What a user's own code costs a step, `embed` beside `predict`, and exported folders on real photos.

python benchmarks/own_code.py FOLDER_WITH_TRAIN_AND_VAL
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch.nn.functional as F
import transformers
from measure import describe_machine, medians, show, timed_process
from PIL import Image

import visgraft
from visgraft.inference.export_folder import export_folder
from visgraft.training.loop import Loop

OWN = {
    "loss": lambda outputs, batch: F.cross_entropy(outputs, batch.labels),
    "metrics": {"right": lambda predicted, truth: (predicted == truth).mean()},
    "observe": lambda record: None,
}


def steps(data, scratch):
    """Runs take turns, and noise only ever adds, so the quickest tenth of each kind counts."""
    times, step = {"plain": [], "own loss, metric and observer": []}, Loop._step
    for turn in range(6):
        for (name, seconds), own in zip(times.items(), ({}, OWN), strict=True):

            def timed(*arguments, seconds=seconds):
                started = time.perf_counter()
                title = step(*arguments)
                seconds.append(time.perf_counter() - started)
                return title

            with patch.object(Loop, "_step", timed):
                out = scratch / f"{name}-{turn}"
                visgraft.train(data, "resnet18", weights=False, image_size=64, epochs=1, seed=turn, out=out, **own)
    show(
        "A step of ResNet-18 at 64 px",
        {name: statistics.quantiles(each, n=10)[0] for name, each in times.items()},
        "plain",
    )


def features(run, photos):
    predictor = visgraft.load(run)
    contenders = {"predict": lambda _: predictor.predict(photos), "embed": lambda _: predictor.embed(photos)}
    show("An image", medians(contenders, 3), "predict", per=len(photos))


def memory(photos, scratch):
    """It comes first, since a child's peak is never below its parent's size."""
    for copies in (2, 16):
        words = ["embed", "resnet18", *photos * copies, "--image-size", 112, "--out", scratch / "features.npz"]
        print(
            f"embed on {len(photos) * copies} images: {timed_process('-m', 'visgraft', *words)[1]:.2f} GB at the peak"
        )


def exports(run, photos, scratch):
    predictor = visgraft.load(run)
    for library in ("timm", "transformers"):
        print(f"{library}: outputs within {export_folder(run, scratch / library, library):.1e} on one input")
    classes, pipeline = predictor.spec.classes, transformers.pipeline("image-classification", str(scratch / library))
    found = [pipeline(Image.open(photo), top_k=len(classes)) for photo in photos]
    theirs = np.array(
        [[next(each["score"] for each in row if each["label"] == name) for name in classes] for row in found]
    )
    ours = predictor.probabilities(photos)
    gaps, same = np.abs(ours - theirs).max(axis=1), (ours.argmax(axis=1) == theirs.argmax(axis=1)).sum()
    print(f"pipeline: the same class for {same} of {len(photos)} photos")
    print(f"  probabilities differ by a median of {np.median(gaps):.1e}, and at most {gaps.max():.1e}")
    is_plain = np.array(["icc_profile" not in Image.open(photo).info for photo in photos])
    print(f"  on the {is_plain.sum()} photos without a colour profile, by at most {gaps[is_plain].max():.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    describe_machine("timm", "transformers")
    photos = sorted((data / "val").rglob("*.jpg"))[::2]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        memory(photos, scratch)
        steps(data, scratch)
        run = visgraft.train(data, out=scratch / "run", overrides=["preset=probe", "model.own_head=true"]).folder
        features(run, photos)
        exports(run, photos, scratch)


if __name__ == "__main__":
    main()
