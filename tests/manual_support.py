"""The manual's pages, taken apart for the tests in docs/."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def tokens(page):
    """The page's blocks and inline parts, in order."""
    for token in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        yield token
        yield from token.children or ()


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def documented_prepare():
    """The function that the manual gives to programs that have no visgraft."""
    manual = PAGES["export.md"].read_text(encoding="utf-8")
    code = next(part for part in manual.split("```python\n") if "def prepare" in part).partition("```")[0]
    exec(code, names := {})
    return names["prepare"]
