"""Predictions as CSV or JSON, written as they come."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from visgraft.core.errors import ConfigError
from visgraft.core.files import atomic_path
from visgraft.data.csv_out import write_csv
from visgraft.inference.predictor import Prediction

_DIGITS = 6


def check_target(path: Path | None) -> None:
    """Raise unless predictions can go to `path`, so that a slip of the hand never replaces a photo."""
    if path is not None and (path.suffix.lower() not in (".csv", ".json") or path.is_dir()):
        raise ConfigError(f"cannot write predictions to {path}. Give --out a file that ends in .csv or .json.")


def write_predictions(predictions: Iterable[Prediction], path: Path | None, top_k: int) -> None:
    """Write a file atomically, or CSV to standard output. Runners-up get the columns label_2, confidence_2..."""
    if path is not None and path.suffix.lower() == ".json":
        with atomic_path(path) as partial, partial.open("w", encoding="utf-8") as file:
            file.write("[")
            for position, prediction in enumerate(predictions):
                file.write(("," if position else "") + "\n  " + json.dumps(asdict(prediction)))
            file.write("\n]\n")
        return
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    header = ["path", *(column + suffix for suffix in suffixes for column in ("label", "confidence"))]
    rows = (
        [each.path, *(cell for label, confidence in each.top for cell in (label, round(confidence, _DIGITS)))]
        for each in predictions
    )
    write_csv(path or sys.stdout, header, rows)
