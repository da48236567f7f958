"""`visgraft data preview`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from visgraft.cli.options import FormatName, ImageSize, Overwrite, TaskName
from visgraft.core.figures import counted


def preview(
    data: Annotated[str | None, typer.Argument(metavar="DATA", help="Any data that `train` takes.")] = None,
    task: TaskName = None,
    data_format: FormatName = None,
    out: Annotated[Path, Option(metavar="FILE", help="The picture: .png, .jpg or .webp.")] = Path("preview.png"),
    config: Annotated[Path | None, Option(metavar="FILE", help="Training settings, with their `augment`.")] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="An augmentation preset, such as randaugment, detr or evaluation.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The classifier whose input to show.")] = None,
    image_size: ImageSize = None,
    count: Annotated[int, Option(metavar="N", min=1, max=256, help="How many images.")] = 16,
    seed: Annotated[int | None, Option(metavar="N", help="Default: the config's, or 0.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as augment=[flip].")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw a grid of training images as the model will see them, with their classes and boxes."""
    from visgraft.config.request import gather_request
    from visgraft.training.preview import write_preview

    arguments = {
        "data.path": data, "model.name": model, "image_size": image_size, "seed": seed, "task": task,
        "augment": None if preset is None else [preset.lower()], "data.format": data_format,
    }  # fmt: skip
    shown = write_preview(gather_request(config, arguments, overrides or ()), out, count, overwrite=overwrite)
    print(f"{out}: {counted(shown, 'image')}")
