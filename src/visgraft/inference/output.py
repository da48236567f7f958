"""Results as CSV, JSON and pictures, written as they come."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from visgraft.core.errors import ConfigError
from visgraft.core.files import atomic_path
from visgraft.data.dataset import Dataset
from visgraft.data.formats.csv_out import write_csv
from visgraft.tasks.task import Presenter, Result


def check_target(path: Path | None) -> None:
    """Raise unless predictions can go to `path`, so that a slip of the hand never replaces a photo."""
    if path is not None and (path.suffix.lower() not in (".csv", ".json") or path.is_dir()):
        raise ConfigError(f"cannot write predictions to {path}. Give --out a file that ends in .csv or .json.")


def write_results(results: Iterable[Result], columns: Sequence[str], path: Path | None) -> None:
    """Write a file atomically, or CSV to standard output. JSON has an entry for each image."""
    if path is None or path.suffix.lower() != ".json":
        write_csv(path or sys.stdout, columns, (row for result in results for row in result.as_rows()))
        return
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for position, result in enumerate(results):
            file.write(("," if position else "") + "\n  " + json.dumps(result.as_json()))
        file.write("\n]\n")


def with_pictures(
    results: Iterable[Result], presenter: Presenter[Any], folder: Path, images: Dataset
) -> Iterator[Result]:
    """Pass on the results of `images`, saving each as folder/name.boxes.jpg, which no photo is called."""
    taken: Counter[str] = Counter()
    indices = iter(range(len(images)))
    for result in results:
        index = next(each for each in indices if images.key(each) == result.path)  # Damaged ones have no result.
        stem = Path(result.path).stem
        taken[stem.casefold()] += 1
        repeat = "" if taken[stem.casefold()] == 1 else f"-{taken[stem.casefold()]}"
        picture = presenter.picture(result, images.image(index))
        with atomic_path(folder / f"{stem}.{presenter.unit}{repeat}.jpg") as partial:
            picture.save(partial, "JPEG", quality=90)
        yield result
