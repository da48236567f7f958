"""Arguments and options that several commands share."""

from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, a model file or hf:org/name.")]
BatchSize = Annotated[int, typer.Option(metavar="N", help="Images a batch.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Loader threads. Default: one for each core.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
ImageSize = Annotated[
    int | None, typer.Option(metavar="N", help="The input's side; a detector's shorter side. Default: the model's own.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Let the model file import the code that it names.")]
SkipDamaged = Annotated[bool, typer.Option("--skip-damaged", help="Leave out unreadable images, with a warning.")]


def describe_metrics(metrics: dict[str, Any]) -> str:
    """For example "accuracy 0.9200 on 225 images"."""
    figures = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items() if isinstance(value, float))
    return f"{figures} on {metrics['count']} images"


def describe_classes(per_class: dict[str, dict[str, Any]]) -> str:
    """A detector's figures, with a line for each class."""
    names = ["".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name) for name in per_class]
    width = max(map(len, ["class", *names]))
    lines = [f"{'class':{width}}  {'boxes':>6}  {'ap':>6}  {'ap50':>6}  {'ap75':>6}"]
    for name, row in zip(names, per_class.values(), strict=True):
        lines.append(f"{name:{width}}  {row['boxes']:6}  {row['ap']:.4f}  {row['ap50']:.4f}  {row['ap75']:.4f}")
    return "\n".join(lines)
