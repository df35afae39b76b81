"""Pretrained models by hub name, against a stand-in for the hub on this machine."""

import hashlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from huggingface_hub import constants

from genk8s_trainers.errors import UserError
from genk8s_trainers.networks import hub as hub_module
from genk8s_trainers.networks.hub import HubError
from genk8s_trainers.networks.pretrained import Pretrained

NORMALISATION = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
DROP = "drop the connection"


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        name = self.path.rpartition("/")[2]
        self.server.requests.append(self.path)
        content = self.server.files.get(name)
        status = self.server.fault(name) or (404 if content is None else 200)
        if status == DROP:
            return
        body = content if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET" and status == 200:
            self.server.downloads.append(name)
            self.wfile.write(body)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "model", max_shard_size="2KB")
    settings = dict(zip(("image_mean", "image_std"), NORMALISATION, strict=True))
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(settings))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
        server.requests, server.downloads, server.fault = [], [], lambda name: None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The client reads its environment once, when it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: threading.Event().wait(0.001))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def opened(name="team/vit"):
    return Pretrained(name, "Advice.")


def assert_loads(model):
    source = opened()
    torch.testing.assert_close(source.network().state_dict(), model.state_dict(), rtol=0, atol=0)
    assert source.normalisation() == NORMALISATION


@pytest.mark.parametrize("fault", [500, 503, 429, DROP])
def test_a_passing_error_is_retried(hub, model, fault):
    # More failures of each file than the client retries by itself.
    faults = {name: iter([fault] * 9) for name in hub.files}
    hub.fault = lambda name: next(faults.get(name, iter(())), None)
    assert_loads(model)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "preprocessor_config.json"])
@pytest.mark.parametrize("fault", [503, DROP])
def test_an_outage_is_not_the_users_mistake_nor_a_missing_file(hub, model, monkeypatch, file, fault):
    monkeypatch.setattr(hub_module, "RETRY_SECONDS", 0.01)
    hub.fault = lambda name: fault if name == file else None
    with pytest.raises(HubError, match=file) as caught:
        assert_loads(model)
    assert not isinstance(caught.value, UserError)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_the_users_to_fix(hub, status):
    hub.fault = lambda name: status
    with pytest.raises(UserError, match=r"team/vit: the hub .*\nAdvice"):
        opened()


def test_a_bad_name_or_offline_mode_without_a_copy_is_refused(hub, monkeypatch):
    with pytest.raises(UserError, match="valid name"):
        opened("team/a--b")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        opened()


def test_a_node_downloads_once_and_its_copy_outlasts_an_outage(hub, model):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: hub_module.HubModel("team/vit").first_of("preprocessor_config.json"), range(4)))
    assert_loads(model)
    hub.fault = lambda name: 503
    assert_loads(model)
    assert sorted(hub.downloads) == sorted(hub.files)


def test_only_the_first_rank_of_a_node_asks_the_hub_and_never_its_api(hub, model, monkeypatch):
    assert_loads(model)
    assert all("/resolve/" in path for path in hub.requests)
    hub.requests.clear()
    assert_loads(model)
    assert hub.requests == []
    monkeypatch.setattr(hub_module, "_KNOWN_SECONDS", 0)
    assert_loads(model)
    assert hub.requests == ["/team/vit/resolve/main/config.json"]


def test_only_a_model_without_a_preprocessor_has_no_normalisation(hub, tmp_path):
    del hub.files["preprocessor_config.json"]
    assert opened().normalisation() is None
    hub.fault = lambda name: 503
    assert opened().normalisation() is None
    (tmp_path / "model/preprocessor_config.json").write_text('{"image_mean": [0.1,')
    with pytest.raises(UserError, match="Cannot load"):
        opened(str(tmp_path / "model")).normalisation()
