"""Results as CSV, JSON and pictures, written as they come."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from visgraft.core.errors import ConfigError, WriteError
from visgraft.core.files import PathLike
from visgraft.core.outputs import Output, has_receipt, require_replaceable
from visgraft.core.stdout import results_stream
from visgraft.data.dataset import Dataset
from visgraft.data.formats.csv_out import write_csv
from visgraft.data.images.listing import IMAGE_SUFFIXES, is_litter
from visgraft.tasks.presenter import Presenter, Result

# A name may have 255 bytes, and the stem must leave room for a picture's ending.
_LONGEST_STEM = 230
# It saves something of each result as it passes them on.
Saver = Callable[[Iterable[Result]], Iterator[Result]]


def is_table(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".csv", ".json")


def predictions_file(path: PathLike | None, overwrite: bool, inputs: Iterable[PathLike] = ()) -> Output | None:
    """Raises unless predictions may go to `path`. None stands for standard output."""
    if path is None:
        return None
    if not is_table(path) or Path(path).is_dir():
        raise ConfigError(f"cannot write predictions to {path}. Give --out a file that ends in .csv or .json.")
    return Output(path, "predict", inputs=inputs, overwrite=overwrite)


def write_results(results: Iterable[Result], columns: Sequence[str], output: Output | None) -> None:
    """Write a file atomically, or CSV to standard output. JSON has an entry for each image."""
    if output is None or output.path.suffix.lower() != ".json":
        write_csv(output or results_stream(), columns, (row for result in results for row in result.as_rows()))
        return
    with output.writing() as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for position, result in enumerate(results):
            file.write(("," if position else "") + "\n  " + json.dumps(result.as_json()))
        file.write("\n]\n")


def pictures_in(folder: Path, presenter: Presenter[Any], images: Dataset, overwrite: bool) -> Saver:
    """Raises unless every picture may be written. Such as name.boxes.jpg, and name.boxes-2.jpg for a second one."""

    def write(output: Output, result: Result, index: int) -> None:
        output.write_picture(presenter.picture(result, images.image(index)), "JPEG", quality=90)

    names = _distinct([f"{_stem(key)}.{presenter.drawn}" for key in images.key_list()])
    return _saver([folder / f"{name}.jpg" for name in names], images, overwrite, write)


def files_in(folder: Path, presenter: Presenter[Any], images: Dataset, overwrite: bool) -> Saver:
    """The same for results that are files. Those of images in several folders go to folders of the same names."""

    def write(output: Output, result: Result, index: int) -> None:
        output.write_picture(presenter.file(result), "PNG")

    if folder.suffix.lower() == ".png" or folder.is_file():
        raise ConfigError(f"cannot write masks to {folder}. Give --out a folder, which gets a PNG for each image.")
    keys = [key.replace("\0", "") for key in images.key_list()]
    parents = [os.path.dirname(os.path.abspath(key)) for key in keys]  # noqa: PTH100, PTH120
    common = os.path.commonpath(parents or ["."])
    names = _distinct(
        [str(Path(os.path.relpath(each, common), _stem(key))) for each, key in zip(parents, keys, strict=True)]
    )
    paths = [folder / f"{name}.png" for name in names]
    saver = _saver(paths, images, overwrite, write)
    for place in () if overwrite else filter(Path.is_dir, dict.fromkeys(path.parent for path in paths)):
        # Among photos or true masks, predictions would later be read as part of the data.
        for other in (each for each in place.iterdir() if each.suffix.lower() in IMAGE_SUFFIXES):
            if not (is_litter(other.name) or has_receipt(other, "predict")):
                raise WriteError(
                    f"{place} holds images that are no predictions, such as {other.name}. Nothing was changed. "
                    "Choose another folder, or pass --overwrite (overwrite=True) to put the masks among them."
                )
    return saver


def _saver(paths: list[Path], images: Dataset, overwrite: bool, write: Callable[[Output, Result, int], None]) -> Saver:
    require_replaceable(paths, "predict", inputs=images.paths(), overwrite=overwrite)

    def save(results: Iterable[Result]) -> Iterator[Result]:
        indices = iter(range(len(images)))
        for result in results:
            index = next(each for each in indices if images.key(each) == result.path)  # Damaged ones have no result.
            write(Output(paths[index], "predict", overwrite=overwrite), result, index)
            yield result

    return save


def _stem(key: str) -> str:
    return Path(key.replace("\0", "")).stem.encode(errors="ignore")[:_LONGEST_STEM].decode(errors="ignore")


def _distinct(names: list[str]) -> list[str]:
    """A repeat gets a number, and never the name of another."""
    taken, last_numbers, distinct = {name.casefold() for name in names}, Counter[str](), []
    for name in names:
        own = name.casefold()
        last_numbers[own] += 1
        while last_numbers[own] > 1 and f"{own}-{last_numbers[own]}" in taken:
            last_numbers[own] += 1
        distinct.append(name if last_numbers[own] == 1 else f"{name}-{last_numbers[own]}")
    return distinct
