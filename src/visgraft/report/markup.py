"""Builds HTML in which every plain string is escaped, so that a user's text can never become markup."""

from collections.abc import Iterable, Sequence
from html import escape

from visgraft.core.console import printable

_VOID_TAGS = ("img", "meta")
_ROWS_IN_SIGHT = 15


class Html(str):
    """Text that is markup already."""


def join(parts: Iterable[object]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(printable(str(part))) for part in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_` stands for class and `aria_label` for aria-label. An attribute that is None is left out."""
    pairs = ((key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items() if value is not None)
    opening = "<" + name + "".join(f' {key}="{join([value])}"' for key, value in pairs) + ">"
    return Html(opening if name in _VOID_TAGS else f"{opening}{join(children)}</{name}>")


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def fold(title: str, *children: object) -> Html:
    return tag("details", tag("summary", title), *children)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "figures") -> Html:
    """`kind` is "figures" for a name and then numbers, "pairs" for two names and then numbers, or "text"."""
    head = [tag("thead", tag("tr", *(tag("th", title) for title in header)))] if header else []
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", *head, body, class_=kind), class_="scroll")


def long_table(header: Sequence[str], rows: Sequence[Sequence[object]], kind: str = "figures") -> Html:
    """A table whose later rows are folded away. A browser's search still finds them."""
    if len(rows) <= _ROWS_IN_SIGHT + 5:
        return table(header, rows, kind)
    first, rest = rows[:_ROWS_IN_SIGHT], rows[_ROWS_IN_SIGHT:]
    return join([table(header, first, kind), fold(f"The other {len(rest):,}", table(header, rest, kind))])


def share(value: float) -> str:
    """Three decimals, or a dash for NaN."""
    return f"{value:.3f}" if value == value else "\N{EN DASH}"


def bar(value: float) -> Html:
    """A figure from 0 to 1 with a bar beside it."""
    return tag("span", share(value), class_="bar", style=f"--v:{value if value > 0 else 0:.2f}")
