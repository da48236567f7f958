"""Keeps a URL's login, query and fragment, any of which may be a key, out of files and messages."""

import re
from collections.abc import Mapping
from typing import TypeVar, cast

HIDDEN = "***"

Value = TypeVar("Value")

# A URL that was taken for a path has lost a slash, or has a backslash.
_START = r"(?:://|(?<=http):[/\\]|(?<=https):[/\\])"
_TO_THE_END = re.compile(rf"{_START}.*", re.IGNORECASE | re.DOTALL)
# A query that was pasted with its spaces goes on for as long as the words look like a part of one.
_IN_TEXT = re.compile(rf"{_START}\S*(?: (?=[^\s&=]*[&=])\S+)*", re.IGNORECASE)
_LOGIN = re.compile(rf"({_START})[^/]*@", re.IGNORECASE)
_HOST = re.compile(r"(\[[^\]]*\]|[^:@]*)(:\d+)?")


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.strip().lower().startswith(("http://", "https://"))


def hide_secrets(text: str) -> str:
    """A message with `***` for the secrets of the URLs in it."""

    def hide(found: re.Match[str]) -> str:
        url = found[0].rstrip(".,:;'\")]}")
        return _hidden(url) + found[0][len(url) :]

    return _IN_TEXT.sub(hide, text)


def without_secrets(value: Value) -> Value:
    """A setting, or a tree of them, with `***` for secrets. A URL is taken to reach to the end of its text."""
    if isinstance(value, Mapping):
        return cast(Value, {without_secrets(key): without_secrets(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(Value, (list if isinstance(value, list) else tuple)(map(without_secrets, value)))
    return cast(Value, _TO_THE_END.sub(lambda found: _hidden(found[0]), value)) if isinstance(value, str) else value


def bare_url(url: str) -> str:
    """The URL as a name, with no trace of its secrets."""
    return re.split(r"[?#]", without_secrets(url))[0].replace(f"{HIDDEN}@", "")


def has_hidden_parts(url: str) -> bool:
    """Whether this is what `without_secrets` left of a URL."""
    return url.endswith((f"?{HIDDEN}", f"#{HIDDEN}", f"/{HIDDEN}")) or f"/{HIDDEN}@" in url


def _hidden(url: str) -> str:
    """`url` begins at its colon."""
    start = 3 if url.startswith("://") else 2
    host = re.split(r"[/?#]", url[start:], maxsplit=1)[0]
    # A password with an unescaped / ? or # ends the host early, and then no one can tell where it ends itself.
    if not _HOST.fullmatch(host) and "@" in url[start + len(host) :]:
        return url[:start] + HIDDEN
    address, *query = re.split(r"([?#])", url, maxsplit=1)
    # A mirror's URL may have another URL as its path.
    address = re.sub(r"^(:[/\\]/?)[^/]*@", rf"\1{HIDDEN}@", _LOGIN.sub(rf"\1{HIDDEN}@", address))
    return address + (query[0] + HIDDEN if query and query[1] else "".join(query))
