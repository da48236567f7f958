"""`visgraft predict`."""

from pathlib import Path
from typing import Annotated

import typer

from visgraft.cli.options import BatchSize, Device, ImageSize, Model, SkipDamaged, TrustCode, Workers
from visgraft.core.errors import ConfigError


def predict(
    model: Model,
    images: Annotated[list[str], typer.Argument(metavar="IMAGES...", help="Image files, or folders of them.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .csv or .json file. Default: CSV on standard output.")
    ] = None,
    top_k: Annotated[int, typer.Option(metavar="K", help="How many labels to give for each image.")] = 1,
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="A detector's least confidence for a box. Default: 0.5.")
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save each image there with a detector's boxes drawn.")
    ] = None,
    image_size: ImageSize = None,
    batch_size: BatchSize = 32,
    workers: Workers = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    trust_code: TrustCode = False,
) -> None:
    """Label images, or find the objects in them."""
    from visgraft.inference.output import check_target, with_pictures, write_detections, write_predictions
    from visgraft.inference.predictor import load

    check_target(out)
    predictor = load(model, device=device, image_size=image_size, trust_code=trust_code)
    on_error = "skip" if skip_damaged else "raise"
    results = predictor.stream(
        images, top_k=top_k, threshold=threshold, batch_size=batch_size, workers=workers, on_error=on_error
    )
    if predictor.spec.task == "detect":
        write_detections(results if draw is None else with_pictures(results, draw), out)
    elif draw is not None:
        raise ConfigError("--draw is for detectors, and this model is a classifier. Leave it out.")
    else:
        write_predictions(results, out, min(top_k, len(predictor.spec.classes)))
