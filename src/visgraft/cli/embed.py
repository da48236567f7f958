"""`visgraft embed`."""

from pathlib import Path
from typing import Annotated

import typer

from visgraft.cli.options import BatchSize, Device, Images, ImageSize, Overwrite, SkipDamaged, TrustCode, Workers


def embed(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A run folder, a model file, hf:org/name, or a backbone's timm name.")
    ],
    images: Images,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .npz file, with the arrays paths and features.")],
    image_size: ImageSize = None,
    batch_size: BatchSize = 32,
    workers: Workers = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    trust_code: TrustCode = False,
    overwrite: Overwrite = False,
) -> None:
    """Give each image a row of features, for search, clustering or a model of your own."""
    from visgraft.inference.embeddings import features_file
    from visgraft.inference.load import load

    features_file(out, overwrite)  # A refusal should not wait for the model.
    load(model, device=device, image_size=image_size, trust_code=trust_code).write_embeddings(
        images, out, batch_size=batch_size, workers=workers, on_error="skip" if skip_damaged else "raise",
        overwrite=overwrite,
    )  # fmt: skip
