import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save

from visgraft import WeightsError, read_weights

TENSORS = {"weight": torch.arange(5000.0)}
BODY = save(TENSORS)
SHA256 = hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        route = self.path.split("?")[0]
        body = {"/cut": BODY[:999], "/cut-unannounced": BODY[:999], "/login": b"<html>Sign in"}.get(route, BODY)
        self.send_response({"/missing": 404, "/moved": 302}.get(route, 200))
        self.send_header("Location", "/whole")
        if route in ("/whole", "/cut"):
            self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.url = 0, f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def cached(tmp_path):
    return [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_url_is_fetched_once(server):
    for checksum in (None, SHA256, f"sha256:{SHA256[:8].upper()}"):
        torch.testing.assert_close(read_weights(f"{server.url}/whole", checksum=checksum), TENSORS)
    assert server.requests == 1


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
