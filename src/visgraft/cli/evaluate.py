"""`visgraft evaluate`."""

import json
from typing import Annotated

import typer

from visgraft.cli.options import BatchSize, Device, Model, SkipDamaged, TrustCode, Workers, describe_metrics


def evaluate(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Labelled images, in any form that train takes.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="train, val or test. Default: val if there is one, else all.")
    ] = None,
    batch_size: BatchSize = 32,
    workers: Workers = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    trust_code: TrustCode = False,
) -> None:
    """Score a model on labelled images."""
    from visgraft.inference.predictor import load

    metrics = load(model, device=device, trust_code=trust_code).evaluate(
        data, split=split, batch_size=batch_size, workers=workers, on_error="skip" if skip_damaged else None
    )
    print(json.dumps(metrics) if as_json else describe_metrics(metrics))
