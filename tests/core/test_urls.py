import pickle
from pathlib import PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from visgraft.core.console import log
from visgraft.core.errors import DataError
from visgraft.core.urls import bare_url, hide_secrets, without_secrets


@pytest.mark.parametrize(
    ("url", "hidden"),
    [
        ("https://me:p@ss@host:8/a.pth?sig=x#y", "https://***@host:8/a.pth?***"),
        ("HTTP://token@[::1]:8/a.pth#y", "HTTP://***@[::1]:8/a.pth#***"),
        ("s3://bucket/a.pth?name=a b&sig=x", "s3://bucket/a.pth?***"),
        ("https://host?mail=me@home&sig=x", "https://host?***"),
        ("https://mirror/https://me:x@host/a.pth", "https://mirror/https://***@host/a.pth"),
        ("https://me:x/y@host/a.pth", "https://***"),
        ("https://host:8/net@2/a.pth", "https://host:8/net@2/a.pth"),
        ("hf:org/name@main", "hf:org/name@main"),
        ("photos/what?/#1@home.jpg", "photos/what?/#1@home.jpg"),
    ],
)
def test_only_the_secrets_are_hidden(url, hidden):
    assert without_secrets({"a": [url, 1]}) == {"a": [hidden, 1]} and without_secrets(hidden) == hidden
    assert hide_secrets(f"cannot read {url!r}: no such file.") == f"cannot read {hidden!r}: no such file."


secrets = st.text("SECRET:/?#@%&=+.-_'\"", max_size=8).map("S{}T".format)


@given(secrets, secrets, st.sampled_from("?#"), st.sampled_from([str, PurePosixPath, PureWindowsPath]))
def test_no_spelling_of_a_secret_gets_through(password, query, mark, kind):
    url = f"https://me:{password}@host/a.pth{mark}{query}"
    for shown in (bare_url(url), without_secrets(url), hide_secrets(f"no {kind(url)} here")):
        assert not set(shown) & set("SECRT")


def test_errors_and_notes_hide_them_wherever_they_come_from(caplog):
    error = pickle.loads(pickle.dumps(DataError("no https://host/a.zip?sig=x here")))
    log.warning("no %s here", "https://host/a.zip?sig=x")
    assert caplog.messages == [str(error)] == ["no https://host/a.zip?*** here"]
