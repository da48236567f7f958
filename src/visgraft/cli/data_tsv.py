"""`visgraft data pack`, `index`, `concat` and `remove`."""

from pathlib import Path
from typing import Annotated

import typer

from visgraft.cli.data_options import LabelColumn, PathColumn, SplitColumn, Task, column_options
from visgraft.cli.options import FormatName, Overwrite, Unlabelled
from visgraft.core.figures import counted


def pack(
    data: Annotated[Path, typer.Argument(help="Any dataset: a folder, a table, TSV, COCO, VOC or YOLO.")],
    out: Annotated[Path, typer.Option(help="The folder to write. An earlier pack in it is replaced.")],
    shards: Annotated[int, typer.Option(help="Spread each split over this many files.")] = 1,
    max_side: Annotated[int | None, typer.Option(help="Shrink images whose longer side is above this.")] = None,
    quality: Annotated[int, typer.Option(help="The JPEG quality of the images that are shrunk.")] = 90,
    task: Task = None,
    data_format: FormatName = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    split_column: SplitColumn = None,
    unlabelled: Unlabelled = None,
    overwrite: Overwrite = False,
) -> None:
    """Pack a dataset into TSV files with line indexes."""
    from visgraft.data.pack.write import pack_dataset

    columns = column_options(path_column, label_column, split_column, data_format, unlabelled)
    written = pack_dataset(
        data, out, shards=shards, max_side=max_side, quality=quality, task=task, overwrite=overwrite, **columns
    )
    for description, count in written.items():
        print(f"{description}: {counted(count, 'sample')}")


def index(file: Annotated[Path, typer.Argument(help="A TSV file.")]) -> None:
    """Read a TSV file through and write its .lineidx and .lineidx.8b."""
    from visgraft.data.formats.tsv.write import index_tsv

    print(f"{file}: {counted(index_tsv(file), 'row')}")


def concat(
    files: Annotated[list[Path], typer.Argument(help="TSV files, in order.")],
    out: Annotated[Path, typer.Option(help="The TSV file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Join TSV files into one, with its line indexes."""
    from visgraft.data.formats.tsv.write import concat_tsv

    print(f"{out}: {counted(concat_tsv(files, out, overwrite=overwrite), 'row')}")


def remove(files: Annotated[list[Path], typer.Argument(help="TSV files.")]) -> None:
    """Delete TSV files together with their line indexes."""
    from visgraft.data.formats.tsv.write import remove_tsv

    remove_tsv(*files)
    for file in files:
        print(f"removed {file}")
