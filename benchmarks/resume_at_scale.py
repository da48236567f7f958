"""What a large dataset adds to a resume: under 3x the time of listing its images, and under 1 GB.

    python benchmarks/resume_at_scale.py [--images 1000000] [--layout classes|splits|table|coco] [--keep FOLDER]

The images are hard links to a few tiny files, named as ImageNet's are. A run is started, which checks them, and stopped
after a step. With --keep, a later call finds all that and only measures.

Each figure is the best of some fresh processes, with the file system's cache warm.

- A resume is timed from its process's start until its first batch reaches the step. It lists and divides the data,
  looks at every file's status, compares the fingerprints, and loads the checkpoint and that batch.
- What does not depend on the data (imports, the model) is measured by the same resume on 2,000 images, and subtracted
  to give what the data adds. The whole is shown too.
- The peers list the same folder, without their imports. The target is set against the one that asks for each file's
  status, as noticing a changed image takes. ImageFolder only reads the names.
"""

import argparse
import io
import json
import logging
import os
import signal
import tempfile
import time
from pathlib import Path

from measure import describe_machine, timed_process

CLASSES, SMALL, BOXES_AN_IMAGE = 1000, 2000, 10
_LINKS_A_FILE = 10_000


def write_data(root, count, layout):
    from PIL import Image

    classes, names = min(CLASSES, count // 20), []
    for number in range(count):
        label = f"n{number % classes:08}"
        split = ("train/" if number // classes % 20 else "val/") if layout == "splits" else ""
        names.append(f"{'images' if layout in ('table', 'coco') else split + label}/{label}_{number}.JPEG")
    for folder in {name.rpartition("/")[0] for name in names}:
        (root / folder).mkdir(parents=True)
    for start in range(0, count, _LINKS_A_FILE):
        Image.new("RGB", (32, 32), (start // _LINKS_A_FILE % 256, 90, 0)).save(file := io.BytesIO(), "JPEG")
        (root / names[start]).write_bytes(file.getvalue())
        for name in names[start + 1 : start + _LINKS_A_FILE]:
            os.link(f"{root}/{names[start]}", f"{root}/{name}")
    if layout == "table":
        rows = (f"{name},n{number % classes:08}\n" for number, name in enumerate(names))
        (root / "labels.csv").write_text("path,label\n" + "".join(rows))
    if layout == "coco":
        document = {
            "images": [{"id": n, "file_name": name, "width": 32, "height": 32} for n, name in enumerate(names)],
            "annotations": [
                {"id": n, "image_id": n // BOXES_AN_IMAGE, "category_id": n % 80, "bbox": [n % 9, 2.5, 12.25, 14.5]}
                for n in range(count * BOXES_AN_IMAGE)
            ],
            "categories": [{"id": label, "name": f"class{label}"} for label in range(80)],
        }
        (root / "boxes.json").write_text(json.dumps(document))


def train(home, layout, clock, *, resumes):
    """Stop after the first step, or just before it if this `resumes`."""
    started = clock()
    import visgraft
    from visgraft.training.stepper import Stepper

    take_step = Stepper.step

    def step(self, number, *arguments):
        if resumes:
            assert number > 0, "the run began again"
            print(clock() - started, flush=True)
            os._exit(0)
        signal.raise_signal(signal.SIGTERM)
        return take_step(self, number, *arguments)

    Stepper.step = step
    logging.getLogger("visgraft").setLevel(logging.ERROR if resumes or home.name == str(SMALL) else logging.INFO)
    config = {"model": {"name": "test_resnet", "pretrained": False, "fit_head": False}, "batch_size": 64}
    if layout == "coco":
        backbone = {"model_type": "resnet", "hidden_sizes": [8], "depths": [1], "out_features": ["stage1"]}
        tiny = {"backbone_config": backbone, "encoder_layers": 1, "decoder_layers": 1}
        config = {"model": {"name": "transformers/detr", "pretrained": False, "options": tiny}, "batch_size": 4}
    try:
        visgraft.train(home / "data", out=home / "run", config=config, image_size=32, epochs=2, seed=0, device="cpu")
    except SystemExit:
        (home / "ready").touch()


def scan(folder):
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                found += scan(entry.path)
            else:
                found.append((entry.path, entry.stat().st_mtime_ns))
    return found


def probe(what, home, options):
    clock = time.process_time if options.cpu_time else time.perf_counter
    if what == "write":
        return write_data(home / "data", int(home.name), options.layout)
    if what in ("start", "resume"):
        return train(home, options.layout, clock, resumes=what == "resume")
    if what == "ImageFolder":
        from torchvision.datasets import ImageFolder
    started = clock()
    found = sorted(scan(home / "data")) if what == "scandir" else ImageFolder(home / "data")
    print(clock() - started)
    assert len(found) >= int(home.name)


def measure(top, options):
    def run(what, count):
        home = top / options.layout / str(count)
        words = [__file__, "--probe", what, home, "--layout", options.layout, *["--cpu-time"] * options.cpu_time]
        return timed_process(*words, VISGRAFT_CACHE=str(top / "cache"))

    for count in (SMALL, options.images):
        home = top / options.layout / str(count)
        if not (home / "ready").exists():
            if not (home / "data").exists():
                run("write", count)
            run("start", count)
    jobs = [("resume", SMALL), *((what, options.images) for what in ("resume", "scandir", "ImageFolder"))]
    rounds = [[run(*job) for job in jobs] for _ in range(options.rounds)]
    small, whole, scandir, image_folder = (min(float(row[job][2]) for row in rounds) for job in range(len(jobs)))
    small_gb, whole_gb = (min(row[job][1] for row in rounds) for job in (0, 1))
    print(f"{options.images:,} images as {options.layout}, in {'CPU ' * options.cpu_time}seconds")
    print(f"  {'scandir with a stat of each file, sorted':48}{scandir:7.2f}")
    print(f"  {'ImageFolder of torchvision':48}{image_folder:7.2f}")
    print(f"  {f'a resume on {SMALL:,} images':48}{small:7.2f}{small_gb:7.2f} GB")
    print(f"  {'the whole resume':48}{whole:7.2f}{whole_gb:7.2f} GB")
    print(f"  {'what the data adds':48}{whole - small:7.2f}{whole_gb - small_gb:7.2f} GB")
    for name, seconds in (("what the data adds", whole - small), ("the whole resume", whole)):
        print(f"{name} is {seconds / scandir:.2f}x scandir with stat, and {seconds / image_folder:.2f}x ImageFolder")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument(
        "--layout",
        choices=["classes", "splits", "table", "coco"],
        default="classes",
        help=f"class folders, those in train/ and val/, a CSV file, or {BOXES_AN_IMAGE} boxes an image",
    )
    parser.add_argument("--keep", type=Path, help="a folder for the data, the runs and the cache")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="other work on the machine then counts less")
    parser.add_argument("--probe", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.probe:
        return probe(options.probe[0], Path(options.probe[1]), options)
    describe_machine("torchvision")
    with tempfile.TemporaryDirectory() as scratch:
        return measure((options.keep or Path(scratch)).absolute(), options)


if __name__ == "__main__":
    main()
