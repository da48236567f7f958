"""Results as CSV, JSON and pictures, written as they come."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from visgraft.core.errors import ConfigError, WriteError
from visgraft.core.figures import figure
from visgraft.core.files import PathLike
from visgraft.core.outputs import Output, has_receipt, require_replaceable
from visgraft.core.stdout import results_stream
from visgraft.data.dataset import Dataset
from visgraft.data.formats.csv_out import write_csv
from visgraft.data.images.listing import IMAGE_SUFFIXES, is_litter
from visgraft.data.views import Subset
from visgraft.report.draw import draw_panels
from visgraft.tasks.explaining import Explainer
from visgraft.tasks.presenter import Presenter, Result
from visgraft.tasks.review import Reviewed

# A name may have 255 bytes, and the stem must leave room for a picture's ending.
_LONGEST_STEM = 230
_PANEL_SIDE, _TITLE_CELLS = 256, 2


@dataclass(frozen=True)
class Saver:
    """It writes a picture of each result. `paths` has one for each image that was given."""

    paths: Sequence[Path]
    draw: Callable[[Result, int], Image.Image]
    overwrite: bool

    def save(self, result: Result, index: int) -> None:
        output = Output(self.paths[index], "predict", overwrite=self.overwrite)
        kind, options = ("PNG", {}) if output.path.suffix == ".png" else ("JPEG", {"quality": 90})
        output.write_picture(self.draw(result, index), kind, **options)


def is_table(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".csv", ".json")


def predictions_file(path: PathLike | None, overwrite: bool, inputs: Iterable[PathLike] = ()) -> Output | None:
    """Raises unless predictions may go to `path`. None stands for standard output."""
    if path is None:
        return None
    if not is_table(path) or Path(path).is_dir():
        raise ConfigError(f"cannot write predictions to {path}. Give --out a file that ends in .csv or .json.")
    return Output(path, "predict", inputs=inputs, overwrite=overwrite)


def entry_of(result: Result, output: Output | None) -> object:
    return result.as_json() if _is_json(output) else result.as_rows()


def write_entries(entries: Iterable[Any], columns: Sequence[str], output: Output | None) -> None:
    """Write a file atomically, or CSV to standard output. JSON has an entry for each image."""
    if output is None or not _is_json(output):
        write_csv(output or results_stream(), columns, chain.from_iterable(entries))
        return
    with output.writing() as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for position, entry in enumerate(entries):
            file.write(("," if position else "") + "\n  " + json.dumps(entry))
        file.write("\n]\n")


def _is_json(output: Output | None) -> bool:
    return output is not None and output.path.suffix.lower() == ".json"


def drawings_in(folder: Path, presenter: Presenter[Any], images: Dataset, overwrite: bool) -> Saver:
    def draw(result: Result, index: int) -> Image.Image:
        return presenter.picture(result, images.image(index))

    return _pictures_in(folder, presenter.drawn, draw, images, overwrite)


def explanations_in(
    folder: Path, explainer: Explainer, columns: Sequence[str], images: Dataset, overwrite: bool
) -> Saver:
    if not explainer.has_gradients:
        raise ConfigError("an exported file cannot show where it looked. Give --explain the run or its model file.")

    def draw(result: Result, index: int) -> Image.Image:
        (explanation,) = explainer.explain(Subset(images, [index]), _PANEL_SIDE)
        cells = list(zip(columns, result.as_rows()[0], strict=True))[1:]
        shown = [*cells[:_TITLE_CELLS], *(each for each in cells[_TITLE_CELLS:] if each[0] in Reviewed.COLUMNS)]
        title = ", ".join(
            f"{name} {figure(cell) if isinstance(cell, float) else cell}" for name, cell in shown if cell != ""
        )
        return draw_panels(title, explanation.panels(_PANEL_SIDE))

    return _pictures_in(folder, "explained", draw, images, overwrite)


def _pictures_in(
    folder: Path, kind: str, draw: Callable[[Result, int], Image.Image], images: Dataset, overwrite: bool
) -> Saver:
    """Raises unless every picture may be written. Such as name.boxes.jpg, and name.boxes-2.jpg for a second one."""
    paths = [folder / f"{name}.jpg" for name in _distinct([f"{_stem(key)}.{kind}" for key in images.key_list()])]
    require_replaceable(paths, "predict", inputs=images.paths(), overwrite=overwrite)
    return Saver(paths, draw, overwrite)


def files_in(folder: Path, presenter: Presenter[Any], images: Dataset, overwrite: bool) -> Saver:
    """The same for results that are files. Those of images in several folders go to folders of the same names."""
    if folder.suffix.lower() == ".png" or folder.is_file():
        raise ConfigError(f"cannot write masks to {folder}. Give --out a folder, which gets a PNG for each image.")
    keys = [key.replace("\0", "") for key in images.key_list()]
    parents = [os.path.dirname(os.path.abspath(key)) for key in keys]  # noqa: PTH100, PTH120
    common = os.path.commonpath(parents or ["."])
    names = _distinct(
        [str(Path(os.path.relpath(each, common), _stem(key))) for each, key in zip(parents, keys, strict=True)]
    )
    paths = [folder / f"{name}.png" for name in names]
    require_replaceable(paths, "predict", inputs=images.paths(), overwrite=overwrite)
    for place in () if overwrite else filter(Path.is_dir, dict.fromkeys(path.parent for path in paths)):
        # Among photos or true masks, predictions would later be read as part of the data.
        for other in (each for each in place.iterdir() if each.suffix.lower() in IMAGE_SUFFIXES):
            if not (is_litter(other.name) or has_receipt(other, "predict")):
                raise WriteError(
                    f"{place} holds images that are no predictions, such as {other.name}. Nothing was changed. "
                    "Choose another folder, or pass --overwrite (overwrite=True) to put the masks among them."
                )
    return Saver(paths, lambda result, _: presenter.file(result), overwrite)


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
