"""A segmenter's part of the report: the IoU of each class, and the images on which it was most wrong."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visgraft.core.errors import first_few
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.report.draw import draw_class_map
from visgraft.report.markup import Html, bar, join, long_table, note, share
from visgraft.report.pictures import draw_gallery, try_picture
from visgraft.tasks.figures import Arrays, Metrics

_PICTURE_SIDE = 520


def segmenter_sections(metrics: Metrics, predictions: Arrays, val: Dataset) -> dict[str, Html]:
    rows = [
        (name, f"{row['pixels']:,}", share(row["precision"]), share(row["recall"]), bar(row["iou"]))
        for name, row in sorted(metrics["per_class"].items(), key=lambda item: item[1]["iou"])
    ]
    caption = "Weakest first. Every labelled pixel counts, at the mask's own size."
    if absent := [name for name in val.classes if name not in metrics["per_class"]]:
        caption += f" No validation image shows {first_few(absent, 20)}, which the mean leaves out."
    worst = predictions["worst"]
    pictures = [
        try_picture(partial(_side_by_side, val, at, predictions[f"map_{rank}"]), val.key(at), [("IoU", share(value))])
        for rank, (at, value) in enumerate(zip(worst.tolist(), predictions["overlaps"][worst], strict=True))
    ]
    mistakes = (
        "The images with the lowest mean IoU. Labels are on the left, and the prediction, coarsened, on the right."
    )
    return {
        "Classes": join([note(caption), long_table(["Class", "Pixels", "Precision", "Recall", "IoU"], rows)]),
        "Mistakes": join([note(mistakes if pictures else "Every pixel is right."), draw_gallery(pictures, "wide")]),
    }


def _side_by_side(dataset: Dataset, index: int, found: NDArray[np.int16]) -> Pixels:
    sample = dataset[index]
    assert sample.class_map is not None
    image = Image.fromarray(sample.image)
    scale = _PICTURE_SIDE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    pixels = np.asarray(image.resize(size))
    maps = (
        Image.fromarray(each.astype(np.int32)).resize(size, Image.Resampling.NEAREST)
        for each in (sample.class_map, found)
    )
    labelled, predicted = (np.asarray(draw_class_map(pixels, np.asarray(each), dataset.classes)) for each in maps)
    return np.hstack([labelled, np.full((len(pixels), 6, 3), 255, np.uint8), predicted])
