"""Writes docs/python.md and docs/command-line.md from the code: `python tests/reference_pages.py`.

Whatever those pages show is a promise to users, so `CONTENTS` names each Python member that they may rely on.
"""

import inspect
import pkgutil
import re
from dataclasses import dataclass, fields, is_dataclass
from fractions import Fraction
from functools import cache
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

import typer

import visgraft
from visgraft import augment
from visgraft.cli.app import app

DOCS = Path(__file__).parents[1] / "docs"


@dataclass
class Name:
    """A name in `visgraft`, and its methods and attributes. `summary` is for what has no docstring of its own."""

    path: str
    members: str = ""
    summary: str = ""

    @property
    def value(self):
        return attrgetter(self.path)(visgraft)

    @property
    def title(self):
        is_called = inspect.isroutine(self.value) or inspect.isclass(self.value)
        return self.path + (_signature(self.value) if is_called else "")


class Given(Name):
    """A class whose objects users get or catch, but never make."""

    @property
    def title(self):
        return self.path


@dataclass
class Returned(Given):
    """The same, with no public import path. It is found by its name, within `package` if several have it."""

    package: str = ""

    @property
    def value(self):
        found = {each for each in _classes() if each.__name__ == self.path}
        found = [each for each in found if each.__module__.startswith(f"visgraft.{self.package}")]
        assert len(found) == 1, f"{len(found)} classes are called {self.path}: {found}. Mend CONTENTS."
        return found[0]


_OPS = [f"augment.{name}" for name in augment.__all__ if name not in ("OPS", "Module", "Pipeline")]
# Each heading has the pages that explain it, and its names.
CONTENTS = {
    ("Training and predicting", "training evaluation review own-code notebooks configuration"): [
        Name("train"),
        Returned("Result", "folder metrics history", package="training"),
        Name("load"),
        Returned("Predictor", "module spec predict stream rows probabilities embed write write_embeddings evaluate"),
        Returned("Prediction", "path label confidence top"),
        Returned("Tags", "path labels probabilities", package="tasks"),
        Returned("Estimate", "path values"),
        Returned("Detections", "path width height boxes"),
        Returned("Box", "label confidence box"),
        Returned("Reviewed", "result novelty review"),
        Name("training.OPTIMIZERS", summary="The `Registry` of the names that `optim.name` takes."),
        Name("training.LOSSES", summary="The `Registry` of your own names for `optim.loss`."),
        Name("training.SCHEDULES", summary="The `Registry` of the names that `optim.schedule` takes."),
    ],
    ("Data", "data boxes tsv"): [
        Name("open_dataset"),
        Given("data.Dataset", "task classes labels notes pixel_rules __len__ __getitem__ annotation"),
        Name("data.PixelRules"),
        Name("Sample", "keep_boxes"),
        Returned("Annotation", "boxes box_labels crowd difficult areas size in_shares in_pixels"),
        Name("data.check_data"),
        Given("data.DataReport", "source classes splits sizes damaged duplicates notes errors"),
        Name("data.aspect_ratios"),
        Name("data.pack_dataset"),
        Name("data.TsvFile", "__len__ __getitem__ __enter__ decode head close"),
        Name("data.write_tsv"),
        Name("data.concat_tsv"),
        Name("data.remove_tsv"),
    ],
    ("Batches", "batches augmentation offload"): [
        Name("Loader", "dataset __len__ __iter__ epoch set_epoch state_dict load_state_dict"),
        Name("Sampler", "steps_per_epoch set_epoch"),
        Name("Batch", "__len__ __iter__ to pin_memory part"),
        Name("collate"),
        Name("pad_images"),
        Name("resize_masks"),
        Name("ground"),
        Name("offload"),
        Returned("Offloaded", "epoch"),
    ],
    ("Augmentation", "augmentation offload"): [
        Name("augment.Pipeline", "__call__ preset explain save load to_config from_config from_mindspore"),
        Name("augment.Module", "forward"),
        Name("augment.OPS", summary="The `Registry` of the names that a list of ops takes."),
    ],
    ("Ops", "augmentation"): list(map(Name, _OPS)),
    ("Models", "models"): [
        Name("build_model"),
        Name("models.graft_model"),
        Given("models.Graft", "module plan preprocessing name options classes"),
        Name("freeze"),
        Name("unfreeze"),
        Name("models.freeze_stages"),
        Name("models.list_stages"),
        Name("models.save_model"),
        Name("models.read_model"),
        Name("models.ModelSpec"),
        Name("models.Preprocessing"),
        Name("models.make_divisible"),
        Name("models.MODELS", summary="The `Registry` of your own models."),
    ],
    ("Weights", "weights weight-files"): [
        Name("read_weights"),
        Name("load_weights"),
        Name("match_weights"),
        Given("WeightPlan", "status entries initialised kept unused set_aside notes apply save load"),
        Returned("Entry", "target sources steps reason", package="weights"),
    ],
    ("Your own loop", "own-loop checkpoints"): [
        Name("setup"),
        Returned(
            "World", "rank size local_size is_main device seed precision autocast barrier any sum gather on_main close"
        ),
        Name("Run", "__enter__ save resume log due peek close"),
        Name("runs.StopRequest", "signal"),
        Name("runs.write_provenance"),
        Name("runs.fingerprint_tensors"),
        Name("runs.find_last_checkpoint"),
        Name("load_config"),
        Name("config.format_config"),
        Name("config.save_config"),
        Name("Registry", "__contains__ register build get names"),
    ],
    ("Errors", ""): [Given("VisgraftError"), Given("WeightsError")],
}

_PYTHON = """# Python reference

Programs can rely on what this page lists, and later releases keep it working. Anything else may change, including the
modules in which these names are defined. `help()` has more on each.

Names are in `visgraft`, so `data.TsvFile` is `visgraft.data.TsvFile`. A class that is shown without arguments comes
from a call; if it is in italics, it has no name to import. The arguments of `Sample`, `Batch`, `ModelSpec` and
`Preprocessing` are also their attributes.
"""
_COMMAND_LINE = """# Command-line reference

Scripts can rely on what this page lists, and later releases keep it working. `python -m visgraft` is the same command,
in the form that [torchrun](many-machines.md) starts. `visgraft --version` prints the version, and every command takes
`--help`. [Configuration](configuration.md) lists what `--set` takes.

Results go to standard output, and notes to standard error. A mistake in the input ends a command with one message and
the exit status 2.
"""
_SYNTAX = {
    "__len__": "`len()`",
    "__getitem__": "`[index]`",
    "__contains__": "`in`",
    "__enter__": "`with`",
    "__iter__": "`for`",
}


def python_page():
    parts = [_PYTHON]
    for (heading, pages), names in CONTENTS.items():
        links = ", ".join(f"[{_title_of(page)}]({page}.md)" for page in pages.split())
        parts += [f"## {heading}\n", f"Guides: {links}.\n" * bool(links), "".join(map(_entry, names))]
    return "\n".join(filter(None, parts))


def _title_of(page):
    return (DOCS / f"{page}.md").read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def _entry(name):
    owner, members = name.value, name.members.split()
    assert not (lost := [each for each in members if not _has(owner, each)]), f"{name.path} has no {lost}."
    methods = [each for each in members if each not in _SYNTAX and inspect.isroutine(getattr(owner, each, None))]
    title = f"*`{name.title}`*" if isinstance(name, Returned) else f"`{name.title}`"
    lines = [f"- {title}: {name.summary or _summary(owner)}"]
    if plain := [_SYNTAX.get(each, f"`.{each}`") for each in members if each not in methods]:
        lines.append(f"  - {', '.join(plain)}")
    for each in methods:
        method = getattr(owner, each)
        on_class = owner.__name__ if inspect.ismethod(method) else ""
        lines.append(f"  - `{on_class}.{each}{_signature(method)}`: {_summary(method)}")
    return "".join(f"{line}\n" for line in lines)


def _has(owner, member):
    if hasattr(owner, member) or any(member in inspect.get_annotations(each) for each in owner.__mro__):
        return True
    return bool(re.search(rf"self\.{member}\b[^=\n]* = ", inspect.getsource(owner)))


def _signature(function):
    """Names and defaults, without types."""
    factories = {each.name: each.default_factory for each in fields(function)} if is_dataclass(function) else {}
    if inspect.isclass(function):  # An op's `__new__` takes anything.
        function = (lambda: None) if function.__init__ is object.__init__ else function.__init__
    parameters = [
        each.replace(
            annotation=each.empty, default=factories[name]() if callable(factories.get(name)) else each.default
        )
        for name, each in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    text = str(inspect.Signature(parameters)).replace("'", '"')
    text = re.sub(r"\d\.\d{12,}", lambda long: str(Fraction(long[0]).limit_denominator(1000)), text)
    # A whole object as a default says less than its class's name.
    return re.sub(r"=([A-Z]\w+)\((?:[^()]|\([^()]*\))*\)", r"=\1()", text)


def _summary(value):
    """The docstring's first paragraph. A dataclass without one has its signature there."""
    assert value.__doc__ and not value.__doc__.startswith(f"{value.__name__}("), f"{value} needs a docstring."
    return " ".join(inspect.cleandoc(value.__doc__).partition("\n\n")[0].split())


@cache
def _classes():
    """Those of every module that needs no accelerator and no extra."""
    classes = set()
    for module in pkgutil.walk_packages(visgraft.__path__, "visgraft.", onerror=lambda _: None):
        if not module.name.endswith("__main__") and ".backends." not in module.name:
            classes |= {each for each in vars(import_module(module.name)).values() if inspect.isclass(each)}
    return classes


def command_line_page():
    return "\n".join([_COMMAND_LINE, *_sections(typer.main.get_command(app), [])])


def _sections(command, words):
    if hasattr(command, "commands"):
        for word, inner in command.commands.items():
            yield from _sections(inner, [*words, word])
        return
    usage, rows = ["visgraft", *words], ["| Argument | Meaning |", "|---|---|"]
    for each in command.params:
        assert each.help, f"{' '.join(usage)}: {each.name} needs a help text."
        form, notes = _form(each, get_type_hints(command.callback)[each.name]), [each.help]
        if each.required or each.param_type_name == "argument":
            usage.append(form if each.required else f"[{form}]")
        if each.default is not None and each.default is not False:
            notes.append(f"Default: {each.default}.")
        if each.multiple and "Repeatable" not in each.help:
            notes.append("Repeatable.")
        rows.append(f"| `{form}` | {' '.join(notes).replace('|', chr(92) + '|')} |")
    about = " ".join(command.help.split())
    yield f"## {' '.join(words)}\n\n`{' '.join(usage)}`\n\n{about}\n\n" + "".join(f"{row}\n" for row in rows)


def _form(parameter, hint):
    """Such as `FILES...`, `--json` or `--epochs N`."""
    name = parameter.name.upper()
    if parameter.param_type_name == "argument":
        return parameter.metavar or name + "..." * (get_origin(hint) is list)
    if hint is bool:
        return parameter.opts[0]
    kinds = get_args(hint) or [hint]
    usual = "N" if int in kinds else "PATH" if Path in kinds else name.rpartition("_")[2]
    return f"{parameter.opts[0]} {parameter.metavar or usual}"


PAGES = {"python.md": python_page, "command-line.md": command_line_page}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (DOCS / page).write_text(make(), encoding="utf-8")
