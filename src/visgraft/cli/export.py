"""`visgraft export`."""

from pathlib import Path
from typing import Annotated

import typer

from visgraft.cli.options import Model, Overwrite, TrustCode


def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="PATH", help="The .onnx file, or the folder for another format.")],
    export_format: Annotated[
        str, typer.Option("--format", metavar="NAME", help="onnx, or a folder for timm or transformers.")
    ] = "onnx",
    precision: Annotated[
        str, typer.Option(metavar="NAME", help="fp32, or fp16 or int8 for a smaller ONNX file.")
    ] = "fp32",
    data: Annotated[
        str | None,
        typer.Option("--data", metavar="DATA", help="Labelled images to measure the file on. Default: the run's own."),
    ] = None,
    trust_code: TrustCode = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a model for other programs, checked against the library that will open it."""
    from visgraft.core.checks import one_of
    from visgraft.core.console import printable
    from visgraft.core.errors import ConfigError
    from visgraft.inference.export import export_onnx
    from visgraft.inference.export_folder import LIBRARIES, export_folder

    if (library := one_of("--format", export_format.lower(), ("onnx", *LIBRARIES))) == "onnx":
        words = str(export_onnx(model, out, precision=precision, data=data, trust_code=trust_code, overwrite=overwrite))
    elif precision.lower() != "fp32" or data is not None:
        raise ConfigError(f"--precision and --data are for ONNX files. Leave them out with --format {library}.")
    else:
        difference = export_folder(model, out, library, trust_code=trust_code, overwrite=overwrite)
        words = f"{library} opens it, and agrees within {difference:.1e} of the outputs' size"
    print(printable(f"{out}: {words}"))
