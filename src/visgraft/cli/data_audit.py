"""`visgraft data audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from visgraft.cli.data_options import LabelColumn, PathColumn, SplitColumn, column_options
from visgraft.cli.options import FormatName, ImageSize, Overwrite, SkipDamaged, TaskName, TrustCode, Workers
from visgraft.core.figures import counted


def audit(
    data: Annotated[str, typer.Argument(metavar="DATA", help="Images with classes, tags or values.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .csv file. FILE.html gets pictures.")] = Path("suspects.csv"),
    task: TaskName = None,
    data_format: FormatName = None,
    val: Annotated[str | None, Option(metavar="DATA", help="Validation data, to audit with DATA.")] = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    split_column: SplitColumn = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The backbone. Default: as for `train`.")] = None,
    weights: Annotated[str | None, Option(metavar="SOURCE", help="A file, URL or hf:org/name.")] = None,
    image_size: ImageSize = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Training settings, for the data and model.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Images a batch.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default: the config's, or 0.")] = None,
    workers: Workers = None,
    device: Annotated[str | None, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as precision=fp32.")
    ] = None,
    skip_damaged: SkipDamaged = False,
    trust_code: TrustCode = False,
    overwrite: Overwrite = False,
) -> None:
    """List every labelled image, the likeliest wrong label first, with a page of pictures."""
    from visgraft.config.request import gather_request
    from visgraft.core.console import printable
    from visgraft.core.world import current_world
    from visgraft.training.audit import write_audit

    columns = column_options(path_column, label_column, split_column, data_format)
    arguments = {f"data.{name}": value for name, value in columns.items()} | {
        "task": task, "model.name": model, "model.weights": weights, "image_size": image_size, "seed": seed,
        "batch_size": batch_size, "workers": workers, "device": device,
        "data.on_error": "skip" if skip_damaged else None,
    }  # fmt: skip
    request = gather_request(config, arguments, overrides or ())
    val = val or request.settings.data.val
    rows, page = write_audit(data, val, request, out, trust_code=trust_code, overwrite=overwrite)
    if current_world().is_main:
        print(printable(f"{out}: {counted(rows, 'image')}, the likeliest wrong label first. Pictures: {page}"))
