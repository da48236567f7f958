"""Arguments and options that several commands share."""

from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, a model file or hf:org/name.")]
BatchSize = Annotated[int, typer.Option(metavar="N", help="Images a batch.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Loader threads. Default: one for each core.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Let the model file import the code that it names.")]
SkipDamaged = Annotated[bool, typer.Option("--skip-damaged", help="Leave out unreadable images, with a warning.")]


def describe_metrics(metrics: dict[str, Any]) -> str:
    """For example "accuracy 0.9200 on 225 images"."""
    figures = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items() if isinstance(value, float))
    return f"{figures} on {metrics['count']} images"
