"""The `visgraft` command. Each command imports the library inside its function, which keeps `--help` quick."""

import sys

import typer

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


def main() -> None:
    """Run the command line. A user's mistake ends with one message and exit status 2."""
    try:
        app(prog_name="visgraft")
    except VisgraftError as error:
        from visgraft.core.console import printable

        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
