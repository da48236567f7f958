"""From files to batches of one size with their boxes or class maps, beside torchvision v2 in a DataLoader.

python benchmarks/dense_loader.py DATA_WITH_BOXES_OR_MASKS [--size 384 512] [--images 256] [--rounds 5]
"""

import argparse

from measure import MEAN, STD, describe_machine, medians, show, use_one_thread

BATCH = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--task", help="segment, for outlines that would otherwise be read as boxes")
    parser.add_argument("--size", type=int, nargs=2, default=(384, 512))
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    use_one_thread()
    import numpy as np
    import torch
    from torch.utils.data import DataLoader
    from torchvision import io, tv_tensors
    from torchvision.transforms import v2

    import visgraft
    from visgraft import augment as A
    from visgraft.data.views import Subset

    describe_machine("numba", "torchvision")
    dataset = visgraft.open_dataset(options.data, task=options.task)
    dataset = Subset(dataset, np.arange(min(options.images, len(dataset))))
    has_maps = dataset.task == "segment"
    # Boxes are parsed before the clock starts. Both sides read maps with visgraft's reader, which knows their classes.
    boxes = None if has_maps else [(sample.boxes, sample.box_labels) for sample in dataset]
    warp, jitter = (0, (0.1, 0.1), (0.75, 1.3)), (0.2, 0.2)
    transform = v2.Compose([
        v2.Resize(options.size), v2.RandomHorizontalFlip(),
        v2.RandomAffine(*warp, fill={tv_tensors.Image: 114, tv_tensors.Mask: -1}), v2.ColorJitter(*jitter),
        *([] if has_maps else [v2.SanitizeBoundingBoxes()]),
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, scale=True),
        v2.Normalize(MEAN, STD),
    ])  # fmt: skip

    class Items:
        def __len__(self):
            return len(dataset)

        def __getitem__(self, index):
            encoded = torch.frombuffer(bytearray(dataset.encoded(index)), dtype=torch.uint8)
            image = tv_tensors.Image(io.decode_image(encoded, "RGB", apply_exif_orientation=True))
            if has_maps:
                return transform(image, tv_tensors.Mask(dataset.class_map(index)))
            corners = tv_tensors.BoundingBoxes(boxes[index][0], format="XYXY", canvas_size=image.shape[1:])
            return transform(image, {"boxes": corners, "labels": torch.tensor(boxes[index][1])})

    def stacked(items):
        images, targets = zip(*items, strict=True)
        return torch.stack(images), torch.stack(targets) if has_maps else targets

    def theirs(workers):
        loader = DataLoader(
            Items(), BATCH, True, num_workers=workers, collate_fn=stacked, persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
        )  # fmt: skip
        return lambda _: sum(len(images) for images, _ in loader)

    def ours(workers, cache, *more):
        ops = [A.Resize(options.size), A.HorizontalFlip(), A.RandomAffine(*warp, fill=114), A.ColorJitter(*jitter)]
        pipeline = A.Pipeline([*ops, *more, A.Normalize(MEAN, STD)])
        loader = visgraft.Loader(dataset, pipeline, BATCH, workers=workers, cache=cache)
        return lambda epoch: sum(map(len, loader.epoch(epoch)))

    for workers, cores in ((0, "one core"), (2, "two cores")):
        contenders = {
            "torchvision": theirs(workers),
            "visgraft, no cache": ours(workers, "off"),
            "visgraft, cached": ours(workers, "memory"),
            "visgraft, cached, with Mosaic": ours(workers, "memory", A.Mosaic()),
        }
        title = f"An image with its {'class map' if has_maps else 'boxes'}: resize, flip, warp, jitter, on {cores}"
        show(title, medians(contenders, options.rounds), "torchvision", len(dataset))


if __name__ == "__main__":
    main()
