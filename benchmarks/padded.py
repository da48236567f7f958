"""From files to padded batches of 8 with their boxes, beside transformers' DETR image processor, on one thread.

python benchmarks/padded.py COCO_JSON
"""

import argparse

from measure import MEAN, STD, describe_machine, medians, show, use_one_thread

BATCH = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    options = parser.parse_args()
    use_one_thread()
    from PIL import Image
    from transformers import AutoImageProcessor

    import visgraft
    from visgraft import augment as A

    describe_machine("transformers")
    dataset = visgraft.open_dataset(options.data)
    paths = [dataset.location(index) for index in range(len(dataset))]
    size = {"shortest_edge": 480, "longest_edge": 800}
    processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", size=size)
    pipeline = A.Pipeline([A.Resize(480, max_size=800), A.Normalize(MEAN, STD)])
    loader = visgraft.Loader(dataset, pipeline, BATCH, shuffle=False, workers=0, cache="off")

    def theirs(_):
        for first in range(0, len(paths), BATCH):
            processor([Image.open(path).convert("RGB") for path in paths[first : first + BATCH]], return_tensors="pt")

    contenders = {"transformers": theirs, "visgraft": lambda epoch: sum(map(len, loader.epoch(epoch)))}
    show("An image; only visgraft also moves the boxes", medians(contenders, 5), "transformers", len(paths))


if __name__ == "__main__":
    main()
