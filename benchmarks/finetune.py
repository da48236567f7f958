"""The time to a good model: our defaults beside timm's usual fine-tune and fastai's. Each time is a whole process's.

python benchmarks/finetune.py FOLDER_WITH_TRAIN_AND_VAL [--seeds 3] [--only timm fastai default resnet18]
python benchmarks/finetune.py BOX_DATASET --crops     # classify crops of the boxes instead

The peers run once, and fastai needs the `benchmark` extra.
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

from measure import describe_machine, timed_process
from PIL import Image

import visgraft

TIMM_FINE_TUNE = """
import sys, timm, torch
from timm.data import create_dataset, create_loader
torch.manual_seed(0)
splits = [create_dataset("", sys.argv[1], split) for split in ("train", "val")]
model = timm.create_model("resnet18", pretrained=True, num_classes=len(splits[0].reader.class_to_idx))
config = timm.data.resolve_model_data_config(model)
del config["crop_mode"]
train, val = (
    create_loader(split, batch_size=32, is_training=split is splits[0], use_prefetcher=False, num_workers=2, **config)
    for split in splits
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5 * len(train))
for epoch in range(5):
    model.train()
    for images, labels in train:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in val)
print(right / len(splits[1]))
"""
FASTAI_FINE_TUNE = """
import sys
from fastai.vision.all import *
set_seed(0)
data = ImageDataLoaders.from_folder(
    sys.argv[1], valid="val", bs=32, item_tfms=Resize(224), batch_tfms=aug_transforms(), num_workers=2
)
learner = vision_learner(data, "resnet18", metrics=accuracy)
with learner.no_bar(), learner.no_logging():
    learner.fine_tune(3)
print(learner.recorder.values[-1][-1])
"""
PEERS = {"timm": TIMM_FINE_TUNE, "fastai": FASTAI_FINE_TUNE}
OURS = {
    "resnet18": ["--model", "resnet18"],
    "default": [],
    "probe": ["--set", "preset=probe"],
    "resnet18-full": ["--model", "resnet18", "--set", "preset=full"],
}


def write_crops(source, folder, classes=12, most_a_class=(120, 60)):
    """Crops of the boxes of the commonest classes. A photo's crops stay together, so none is seen in training."""
    dataset = visgraft.open_dataset(source)
    photos = []
    for sample in dataset:
        boxes = zip(sample.boxes.round().astype(int).tolist(), sample.box_labels.tolist(), strict=True)
        photos.append([(box, label) for box, label in boxes if min(box[2] - box[0], box[3] - box[1]) >= 8])
    # By photos and not by boxes, or a class that fills one photo could not be in both splits.
    common = dict(Counter(label for boxes in photos for label in {label for _, label in boxes}).most_common(classes))
    written = Counter()
    for index, boxes in enumerate(photos):
        is_val = index % 3 == 2
        photo = Image.fromarray(dataset[index].image)
        for box, label in boxes:
            place = folder / ("val" if is_val else "train") / dataset.classes[label]
            if label in common and written[place] < most_a_class[is_val]:
                place.mkdir(parents=True, exist_ok=True)
                written[place] += 1
                photo.crop(box).save(place / f"{written[place]}.png")
    print(", ".join(f"{place.relative_to(folder)} {count}" for place, count in sorted(written.items())))
    return folder


def run_ours(name, data, seeds, scratch):
    """Prints each seed's run and their mean, and returns the mean seconds."""
    runs = []
    for seed in range(seeds):
        out = Path(scratch, f"{name}-{seed}")
        seconds, memory, _ = timed_process("-m", "visgraft", "train", data, *OURS[name], "--seed", seed, "--out", out)
        summary = json.loads((out / "summary.json").read_text())
        runs.append((summary["metrics"]["accuracy"], seconds, memory))
        stages = ", ".join(each["stage"] + " (not kept)" * (not each["kept"]) for each in summary.get("stages", ()))
        print(f"  seed {seed}: {runs[-1][0]:.3f} in {seconds:.0f} s; {stages}", flush=True)
    accuracy, seconds, _ = map(statistics.mean, zip(*runs, strict=True))
    print(f"{name}: accuracy {accuracy:.3f} in {seconds:.0f} s, {max(run[2] for run in runs):.2f} GB", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--crops", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*PEERS, *OURS], default=[*PEERS, "default"])
    options = parser.parse_args()
    describe_machine("timm", *{"fastai"} & set(options.only))
    with tempfile.TemporaryDirectory() as scratch:
        data = write_crops(options.data, Path(scratch, "crops")) if options.crops else options.data
        times = {}
        for name in options.only:
            if name in PEERS:
                times[name], memory, printed = timed_process("-c", PEERS[name], data)
                accuracy = float(printed.split()[-1])
                print(f"{name}: accuracy {accuracy:.3f} in {times[name]:.0f} s, {memory:.2f} GB", flush=True)
            else:
                times[name] = run_ours(name, data, options.seeds, scratch)
        for ours, peer in product(OURS.keys() & times, PEERS.keys() & times):
            print(f"{ours}: {times[peer] / times[ours]:.1f}x sooner than {peer}")


if __name__ == "__main__":
    main()
