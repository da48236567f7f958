import hashlib
import os
import time
import traceback
from base64 import b64encode
from email.utils import formatdate

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save
from server_support import Answer, serving

from visgraft import WeightsError, read_weights

TENSORS = {"weight": torch.arange(5000.0)}
BODY = save(TENSORS)
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path))
    with serving(monkeypatch) as running:
        running.routes |= {
            "/whole": [Answer(BODY)],
            "/moved": [Answer(status=302, headers={"Location": "/whole"})],
            "/cut": [Answer(BODY[:999], headers={"Content-Length": len(BODY)})],
            "/cut-unannounced": [Answer(BODY[:999], headers={"Content-Length": None})],
            "/login": [Answer(b"<html>Sign in")],
        }
        yield running


def cached(tmp_path):
    return [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_url_is_fetched_once(server):
    for checksum in (None, SHA256, f"sha256:{SHA256[:8].upper()}"):
        torch.testing.assert_close(read_weights(f"{server.url}/whole", checksum=checksum), TENSORS)
    assert len(server.requests) == 1


def test_a_signed_link_works_with_the_hub_offline_and_its_key_is_not_shown(server, monkeypatch, caplog, capfd):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with caplog.at_level("DEBUG"):
        torch.testing.assert_close(read_weights(f"{server.url}/whole?key=secret"), TENSORS)
    assert "secret" not in caplog.text + "".join(capfd.readouterr())


def test_a_redirect_is_followed(server):
    torch.testing.assert_close(read_weights(f"{server.url}/moved"), TENSORS)


def test_a_cached_copy_that_fails_the_checksum_is_fetched_again(server, tmp_path):
    read_weights(f"{server.url}/whole")
    cached(tmp_path)[0].write_bytes(BODY[:-1] + b"!")
    torch.testing.assert_close(read_weights(f"{server.url}/whole", checksum=SHA256), TENSORS)


@pytest.mark.parametrize(
    ("route", "checksum", "cause"),
    [
        ("cut", None, "broke off after 999"),
        ("cut-unannounced", None, "cut short"),
        ("login", None, "web page"),
        ("missing", None, "404"),
        ("whole", "0" * 64, SHA256),
        ("whole", "md5:12", "not a SHA-256"),
    ],
)
def test_a_failed_download_leaves_nothing_in_the_cache(server, tmp_path, route, checksum, cause):
    with pytest.raises(WeightsError, match=cause) as raised:
        read_weights(f"{server.url}/{route}?key=secret", checksum=checksum)
    assert "secret" not in str(raised.value)
    assert cached(tmp_path) == []


def basic(login):
    return f"Basic {b64encode(login.encode()).decode()}"


@pytest.mark.parametrize(
    ("typed", "meant"), [("me:secret", "me:secret"), ("me:s@c%2Fr%C3%A9t", "me:s@c/rét"), ("secret", "secret:")]
)
def test_a_login_goes_to_its_own_host_alone(server, monkeypatch, tmp_path, typed, meant):
    with serving(monkeypatch) as other:
        other.routes["/whole"] = [Answer(BODY)]
        server.routes["/whole"] = [Answer(status=302, headers={"Location": f"{other.url}/whole"})]
        url = server.url.replace("//", f"//{typed}@")
        torch.testing.assert_close(read_weights(f"{url}/moved?sig=secret#secret"), TENSORS)
    sent = [(path, headers["Authorization"], headers["Host"]) for path, headers in server.requests]
    assert sent == [(path, basic(meant), server.url[7:]) for path in ("/moved?sig=secret", "/whole")]
    assert [headers["Authorization"] for _, headers in other.requests] == [None]
    assert "secret" not in str(cached(tmp_path))


def test_a_proxy_gets_the_login_as_a_header_and_not_in_the_url(server, monkeypatch):
    with serving(monkeypatch) as proxy:
        proxy.routes["/whole"] = [Answer(BODY)]
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        read_weights(server.url.replace("//", "//me:secret@") + "/whole")
    ((path, headers),) = proxy.requests
    assert (path, headers["Authorization"]) == (f"{server.url}/whole", basic("me:secret"))


def test_a_url_that_was_pasted_with_spaces_and_accents_is_escaped(server):
    server.routes["/caf%C3%A9%20net"] = [Answer(BODY)]
    read_weights(f" {server.url}/café net?name=a b&sig=x%2B\n")
    assert server.requests[0][0] == "/caf%C3%A9%20net?name=a%20b&sig=x%2B"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://me:secret@{}/missing?a=b secret", "404"),
        ("http://me:secret@{}/expired?sig=secret", "403.*expired"),
        ("http://me:secret/secret@{}/whole", "%2F"),
        ("http://me:secret#secret@{}/whole", "%23"),
        ("http://me:secret@{}x/whole?secret", "no valid URL"),
        ("http://{}/astray", "no valid URL"),
        ("http://{}/whole?***", "whole URL"),
        ("http://***@{}/whole", "whole URL"),
    ],
)
def test_not_even_a_traceback_shows_a_secret(server, url, cause):
    server.routes["/expired"] = [Answer(status=403)]
    server.routes["/astray"] = [Answer(status=302, headers={"Location": f"{server.url}x/?secret"})]
    with pytest.raises(WeightsError, match=cause) as raised:
        read_weights(url.format(server.url[7:]))
    assert "secret" not in "".join(traceback.format_exception(raised.value, limit=0))
    assert server.waits == [] and len(server.requests) <= 1


def test_links_that_differ_in_their_query_are_other_files(server):
    server.routes["/whole"] = [Answer(BODY), Answer(save({"other": torch.ones(1)}))]
    assert [list(read_weights(f"{server.url}/whole?id={number}")) for number in (1, 2)] == [["weight"], ["other"]]


def test_a_busy_server_is_tried_again_after_growing_waits(server, caplog):
    cut = Answer(BODY[:999], headers={"Content-Length": len(BODY)})
    server.routes["/whole"] = [Answer(status=503), Answer(status=429, headers={"Retry-After": 7}), cut, Answer(BODY)]
    torch.testing.assert_close(read_weights(f"{server.url}/whole?sig=secret"), TENSORS)
    assert server.waits == [1, 7, 4] and "again in 7 s" in caplog.text and "secret" not in caplog.text


def test_retry_after_may_be_a_date_or_nonsense(server):
    asked = (formatdate(time.time() + 50, usegmt=True), "soon", "inf")
    server.routes["/whole"] = [*(Answer(status=503, headers={"Retry-After": each}) for each in asked), Answer(BODY)]
    read_weights(f"{server.url}/whole")
    assert 10 < server.waits[0] <= 50 and server.waits[1:] == [2, 4]


@pytest.mark.parametrize(("wait", "tries", "advice"), [(None, 4, "again later"), (3600, 1, "again in 3600 s")])
def test_the_tries_come_to_an_end(server, wait, tries, advice):
    server.routes["/whole"] = [Answer(status=503, headers={"Retry-After": wait})]
    with pytest.raises(WeightsError, match=f"503.*{advice}"):
        read_weights(f"{server.url}/whole")
    assert len(server.requests) == tries


def test_the_draft_of_a_killed_download_goes_once_it_is_old(server, tmp_path):
    (tmp_path / "weights").mkdir()
    old, running = (tmp_path / "weights" / f".{name}.0badf00d.partial" for name in "ab")
    old.touch(), running.touch(), os.utime(old, (0, 0))
    read_weights(f"{server.url}/whole")
    assert (old.exists(), running.exists()) == (False, True)
