import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from wigseg import WigsegError
from wigseg.checkpoints.formats import read_checkpoint, read_weights
from wigseg.checkpoints.model_names import INCLUDED_MODELS


@pytest.fixture
def base_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_read_weights_url_is_not_cached(base_url, tmp_path):
    for value, directory in enumerate("aba"):
        (tmp_path / directory).mkdir(exist_ok=True)
        torch.save({"weight": torch.tensor(value)}, tmp_path / directory / "best.pth")
        assert read_weights(f"{base_url}/{directory}/best.pth") == {"weight": value}


def test_read_checkpoint_safetensors_url_keeps_metadata(base_url, tmp_path):
    model = INCLUDED_MODELS["lite"]
    shutil.copy(model.weights_path, tmp_path / "w.safetensors")
    downloaded = read_checkpoint(f"{base_url}/w.safetensors?download=1")
    assert downloaded["meta"] == read_checkpoint(model.url)["meta"]


def test_read_checkpoint_missing_url_reports_status(base_url):
    with pytest.raises(WigsegError, match=r"cannot be downloaded.*404"):
        read_checkpoint(f"{base_url}/gone.pth")
