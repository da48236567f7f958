"""`visgraft train`."""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from visgraft.cli.options import FormatName, ImageSize, TaskName, TrustCode, Workers, describe_metrics


def train(
    data: Annotated[
        str | None,
        typer.Argument(metavar="DATA", help="An image folder, a table, TSV, COCO, VOC or YOLO data, or demo."),
    ] = None,
    task: TaskName = None,
    data_format: FormatName = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="A timm name, hf:org/name or package.module:factory.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="SOURCE", help="A file, URL or hf:org/name. Default: the model's own.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run folder. Default: runs/ and DATA's name.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in YAML or JSON.")] = None,
    val: Annotated[str | None, Option(metavar="DATA", help="Validation data. Default: part of DATA.")] = None,
    time_limit: Annotated[str | None, Option(metavar="TIME", help="End by then, such as 90s, 10m or 2h.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the data after the head is fitted.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Images a step, over all processes.")] = None,
    image_size: ImageSize = None,
    lr: Annotated[float | None, Option(metavar="X", help="The peak learning rate.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default: drawn, and recorded.")] = None,
    workers: Workers = None,
    device: Annotated[str | None, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")] = None,
    freeze: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Layers to leave as they are, such as 'conv1|layer1'.")
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as optim.clip=1. Repeatable.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Fine-tune a model on labels, tags, values, boxes or masks. The same command again continues it."""
    started = time.monotonic()
    from visgraft.core.console import printable
    from visgraft.core.world import current_world
    from visgraft.training.clock import counting_from
    from visgraft.training.train import train

    with counting_from(started):
        result = train(
            data, model, task=task, weights=weights, out=out, config=config, val=val, time_limit=time_limit,
            epochs=epochs, batch_size=batch_size, image_size=image_size, lr=lr, seed=seed, workers=workers,
            device=device, freeze=freeze or None, overrides=overrides or (), trust_code=trust_code, format=data_format,
        )  # fmt: skip
    if current_world().is_main:
        print(printable(f"{result.folder}: {describe_metrics(result.metrics)}"))
