"""`visgraft compare`."""

from pathlib import Path
from typing import Annotated

import typer


def compare(runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")]) -> None:
    """Set runs side by side: their metrics, their time, and the settings in which they differ."""
    from visgraft.core.console import printable
    from visgraft.runs.comparison import comparison

    for line in comparison(runs):
        print(printable(line))
