"""The command's effect on its process: standard error at exit, garbage collection and Hub timeouts."""

import gc
import os
import shutil
import socket
import subprocess
import sys

import pytest

from pixelvl.cli.main import main


@pytest.mark.slow
def test_train_prints_no_leak_report_or_warning(tmp_path, uvu_dir, data_file):
    arguments = [f"--model={uvu_dir}", f"--data={data_file}", f"--out={tmp_path / 'out'}", "--max_steps=1"]
    command = [sys.executable, "-m", "pixelvl", "train", "lora", *arguments, "--dataloader_num_workers=1"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "nanobind" not in process.stderr and "Warning" not in process.stderr


@pytest.mark.slow
def test_cached_model_loads_without_retries_if_hub_is_unreachable(tmp_path, monkeypatch, vlm_dir):
    repository, commit = tmp_path / "cache/models--ada--vlm", "0" * 40
    shutil.copytree(vlm_dir, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    with socket.socket() as closed_socket:  # bound, and not listening
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        command = [sys.executable, "-m", "pixelvl", "chat", "ada/vlm"]
        process = subprocess.run(command, capture_output=True, text=True, input="", timeout=200)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("cannot be reached") == 1 and "Retrying" not in process.stderr


def test_command_runs_with_default_garbage_collection(monkeypatch):
    expected = (True, gc.get_threshold())
    states = []
    monkeypatch.setattr(
        "pixelvl.cli.commands.env.run", lambda args: states.append((gc.isenabled(), gc.get_threshold()))
    )
    assert main(["env"]) == 0
    assert states == [expected]


@pytest.mark.parametrize(("seconds", "expected"), [("1500000000", "86400"), ("30", "30")])
@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_command_clamps_hub_timeout(monkeypatch, name, seconds, expected):
    monkeypatch.setenv(name, seconds)
    assert main(["env"]) == 0
    assert os.environ[name] == expected
