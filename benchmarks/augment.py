"""A batch of 64x224x224 through two flips, brightness and saturation, sharpness and normalisation, on one thread.

python benchmarks/augment.py [--quick]
"""

import argparse

from measure import MEAN, STD, describe_machine, medians, show, use_one_thread


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the slow peers")
    quick = parser.parse_args().quick
    use_one_thread()
    import albumentations
    import cv2
    import numpy as np
    import torch
    from torchvision.transforms import v2

    from visgraft import augment as A

    cv2.setNumThreads(1)
    describe_machine("numba", "albumentations", "torchvision", "kornia")
    images = np.random.default_rng(0).integers(0, 256, (64, 224, 224, 3), dtype=np.uint8)
    tensors, out = torch.from_numpy(images), torch.empty(64, 3, 224, 224)
    ops = [A.HorizontalFlip(), A.VerticalFlip(), A.ColorJitter(0.4, 0, 0.4), A.Sharpness(), A.Normalize(MEAN, STD)]
    fused, plain = A.Pipeline(ops), A.Pipeline(ops, "torch")
    theirs = albumentations.Compose(
        [
            albumentations.HorizontalFlip(),
            albumentations.VerticalFlip(),
            albumentations.ColorJitter(0.4, 0, 0.4, 0, p=1),
            albumentations.Sharpen(p=1),
            albumentations.Normalize(MEAN, STD),
        ]
    )

    def with_albumentations(_):
        for image, place in zip(images, out.numpy(), strict=True):
            place[:] = theirs(image=image)["image"].transpose(2, 0, 1)

    contenders = {
        "visgraft": lambda seed: fused(images, seed),
        "albumentations": with_albumentations,
        "bare copy, into warm memory": lambda _: out.view(-1).copy_(tensors.view(-1)),
    }
    show("The chain", medians(contenders, 60), "albumentations")
    if quick:
        return

    import kornia.augmentation as K

    flips = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
    colours = [v2.ColorJitter(0.4, 0, 0.4), v2.RandomAdjustSharpness(1.5, p=1)]
    per_image = v2.Compose([*flips, *colours, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    batched = torch.nn.Sequential(
        K.RandomHorizontalFlip(), K.RandomVerticalFlip(), K.ColorJitter(0.4, 0, 0.4),
        K.RandomSharpness((0.1, 1.9), p=1), K.Normalize(MEAN, STD),
    )  # fmt: skip
    planes = tensors.permute(0, 3, 1, 2)
    slower = {
        "visgraft": contenders["visgraft"],
        "visgraft, torch backend": lambda seed: plain(images, seed),
        "torchvision": lambda _: torch.stack([per_image(image) for image in planes], out=out),
        "Kornia": lambda _: batched(planes / 255),
    }
    show("The chain, slower peers", medians(slower, 7), "torchvision")


if __name__ == "__main__":
    main()
