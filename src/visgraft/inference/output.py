"""Results as CSV, JSON and pictures, written as they come."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from visgraft.core.errors import ConfigError
from visgraft.core.files import PathLike
from visgraft.core.outputs import Output, require_replaceable
from visgraft.core.stdout import results_stream
from visgraft.data.dataset import Dataset
from visgraft.data.formats.csv_out import write_csv
from visgraft.tasks.task import Presenter, Result

# A name may have 255 bytes, and the stem must leave room for a picture's ending.
_LONGEST_STEM = 230


def predictions_file(path: PathLike | None, overwrite: bool, inputs: Iterable[PathLike] = ()) -> Output | None:
    """Raises unless predictions may go to `path`. None stands for standard output."""
    if path is None:
        return None
    if Path(path).suffix.lower() not in (".csv", ".json") or Path(path).is_dir():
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


def pictures_in(
    folder: Path, presenter: Presenter[Any], images: Dataset, overwrite: bool
) -> Callable[[Iterable[Result]], Iterator[Result]]:
    """Raises unless every picture may be written. The function that it gives saves them as it passes results on."""
    names = list(_picture_names(images, presenter.unit))
    require_replaceable((folder / name for name in names), "predict", inputs=images.paths(), overwrite=overwrite)

    def save(results: Iterable[Result]) -> Iterator[Result]:
        indices = iter(range(len(images)))
        for result in results:
            index = next(each for each in indices if images.key(each) == result.path)  # Damaged ones have no result.
            picture = presenter.picture(result, images.image(index))
            Output(folder / names[index], "predict", overwrite=overwrite).write_picture(picture, "JPEG", quality=90)
            yield result

    return save


def _picture_names(images: Dataset, unit: str) -> Iterator[str]:
    """Such as name.boxes.jpg, and name.boxes-2.jpg for a second image of that name."""
    taken: Counter[str] = Counter()
    for index in range(len(images)):
        stem = Path(images.key(index).replace("\0", "")).stem
        stem = stem.encode(errors="ignore")[:_LONGEST_STEM].decode(errors="ignore")
        taken[stem.casefold()] += 1
        repeat = "" if taken[stem.casefold()] == 1 else f"-{taken[stem.casefold()]}"
        yield f"{stem}.{unit}{repeat}.jpg"
