"""The hub loader and `wigseg download`, against a mock hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.numpy

from wigseg import WigsegError
from wigseg.checkpoints import hub
from wigseg.checkpoints.model_names import INCLUDED_MODELS, IncludedModel
from wigseg.cli import download

ENCODER = "resnet18.tv_in1k"
RESOLVE_ENCODER = f"from wigseg.checkpoints.hub import resolve_timm_weights as f; print(f({ENCODER!r}, None))"


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves every path, with the path as the file's content."""

    def do_HEAD(self):
        self.send_response(self.server.status_code)
        self.send_header("X-Repo-Commit", self.path.split("/")[-2].replace("main", "0" * 40))
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        self.send_header("X-HF-Warning", "unauthenticated; Please set a token.")
        self.send_header("Content-Length", len(self.path))
        self.end_headers()

    def do_GET(self):
        if "/resolve/" in self.path:
            self.server.downloaded_paths.append(self.path)
        self.do_HEAD()
        self.wfile.write(self.path.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.status_code, server.downloaded_paths = 200, []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_isolated(server, tmp_path):
    """The hub's client reads its environment variables on import, so each run is a subprocess."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "TRANSFORMERS_", "WIGSEG_")) and not name.lower().endswith("_proxy")
    } | {"HF_ENDPOINT": f"http://{server.address}", "HF_HOME": str(tmp_path / "cache")}

    def run_subprocess(*arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

    return run_subprocess


def test_resolve_timm_weights_uncached_downloads_pinned_revision_once_and_silently(server, run_isolated):
    first = run_isolated("-c", RESOLVE_ENCODER)
    second = run_isolated("-c", RESOLVE_ENCODER, HF_HUB_OFFLINE="1")
    assert (first.stderr, second.stderr, second.stdout) == ("", "", first.stdout)
    assert server.downloaded_paths == [f"/timm/{ENCODER}/resolve/{hub.REVISIONS[ENCODER]}/model.safetensors"]


def test_resolve_timm_weights_huge_timeouts_downloads(run_isolated):
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
    assert run_isolated("-c", RESOLVE_ENCODER, **timeouts).stderr == ""


@pytest.mark.parametrize(
    ("variables", "status_code", "expected_cause"),
    [
        ({"HF_HUB_OFFLINE": "1"}, 200, "HF_HUB_OFFLINE"),
        ({"ALL_PROXY": "socks5://{address}"}, 200, "socksio"),
        ({}, 403, "403 Forbidden"),
        ({}, 404, "404 Not Found"),
        ({"HF_HUB_CACHE": __file__}, 200, "Not a directory"),
    ],
)
def test_resolve_timm_weights_failed_download_reports_cause(
    server, run_isolated, variables, status_code, expected_cause
):
    server.status_code = status_code
    variables = {name: value.format(address=server.address) for name, value in variables.items()}
    script = f"import sys; sys.modules['socksio'] = None; {RESOLVE_ENCODER}"
    message = run_isolated("-c", script, **variables).stderr.rpartition("WigsegError: ")[2]
    assert message.startswith("Cannot download") and expected_cause in message
    assert hub.DIRECTORY_VARIABLE in message


def test_resolve_model_directory_only_single_file_network_needs_no_subdirectory(tmp_path):
    for file in hub.SAM.files:
        (tmp_path / file).touch()
    assert hub.resolve_timm_weights(ENCODER, tmp_path) == tmp_path / "model.safetensors"
    with pytest.raises(WigsegError, match=r"must hold config\.json, model\.safetensors from https"):
        hub.resolve_model_directory(hub.SAM, tmp_path)


def test_download_command_then_offline_resolves_every_file(server, run_isolated):
    result = run_isolated("-m", "wigseg", "download", "select", ENCODER)
    assert (result.returncode, result.stderr, len(result.stdout.splitlines())) == (0, "", 4)
    script = "from wigseg.checkpoints.hub import *; [*map(resolve_model_directory, (SAM, DETECTOR, CLIP))]"
    assert run_isolated("-c", f"{script}; {RESOLVE_ENCODER}", HF_HUB_OFFLINE="1").stderr == ""


def test_download_command_encoder_dir_adds_missing_files_only(run_isolated, tmp_path):
    existing_path = tmp_path / "networks" / hub.SAM.name / "config.json"
    existing_path.parent.mkdir(parents=True)
    existing_path.write_text("edited")
    run_isolated("-m", "wigseg", "download", "select", "--encoder-dir", tmp_path / "networks")
    assert existing_path.read_text() == "edited"
    for source in (hub.SAM, hub.DETECTOR, hub.CLIP):
        path = hub.resolve_model_directory(source, tmp_path / "networks") / source.files[-1]
        assert path.read_text() == f"/{source.repository}/resolve/{source.revision}/{path.name}"


def test_list_sources_included_models_have_pinned_revisions():
    sources = {name: download.list_sources(name) for name in INCLUDED_MODELS}
    assert sources["default"] and not sources["lite"]
    assert all(len(source.revision) == 40 for group in sources.values() for source in group)


def test_list_sources_new_model_reads_encoder_from_metadata(tmp_path, monkeypatch):
    model_config = {
        "context": {"backbone": {"type": "AdaptedEncoder", "name": "external"}},
        "detail": {"backbone": {"type": "TimmEncoder", "name": "stored_in_weights"}},
        "cnn": {"backbone": {"type": "ResNetFront", "external": True}},
    }
    path = tmp_path / "new.safetensors"
    safetensors.numpy.save_file({}, path, {"wigseg": json.dumps({"model": model_config})})
    monkeypatch.setitem(INCLUDED_MODELS, "new", IncludedModel("wigseg://new", path))
    assert [source.name for source in download.list_sources("new")] == ["external", "resnet18.tv_in1k"]
