"""`visgraft evaluate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from visgraft.cli.options import (
    BatchSize,
    Device,
    FormatName,
    ImageSize,
    MaxError,
    Model,
    Overwrite,
    SkipDamaged,
    TrustCode,
    Unlabelled,
    Workers,
    describe_metrics,
    describe_table,
)


def evaluate(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Labelled images, in any form that train takes.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Gets report.html and predictions.csv.")] = None,
    max_error: MaxError = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="train, val or test. Default: val if there is one, else all.")
    ] = None,
    data_format: FormatName = None,
    unlabelled: Unlabelled = None,
    image_size: ImageSize = None,
    batch_size: BatchSize = 32,
    workers: Workers = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    trust_code: TrustCode = False,
    overwrite: Overwrite = False,
) -> None:
    """Score a model on labelled images. Under torchrun the processes share the work."""
    from visgraft.core.world import noting_failure, setup
    from visgraft.inference.load import load

    world = setup(seed=0, device=device)
    with noting_failure():
        predictor = load(model, device=world.device, image_size=image_size, trust_code=trust_code)
        on_error = "skip" if skip_damaged else None
        metrics = predictor.evaluate(
            data,
            split=split,
            out=out,
            max_error=max_error,
            overwrite=overwrite,
            batch_size=batch_size,
            workers=workers,
            on_error=on_error,
            world=world,
            format=data_format,
            unlabelled=unlabelled or None,
        )
    if not world.is_main:
        return
    for name, rows in metrics.items():
        if isinstance(rows, dict) and not as_json:
            print(describe_table(name.removeprefix("per_").replace("_", " "), rows))
    print(json.dumps(metrics) if as_json else describe_metrics(metrics))
