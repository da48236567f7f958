"""From JPEG files to batches, beside timm on Pillow and albumentations on OpenCV. Times are for one image.

python benchmarks/loader.py FOLDER_OF_CLASS_FOLDERS [--rounds 5]
"""

import argparse

from measure import MEAN, STD, describe_machine, medians, show, use_one_thread

BATCH = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    use_one_thread()
    import albumentations
    import cv2
    import torch
    from PIL import Image
    from timm.data import create_transform

    import visgraft
    from visgraft import augment as A

    cv2.setNumThreads(1)
    describe_machine("numba", "timm", "pillow", "albumentations", "simplejpeg")
    dataset = visgraft.open_dataset(options.folder)
    paths = [dataset.location(index) for index in range(len(dataset))]

    def ours(ops, **settings):
        loader = visgraft.Loader(dataset, A.Pipeline(ops), BATCH, **settings)
        return lambda epoch: sum(map(len, loader.epoch(epoch)))

    def peer(prepare, items):
        def epoch(_):
            for first in range(0, len(items), BATCH):
                torch.stack([prepare(item) for item in items[first : first + BATCH]])

        return epoch

    timms = create_transform(224, is_training=True, color_jitter=0.4, interpolation="bilinear")
    theirs = albumentations.Compose(
        [
            albumentations.RandomResizedCrop((224, 224)),
            albumentations.HorizontalFlip(),
            albumentations.ColorJitter(0.4, 0.4, 0.4, 0, p=1),
            albumentations.Normalize(MEAN, STD),
            albumentations.ToTensorV2(),
        ]
    )
    ops = [A.RandomResizedCrop(224), A.HorizontalFlip(), A.ColorJitter(0.4, 0.4, 0.4), A.Normalize(MEAN, STD)]
    contenders = {
        "timm": peer(lambda path: timms(Image.open(path).convert("RGB")), paths),
        "albumentations": peer(lambda path: theirs(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"], paths),
    }
    for cache in ("off", "memory"):
        for workers in (1, 2):
            contenders[f"visgraft, cache {cache}, {workers} thread"] = ours(ops, workers=workers, cache=cache)
    seconds = medians(contenders, options.rounds)
    show("Crop, flip, brightness, contrast, saturation, normalise", seconds, "timm", len(paths))
    for cache in ("off", "memory"):
        one, two = (seconds[f"visgraft, cache {cache}, {workers} thread"] for workers in (1, 2))
        print(f"  two threads over one, cache {cache}: {one / two:.2f}x")

    policy = create_transform(
        224, is_training=True, auto_augment="rand-m9-n2", re_prob=0.25, re_mode="pixel", interpolation="bilinear"
    )
    ops = [A.RandomResizedCrop(224), A.HorizontalFlip(), A.RandAugment(2, 9, interpolation="bilinear")]
    ops += [A.Normalize(MEAN, STD), A.RandomErasing(0.25, value="random")]
    contenders = {
        "timm": peer(policy, [Image.open(path).convert("RGB") for path in paths]),
        "visgraft": ours(ops, workers=1, cache="memory"),
    }
    show(
        "Crop, flip, RandAugment, erasing, from decoded pixels", medians(contenders, options.rounds), "timm", len(paths)
    )


if __name__ == "__main__":
    main()
