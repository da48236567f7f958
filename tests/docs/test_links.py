import re
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from manual_support import PAGES, tokens


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = [title.content for token, title in pairwise(tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def relative_links(page):
    links = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    for link in map(urlsplit, filter(None, links)):
        if not link.scheme:
            yield (page.parent / link.path).resolve() if link.path else page, link.fragment


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in relative_links(PAGES[name])
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    linked = {target.name for target, _ in relative_links(PAGES["README.md"])}
    assert set(PAGES) - linked == {"README.md"}
