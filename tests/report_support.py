"""Reads a report back as a browser would parse it."""

import base64
import io
from html.parser import HTMLParser
from pathlib import Path

from PIL import Image

from visgraft.report.markup import join, tag


class Page(HTMLParser):
    """`rows` and `text` are kept for each section, by its id."""

    def __init__(self, source):
        super().__init__()
        self.elements, self.rows, self.text = [], {}, {}
        self._section, self._in_cell = "", False
        self.feed(source.read_text(encoding="utf-8") if isinstance(source, Path) else source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "section":
            self._section = dict(attrs)["id"]
        elif tag == "tr":
            self.rows.setdefault(self._section, []).append([])
        elif tag in ("td", "th"):
            self.rows[self._section][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text[self._section] = self.text.get(self._section, "") + data
        if self._in_cell:
            self.rows[self._section][-1][-1] += data

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]

    def pictures(self):
        """Each image by its alternative text."""
        return {
            each["alt"]: Image.open(io.BytesIO(base64.b64decode(each["src"].partition(",")[2])))
            for each in self.all("img")
        }


def as_page(sections):
    """A task's sections alone, as the report holds them."""
    return join(tag("section", content, id=title.lower()) for title, content in sections.items())
