import pytest
import transformers
from huggingface_hub import constants, hf_api

from local_hub import WRITE_TOKEN, LocalHub
from pixelvl.hub import upload


@pytest.fixture(scope="session")
def _server():
    with LocalHub() as server:
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def hub(_server, monkeypatch, tmp_path):
    """Points the real client at the mock Hub, in this process and its subprocesses."""
    for state in (_server.repos, _server.objects, _server.faults, _server.requests):
        state.clear()
    settings = {"HF_ENDPOINT": _server.url, "HF_TOKEN": WRITE_TOKEN, "HF_HUB_DISABLE_XET": "1"}
    for name, value in (settings | {"HF_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": _server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": _server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        "HF_HUB_DISABLE_XET": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", _server.url)
    monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", _server.url)
    monkeypatch.setattr(upload, "RETRY_DELAYS_SECONDS", (0.01,) * 3)
    return _server
