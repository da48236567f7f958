"""The time to a good segmenter: our defaults beside segmentation_models_pytorch's U-Net. Each is a whole process.

python benchmarks/segmentation.py DATA/camvid [--unlabelled 11] [--seeds 3]

The peer has a pretrained ResNet-18, and trains for 10 epochs at 256x352. It needs the `benchmark` extra.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from measure import describe_machine, timed_process

U_NET = """
import sys, torch, torch.nn.functional as F, visgraft
from segmentation_models_pytorch import Unet
torch.manual_seed(0)
options = {"unlabelled": int(sys.argv[2])} if sys.argv[2:] else {}
train, val = (visgraft.open_dataset(sys.argv[1], split, **options) for split in ("train", "val"))
classes, size = len(train.classes), (256, 352)
mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
def image(sample):
    pixels = torch.tensor(sample.image).permute(2, 0, 1)[None] / 255
    return (F.interpolate(pixels, size, mode="bilinear", antialias=True) - mean) / std
def mask(sample):
    return F.interpolate(torch.tensor(sample.class_map)[None, None].float(), size, mode="nearest-exact")[0].long()
images, masks = (torch.cat([read(sample) for sample in train]) for read in (image, mask))
model = Unet("tu-resnet18", classes=classes)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 * -(-len(train) // 8))
for epoch in range(10):
    for rows in torch.randperm(len(train)).split(8):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), masks[rows], ignore_index=-1).backward()
        optimizer.step()
        schedule.step()
counts = torch.zeros(classes**2, dtype=torch.int64)
with torch.no_grad():
    for sample in val:
        truth = torch.tensor(sample.class_map).long()
        found = F.interpolate(model.eval()(image(sample)), truth.shape, mode="bilinear")[0].argmax(0)
        counts += torch.bincount((truth * classes + found)[truth >= 0], minlength=classes**2)
counts = counts.view(classes, classes)
print((counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag()))[counts.sum(1) > 0].mean().item())
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--unlabelled", help="the value in the masks that is no class")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    describe_machine("timm", "segmentation_models_pytorch")
    unlabelled, runs = [options.unlabelled] if options.unlabelled else [], []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(options.seeds):
            out, settings = Path(scratch, str(seed)), [f"--set=data.unlabelled={value}" for value in unlabelled]
            seconds, _, _ = timed_process(
                "-m", "visgraft", "train", options.data, "--seed", seed, "--out", out, *settings
            )
            runs.append((json.loads((out / "summary.json").read_text())["metrics"]["miou"], seconds))
    miou, seconds = map(statistics.mean, zip(*runs, strict=True))
    print(f"visgraft: mIoU {miou:.3f} in {seconds:.0f} s", flush=True)
    their_seconds, _, printed = timed_process("-c", U_NET, options.data, *unlabelled)
    print(
        f"U-Net: mIoU {float(printed.split()[-1]):.3f} in {their_seconds:.0f} s, {their_seconds / seconds:.1f}x as long"
    )


if __name__ == "__main__":
    main()
