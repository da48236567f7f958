"""The options by which `visgraft data check`, `audit` and `pack` open a dataset."""

from typing import Annotated, Any

from typer import Option

Task = Annotated[
    str | None,
    Option(metavar="T", help="classify, multilabel, regress, detect or segment. Default: told from the data."),
]
PathColumn = Annotated[str | None, Option(help="A label table's column of paths.")]
LabelColumn = Annotated[list[str] | None, Option(help="A label table's column of targets. Give several as a,b.")]
SplitColumn = Annotated[str | None, Option(help="A label table's column of splits, or NAME:0=train,1=val,2=test.")]
GroupColumn = Annotated[str | None, Option(help="A column whose equal values stay on one side of a split, or none.")]


def column_options(
    path: str | None,
    labels: list[str] | None,
    split: str | None,
    data_format: str | None,
    unlabelled: list[str] | None = None,
) -> dict[str, Any]:
    """The keyword arguments for `open_dataset`."""
    label = labels[0] if labels and len(labels) == 1 else labels or None
    columns = {"path_column": path, "label_column": label, "split_column": split}
    return {"format": data_format, **columns, "unlabelled": unlabelled or None}
