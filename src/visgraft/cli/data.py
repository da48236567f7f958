"""`visgraft data`."""

import json
from typing import Annotated

import typer

from visgraft.cli import data_audit, data_preview, data_tsv
from visgraft.cli.data_options import GroupColumn, LabelColumn, PathColumn, SplitColumn, Task, column_options
from visgraft.cli.options import FormatName, Unlabelled
from visgraft.core.errors import DataError

app = typer.Typer(help="Check, audit and preview datasets, and pack them into TSV files.", no_args_is_help=True)


@app.command()
def check(
    data: Annotated[str, typer.Argument(help="Any data that `train` takes.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")] = False,
    workers: Annotated[int | None, typer.Option(min=0, help="Threads that decode. Default: one a core.")] = None,
    task: Task = None,
    data_format: FormatName = None,
    val: Annotated[str | None, typer.Option(metavar="DATA", help="Validation data, as for `train`.")] = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    split_column: SplitColumn = None,
    group_column: GroupColumn = None,
    unlabelled: Unlabelled = None,
) -> None:
    """Count a dataset's classes, and find damaged files, duplicates and bad boxes.

    The exit status is 2 if something was found that would stop training, or evaluation on the test split.
    """
    from visgraft.data.check import check_data
    from visgraft.data.check_text import report_text

    options = column_options(path_column, label_column, split_column, data_format, unlabelled)
    report = check_data(data, workers=workers, task=task, val=val, group_column=group_column, **options)
    print(json.dumps(report.to_json(), indent=2) if as_json else report_text(report))
    if report.errors:
        raise DataError(" ".join(report.errors))


for command in (
    data_audit.audit,
    data_preview.preview,
    data_tsv.pack,
    data_tsv.index,
    data_tsv.concat,
    data_tsv.remove,
):
    app.command()(command)
