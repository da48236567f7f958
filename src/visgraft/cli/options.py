"""Arguments and options that several commands share."""

from typing import Annotated, Any

import typer

from visgraft.core.figures import bounds_in_words, counted, figure

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, a model file, an .onnx of ours or hf:org/name.")
]
Images = Annotated[list[str], typer.Argument(metavar="IMAGES...", help="Image files, folders, archives or shards.")]
TaskName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="classify, multilabel, regress, detect or segment. Default: told from DATA."),
]
Unlabelled = Annotated[
    list[str] | None,
    typer.Option(metavar="VALUE", help="A value, colour or class of the masks that is no class. May repeat."),
]
FormatName = Annotated[
    str | None, typer.Option("--format", metavar="NAME", help="folder, table, coco and so on. Default: told from DATA.")
]
BatchSize = Annotated[int, typer.Option(metavar="N", help="Images a batch.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Loader threads. Default: one for each core.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
ImageSize = Annotated[
    str | None, typer.Option(metavar="N|HxW", help="The input's side, or as 96x288; DETR's shorter side.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Let the model file import the code that it names.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files that this command did not write, or that were changed since.")
]
MaxError = Annotated[
    float | None,
    typer.Option(metavar="X", help="The share of wrong answers to allow among the unmarked. Default: 0.02."),
]
SkipDamaged = Annotated[bool, typer.Option("--skip-damaged", help="Leave out unreadable images, with a warning.")]


def describe_metrics(metrics: dict[str, Any]) -> str:
    """For example "ap 0.5500, ap50 0.8750 on 72 images", and a line for the interval."""
    figures = {name: value for name, value in metrics.items() if isinstance(value, float) and name != "baseline"}
    listed = ", ".join(f"{name} {figure(value, 4)}" for name, value in figures.items())
    lines = [f"{listed} on {counted(metrics['count'], 'image')}"]
    # The summary of a run that an earlier release finished has none.
    return "\n".join(lines + ([bounds_in_words(next(iter(figures)), metrics)] if "interval" in metrics else []))


def describe_table(heading: str, rows: dict[str, dict[str, float]]) -> str:
    """A line for each class or target, with its counts first."""
    first = next(iter(rows.values()), {})
    columns = sorted(first, key=lambda column: isinstance(first[column], float))
    names = ["".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name) for name in rows]
    lines = [[heading, *columns]]
    lines += [
        [name, *(figure(row[each], 4) for each in columns)] for name, row in zip(names, rows.values(), strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in lines)
