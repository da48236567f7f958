import ast
import inspect
import re
from pathlib import Path

import typer
from manual_support import PAGES

import visgraft
from visgraft.cli.app import app
from visgraft.config.schema import Config
from visgraft.training.continuing import _places

MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES.values())


def test_every_public_name_loads_and_is_known_to_type_checkers():
    stub = ast.parse(Path(visgraft.__file__).with_suffix(".pyi").read_text())
    declared = {name.name: node.module for node in stub.body if isinstance(node, ast.ImportFrom) for name in node.names}
    assert declared.keys() == set(visgraft.__all__)
    for name, module in declared.items():
        value = getattr(visgraft, name)
        assert getattr(value, "__module__", "visgraft") == module


def public_objects():
    for name in visgraft.__all__:
        value = getattr(visgraft, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
        else:
            yield name, value


def calls():
    """The parameters of each public function, class and method. Those that can go by position come before a "*"."""
    for name, value in public_objects():
        functions = {name: value}
        if inspect.isclass(value):
            members = inspect.getmembers(value, lambda each: inspect.isfunction(each) or inspect.ismethod(each))
            functions |= {f"{name}.{key}": each for key, each in members if is_promised(value, key, each)}
        for key, function in functions.items():
            if inspect.isroutine(function) or (inspect.isclass(function) and not issubclass(function, Exception)):
                parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
                named = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
                yield key, [*(each.name for each in parameters if each.name not in named), "*", *named]
            else:
                yield key, ["*"]


def is_promised(owner, name, method):
    """Only the methods that the manual names are public."""
    is_documented = not name.startswith("_") and re.search(rf"[.`]{name}\(", MANUAL)
    return is_documented and method.__module__.startswith("visgraft.") and ".ops." not in owner.__module__


def commands(command, name):
    flags = [flag for parameter in command.params for flag in parameter.opts]
    yield name, [*(flag for flag in flags if flag[0] != "-"), "*", *(flag for flag in flags if flag[0] == "-")]
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def interface():
    settings = {"settings": ["*", *_places(Config())]}
    return dict(calls()) | dict(commands(typer.main.get_command(app), "visgraft")) | settings


def test_the_manual_names_everything_that_is_public():
    names = [name.rpartition(".")[2] for name, _ in public_objects()]
    assert [name for name in names if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_the_interface_is_the_promised_one():
    """A line of the file may gain parameters, at the end of either part. It must never lose or reorder any."""
    lines = (Path(__file__).parent / "fixtures" / "interface.txt").read_text().splitlines()
    assert interface() == {name: words.split() for name, words in (line.split(": ") for line in lines)}
