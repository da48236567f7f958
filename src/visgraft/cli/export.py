"""`visgraft export`."""

from pathlib import Path
from typing import Annotated

import typer

from visgraft.cli.options import Model, Overwrite, TrustCode


def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .onnx file to write.")],
    trust_code: TrustCode = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a model as one ONNX file, checked against onnxruntime."""
    from visgraft.core.console import printable
    from visgraft.inference.export import export_onnx

    exported = export_onnx(model, out, trust_code=trust_code, overwrite=overwrite)
    print(printable(f"{out}: {exported}"))
