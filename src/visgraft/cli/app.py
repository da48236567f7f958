"""The `visgraft` command. Each command imports the library inside its function, which keeps `--help` quick."""

import atexit
import gc
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from visgraft import __version__
from visgraft.cli import compare, data, embed, evaluate, export, predict, train, weights
from visgraft.cli.failure import one_message
from visgraft.core.device_faults import naming_device_faults
from visgraft.core.stdout import printing_results
from visgraft.core.urls import hide_secrets

# New objects, then collections of those, then collections of the ones that survived.
_COLLECT_AFTER = 5000, 10, 100


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> object:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # The parser's errors quote arguments. Their base class differs between versions of typer.
            if isinstance(message := getattr(error, "message", None), str) and hasattr(error, "format_message"):
                error.message = hide_secrets(message)  # type: ignore[attr-defined]
            raise


app = typer.Typer(
    cls=_Commands,
    help="Graft any pretrained vision weights onto any model, and fine-tune it on your images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(predict.predict)
app.command()(embed.embed)
app.command()(compare.compare)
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
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # torch maps large activations afresh at every step, and huge pages spare most of the faults that follow.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # The libraries make a million objects that last to the end. Searching them for cycles, again and again during the
    # imports and once more at the exit, took a quarter of a short run.
    gc.set_threshold(*_COLLECT_AFTER)
    atexit.register(gc.freeze)
    with one_message(), printing_results(), naming_device_faults():
        app(prog_name="visgraft")
