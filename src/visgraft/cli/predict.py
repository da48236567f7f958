"""`visgraft predict`."""

from pathlib import Path
from typing import Annotated

import typer

from visgraft.cli.options import BatchSize, Device, Model, SkipDamaged, TrustCode, Workers


def predict(
    model: Model,
    images: Annotated[list[str], typer.Argument(metavar="IMAGES...", help="Image files, or folders of them.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .csv or .json file. Default: CSV on standard output.")
    ] = None,
    top_k: Annotated[int, typer.Option(metavar="K", help="How many labels to give for each image.")] = 1,
    batch_size: BatchSize = 32,
    workers: Workers = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    trust_code: TrustCode = False,
) -> None:
    """Label images with a model."""
    from visgraft.inference.output import check_target, write_predictions
    from visgraft.inference.predictor import load

    check_target(out)
    predictor = load(model, device=device, trust_code=trust_code)
    predictions = predictor.stream(
        images, top_k=top_k, batch_size=batch_size, workers=workers, on_error="skip" if skip_damaged else "raise"
    )
    write_predictions(predictions, out, min(top_k, len(predictor.spec.classes)))
