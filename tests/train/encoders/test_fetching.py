"""Fetching released models with the real clients, from a hub on loopback."""

import hashlib
import http.server
import json
import logging
import socket
import threading
from pathlib import Path

import pytest

from hpc.errors import InputError
from hpc.storage import download
from train.encoders import released
from train.encoders.libraries import adapter_for, huggingface, torchvision

constants = pytest.importorskip("huggingface_hub.constants")

INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
MODEL = {"config.json": "{}", huggingface.PROCESSOR: "{}", "model.safetensors.index.json": INDEX}
MODEL |= {"model-1.safetensors": "first", "model-2.safetensors": "second"}


@pytest.fixture
def hub(monkeypatch):
    """Yield the files of a model. A number in place of a file's text is the status it gets."""
    published = MODEL | {"model.fp16.safetensors": "another variant"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = published.get(self.path.rpartition("/")[2], 404)
            body = found.encode() if isinstance(found, str) else b""
            self.send_response(200 if body else found)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", len(body))
            if found == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            if found == 401:
                self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("theirs").absolute()))
        monkeypatch.setenv("SIMCLR_HPC_CACHE", str(Path("ours").absolute()))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield published
        server.shutdown()


def fetched():
    return {
        file.name: file.read_text()
        for file in released.fetch("hf/some/model", huggingface.Adapter).iterdir()
    }


def test_offline_a_model_comes_from_hugging_faces_own_cache(hub, monkeypatch):
    assert fetched() == MODEL
    hub.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("SIMCLR_HPC_CACHE", str(Path("empty").absolute()))
    assert fetched() == MODEL


@pytest.mark.parametrize("file", [huggingface.PROCESSOR, "model-2.safetensors"])
def test_a_model_is_never_kept_without_a_file_that_could_not_be_reached(hub, monkeypatch, file):
    hub[file] = 403
    with pytest.raises(InputError, match=r"403 Forbidden(?s:.*)HF_TOKEN"):
        fetched()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(InputError, match="offline mode"):
            fetched()
    hub[file] = MODEL[file]
    assert fetched() == MODEL


@pytest.mark.parametrize(
    ("name", "page"),
    [("hf/some/model", "some/model"), ("timm/test_vit", "timm/test_vit.r160_in1k")],
)
def test_a_gated_model_gives_one_line_on_how_to_get_access(hub, name, page):
    pytest.importorskip("timm")
    hub |= dict.fromkeys(["config.json", "model.safetensors", "pytorch_model.bin"], 401)
    with pytest.raises(InputError) as refusal:
        released.fetch(name, adapter_for(name))
    (line,) = str(refusal.value).splitlines()
    assert f"accept its terms at https://huggingface.co/{page}, then set HF_TOKEN" in line


def test_the_retries_at_a_busy_mirror_do_not_repeat_its_password(hub, monkeypatch, caplog):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    hub["config.json"] = 429
    with pytest.raises(InputError, match="429 Too Many Requests") as refusal:
        fetched()
    assert "http://***@127.0.0.1" in caplog.text
    assert "hunter2" not in caplog.text + str(refusal.value)


def test_a_silent_server_does_not_hold_up_torchvisions_download_for_ever(monkeypatch):
    from torchvision.models import SqueezeNet1_1_Weights

    monkeypatch.setattr(download, "SILENCE_S", 0.1)
    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/weights.pth"
        monkeypatch.setattr(SqueezeNet1_1_Weights.IMAGENET1K_V1.value, "url", url)
        with pytest.raises(InputError, match="timed out"):
            released.fetch("squeezenet1_1.IMAGENET1K_V1", torchvision.Adapter)
    assert socket.getdefaulttimeout() is None
