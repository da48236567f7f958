"""The Hub's real client, against a local server that answers as the Hub does."""

import hashlib
import json
from functools import partial
from urllib.parse import quote

import huggingface_hub as hub
import pytest
import torch
from safetensors.torch import save
from server_support import Answer, serving

from visgraft import WeightsError, read_weights
from visgraft.models.licenses import license_of
from visgraft.weights.read import open_checkpoint

TENSORS = {"weight": torch.arange(5.0)}
FILES = {"model.safetensors": save(TENSORS), "sub/other.safetensors": save({"other": torch.ones(1)})}
LISTING, MODEL = "/api/models/org/net", "/org/net/resolve/main/model.safetensors"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    with serving(monkeypatch) as running:
        monkeypatch.setattr(hub, "model_info", hub.HfApi(running.url, token=False).model_info)
        monkeypatch.setattr(hub, "hf_hub_download", partial(hub.hf_hub_download, endpoint=running.url, token=False))
        yield running


def publish(server, revision=None, files=FILES):
    listing = {"id": "org/net", "siblings": [{"rfilename": name} for name in files]}
    spelt = quote(revision or "main", safe="")
    server.routes[f"{LISTING}/revision/{spelt}" if revision else LISTING] = [Answer(json.dumps(listing).encode())]
    for name, body in files.items():
        headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        server.routes[f"/org/net/resolve/{spelt}/{name}"] = [Answer(body, headers=headers)]


@pytest.mark.parametrize(
    ("typed", "revision"),
    [("refs/pr/1", "refs/pr/1"), ("refs/convert/onnx", "refs/convert/onnx"), ("me%2Ffix", "me/fix"), ("v1.0", "v1.0")],
)
def test_a_revision_is_read_with_or_without_a_file(server, typed, revision):
    publish(server, revision)
    for _ in ("from the server", "from the cache"):
        torch.testing.assert_close(read_weights(f"hf:org/net@{typed}"), TENSORS)
        assert list(read_weights(f"hf:org/net@{typed}/sub/other.safetensors")) == ["other"]
        server.routes.clear()


def test_a_missing_revision_is_named(server):
    server.routes[f"{LISTING}/revision/v2"] = [Answer(status=404, headers={"X-Error-Code": "RevisionNotFound"})]
    with pytest.raises(WeightsError, match="has no revision v2"):
        read_weights("hf:org/net@v2")


@pytest.mark.parametrize(("status", "code"), [(403, "GatedRepo"), (401, "GatedRepo"), (403, None)])
def test_a_gated_repository_says_how_to_get_access(server, status, code):
    publish(server)
    server.routes[MODEL] = [Answer(status=status, headers={"X-Error-Code": code})]
    with pytest.raises(WeightsError, match=r"Accept its terms on https://huggingface.co/org/net, .*`hf auth login`"):
        read_weights("hf:org/net")


@pytest.mark.parametrize("route", [LISTING, MODEL])
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_tried_again(server, route, status):
    publish(server)
    server.routes[route].insert(0, Answer(status=status))
    torch.testing.assert_close(read_weights("hf:org/net"), TENSORS)


def test_a_missing_repository_is_asked_for_once(server):
    with pytest.raises(WeightsError, match="has no hf:org/net"):
        read_weights("hf:org/net")
    assert len(server.requests) == 1


def test_the_clients_own_log_shows_no_signature(server, caplog):
    publish(server)
    (whole,) = server.routes[MODEL]
    headers = whole.headers | {"X-Linked-Size": len(whole.body)}
    moved = f"{server.url}/store?Signature=secret"
    server.routes[MODEL] = [Answer(status=302, headers=headers | {"Location": moved})]
    server.routes["/store"] = [whole, Answer(status=503), whole]
    with caplog.at_level("INFO"):
        torch.testing.assert_close(read_weights("hf:org/net"), TENSORS)
    assert "/store" in caplog.text and "secret" not in caplog.text


def test_the_cards_licence_is_known_without_a_network_too(server):
    publish(server, files=FILES | {"README.md": b"---\nlicense: cc-by-nc-4.0\n---\n"})
    for _ in ("from the server", "from the cache"):
        assert license_of(open_checkpoint("hf:org/net")) == "cc-by-nc-4.0"
        server.routes.clear()
