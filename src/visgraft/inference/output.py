"""Predictions as CSV, JSON and pictures, written as they come."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from visgraft.core.errors import ConfigError
from visgraft.core.files import atomic_path
from visgraft.data.formats.csv_out import write_csv
from visgraft.data.images.pixels import as_pixels
from visgraft.inference.predictor import Detections, Prediction
from visgraft.report.draw import draw_boxes

_DIGITS = 6


def check_target(path: Path | None) -> None:
    """Raise unless predictions can go to `path`, so that a slip of the hand never replaces a photo."""
    if path is not None and (path.suffix.lower() not in (".csv", ".json") or path.is_dir()):
        raise ConfigError(f"cannot write predictions to {path}. Give --out a file that ends in .csv or .json.")


def write_predictions(predictions: Iterable[Prediction], path: Path | None, top_k: int) -> None:
    """Write a file atomically, or CSV to standard output. Runners-up get the columns label_2, confidence_2..."""
    if path is not None and path.suffix.lower() == ".json":
        _write_json(map(asdict, predictions), path)
        return
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    header = ["path", *(column + suffix for suffix in suffixes for column in ("label", "confidence"))]
    rows = (
        [each.path, *(cell for label, confidence in each.top for cell in (label, round(confidence, _DIGITS)))]
        for each in predictions
    )
    write_csv(path or sys.stdout, header, rows)


def write_detections(detections: Iterable[Detections], path: Path | None) -> None:
    """As `write_predictions`. JSON has an entry for each image, and CSV a row for each box."""
    rounded = map(_rounded, detections)
    if path is not None and path.suffix.lower() == ".json":
        _write_json(map(asdict, rounded), path)
        return
    rows = ([each.path, box.label, box.confidence, *box.box] for each in rounded for box in each.boxes)
    write_csv(path or sys.stdout, ["path", "label", "confidence", "x1", "y1", "x2", "y2"], rows)


def with_pictures(detections: Iterable[Detections], folder: Path) -> Iterator[Detections]:
    """Pass on the detections of image files, saving each as folder/name.boxes.jpg, which no photo is called."""
    taken: Counter[str] = Counter()
    for each in detections:
        stem = Path(each.path).stem
        taken[stem.casefold()] += 1
        repeat = "" if taken[stem.casefold()] == 1 else f"-{taken[stem.casefold()]}"
        boxes = each.boxes
        picture = draw_boxes(
            as_pixels(each.path, each.path, None), [box.box for box in boxes], [box.label for box in boxes],
            [box.confidence for box in boxes],
        )  # fmt: skip
        with atomic_path(folder / f"{stem}.boxes{repeat}.jpg") as partial:
            picture.save(partial, "JPEG", quality=90)
        yield each


def _rounded(detections: Detections) -> Detections:
    boxes = [
        replace(each, confidence=round(each.confidence, _DIGITS), box=tuple(round(value, 2) for value in each.box))
        for each in detections.boxes
    ]
    return replace(detections, boxes=boxes)


def _write_json(entries: Iterable[object], path: Path) -> None:
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for position, entry in enumerate(entries):
            file.write(("," if position else "") + "\n  " + json.dumps(entry))
        file.write("\n]\n")
