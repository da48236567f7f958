"""The manual's commands, settings and YAML agree with the program, without running any training."""

import re
import shlex
from itertools import pairwise

import pytest
import typer
from manual_support import PAGES, blocks, tokens
from pydantic import BaseModel
from ruamel.yaml import YAML

from visgraft import augment, load_config
from visgraft.augment.declared import build_ops
from visgraft.cli.app import app
from visgraft.config.schema import Config
from visgraft.training.plan import _HARMLESS

# What follows the word visgraft, up to a comment, the next command, or the quote that closes an `sh -c`.
COMMAND = re.compile(r"""(?:^|&& |-m )visgraft ((?:'[^'\n]*'|"[^"\n]*"|[^#&|;>'"\n])*)""", re.MULTILINE)


def check_settings(source=None, overrides=()):
    config = load_config(source, overrides, Config)
    build_ops(config.augment or [], {"size": 224, "max_size": 373, "interpolation": "bilinear"})


def check_overrides(words):
    check_settings(overrides=[value for flag, value in pairwise(words) if flag == "--set" and value != "KEY=VALUE"])


def check_command(text, is_whole):
    """A whole command must parse. One that is only mentioned may lack arguments, or have placeholders."""
    command, words = typer.main.get_command(app), shlex.split(text)
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    flags = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
    assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, text
    check_overrides(words)
    if is_whole and "--help" not in words:
        command.make_context("visgraft", words)


def commands_of(page):
    for block in blocks(page, "sh", "bash", ""):
        yield from ((text, True) for text in COMMAND.findall(block.content.replace("\\\n", " ")))
    for token in tokens(page):
        if token.type == "code_inline":
            yield from ((text, False) for text in COMMAND.findall(token.content))


@pytest.mark.parametrize("name", PAGES)
def test_commands_and_settings_exist(name):
    for text, is_whole in commands_of(PAGES[name]):
        check_command(text, is_whole)
    for token in tokens(PAGES[name]):
        if token.type == "code_inline" and token.content.startswith("--") and "dotted.key" not in token.content:
            check_overrides(shlex.split(token.content))


def test_commands_are_found_in_every_form():
    assert ("train demo    ", True) in commands_of(PAGES["README.md"])
    assert sum(is_whole for _, is_whole in commands_of(PAGES["many-machines.md"])) == 3


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("fit photos", "fit"),
        ("train photos --epoch 3", "--epoch"),
        ("train photos --epochs many", "integer"),
        ("train photos --set optim.rate=1", "optim.rate"),
        ("train photos --set augment=[Flop]", "Flop"),
        ("evaluate runs/photos", "(?i)missing"),
    ],
)
def test_a_wrong_command_is_noticed(text, complaint):
    with pytest.raises(Exception, match=complaint):
        check_command(text, True)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page, "yaml")])
def test_yaml_loads(name, tmp_path):
    path = tmp_path / "example.yaml"
    for block in blocks(PAGES[name], "yaml"):
        path.write_text(block.content)
        (augment.Pipeline.load if "ops" in YAML().load(block.content) else check_settings)(path)


def settings_of(section, prefix=""):
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from settings_of(value, f"{name}.")
        else:
            yield prefix + name, value


def test_configuration_lists_every_setting_with_its_default():
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", PAGES["configuration.md"].read_text(), re.MULTILINE)
    listed = [(name, "*" in cell, default) for cell, default in rows for name in re.findall(r"`([\w.]+)`", cell)]
    defaults = dict(settings_of(Config()))
    assert sorted(name for name, _, _ in listed) == sorted(defaults)
    assert {name for name, is_marked, _ in listed if is_marked} == set(_HARMLESS)
    for name, _, default in listed:
        if default == "none":
            assert not defaults[name], name
        elif re.fullmatch(r"`[a-z]+`|[\d.]+", default):
            assert YAML().load(default.strip("`")) == defaults[name], name
