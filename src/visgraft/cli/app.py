"""The `visgraft` command. Each command imports the library inside its function, which keeps `--help` quick."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from visgraft import __version__
from visgraft.cli import data, evaluate, export, predict, train, weights
from visgraft.core.errors import VisgraftError

app = typer.Typer(
    help="Graft any pretrained vision weights onto any model, and fine-tune it on your images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(predict.predict)
app.command()(export.export)
app.add_typer(weights.app, name="weights")
app.add_typer(data.app, name="data")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"visgraft {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. A user's mistake ends with one message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # File names that are not valid text keep their bytes.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # torch maps large activations afresh at every step, and huge pages spare most of the faults that follow.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app(prog_name="visgraft")
    except VisgraftError as error:
        from visgraft.core.console import printable

        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
