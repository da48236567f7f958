"""The reference pages are the contract: they match the code, and hold all that the rest of the manual shows."""

import inspect
import re
from operator import attrgetter

import manual_support
import pytest
from reference_pages import CONTENTS, DOCS, PAGES, Returned

import visgraft

NAMES = [name for names in CONTENTS.values() for name in names]
GUIDES = "\n".join(page.read_text(encoding="utf-8") for name, page in manual_support.PAGES.items() if name not in PAGES)


@pytest.mark.parametrize("name", PAGES)
def test_the_page_is_what_the_code_gives(name):
    assert (DOCS / name).read_text(encoding="utf-8") == PAGES[name](), (
        "Run `python tests/reference_pages.py`, and read the diff. What goes or moves there breaks users' programs."
    )


def exported():
    for name in visgraft.__all__:
        value = getattr(visgraft, name)
        yield from (f"{name}.{inner}" for inner in value.__all__) if inspect.ismodule(value) else [name]


def test_it_lists_what_is_exported():
    importable = [name for name in NAMES if not isinstance(name, Returned)]
    assert {name.path for name in importable} <= set(exported())
    assert [path for path in exported() if attrgetter(path)(visgraft) not in [name.value for name in importable]] == []


def test_the_guides_explain_each_exported_name():
    assert [name for name in exported() if not re.search(rf"\b{name.rpartition('.')[2]}\b", GUIDES)] == []


def test_it_has_each_name_that_the_guides_show():
    paths = set(re.findall(r"(?<![\w./-])visgraft\.(\w[\w.]*\w)", GUIDES))
    paths |= {f"augment.{path}" for path in re.findall(r"\bA\.(\w[\w.]*\w)", GUIDES)}
    for package, names in re.findall(r"^from visgraft\.([\w.]+) import (.+)", GUIDES, re.MULTILINE):
        paths |= {f"{package}.{name}" for name in names.split(", ")}
    listed = {name.path for name in NAMES}
    unlisted = {path for path in paths if not listed & {path, path.rpartition(".")[0]}}
    assert len(paths) > 30 and unlisted <= set(visgraft.__all__)


def test_it_has_each_method_that_the_guides_call():
    called = set(re.findall(r"[.`]([a-z]\w*)\(", GUIDES))
    missing = [
        f"{name.path}.{member}"
        for name in NAMES
        if inspect.isclass(name.value)
        for member in called - set(name.members.split())
        if getattr(getattr(name.value, member, None), "__module__", "").startswith("visgraft.")
    ]
    assert missing == []
