"""`visgraft predict`."""

from pathlib import Path
from typing import Annotated

import typer

from visgraft.cli.options import (
    BatchSize,
    Device,
    Images,
    ImageSize,
    MaxError,
    Model,
    Overwrite,
    SkipDamaged,
    TrustCode,
    Workers,
)


def predict(
    model: Model,
    images: Images,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="A .csv or .json file, or a folder for masks. Default: CSV on standard output."
        ),
    ] = None,
    top_k: Annotated[int, typer.Option(metavar="K", help="How many labels to give for each image.")] = 1,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="X", help="The least confidence for a box or a tag. Default: the model's own."),
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save each image there with its boxes or its mask drawn.")
    ] = None,
    review: Annotated[
        bool, typer.Option("--review", help="Mark what is unsure, or unlike the training images.")
    ] = False,
    max_error: MaxError = None,
    explain: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save a picture there of where the model looked in each image.")
    ] = None,
    image_size: ImageSize = None,
    batch_size: BatchSize = 32,
    workers: Workers = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    trust_code: TrustCode = False,
    overwrite: Overwrite = False,
) -> None:
    """Give each image its label, tags, values, boxes or mask. The same command again continues an --out."""
    from visgraft.inference.load import load
    from visgraft.inference.output import is_table, predictions_file

    if out and is_table(out):
        predictions_file(out, overwrite)  # A refusal should not wait for the model.
    load(model, device=device, image_size=image_size, trust_code=trust_code).write(
        images, out, draw=draw, explain=explain, top_k=top_k, threshold=threshold, review=review, max_error=max_error,
        batch_size=batch_size, workers=workers, on_error="skip" if skip_damaged else "raise", overwrite=overwrite,
    )  # fmt: skip
