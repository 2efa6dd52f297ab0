"""Version 0.4.0 wrote this archive with `tests/helpers/stored_runs.py`. It is never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pixelvl.hub import push_to_hub
from pixelvl.loading import load_processor
from pixelvl.training import train
from stored_runs import (
    PUBLISHED_QWEN_IMAGE_SIZE,
    ROOT_PLACEHOLDER,
    RUN_ARGUMENTS,
    compute_adapter_outputs,
    read_losses,
    replace_in_json_files,
)


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and return the results of 0.4.0."""
    shutil.unpack_archive(Path(__file__).with_name("0.4.0.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    replace_in_json_files(tmp_path, ROOT_PLACEHOLDER, Path.cwd().as_posix())
    return json.loads(Path("expected.json").read_text())


def test_stock_adapter_with_pixel_head_matches_stored_outputs(expected):
    assert Path("adapter/pixel_supervision").is_dir()
    actual = compute_adapter_outputs("adapter")
    assert actual == {name: pytest.approx(values, abs=1e-3) for name, values in expected["adapter"].items()}
    assert "model.safetensors" in push_to_hub("adapter", "ada/old", merge=True, dry_run=True).files


def test_unfinished_run_resumes_to_stored_result(expected):
    first_losses = read_losses("run")
    assert 0 < len(first_losses) < RUN_ARGUMENTS["max_steps"]
    metrics = train("lora", output_dir="run", **RUN_ARGUMENTS)

    # A run that restarted from step 0 would average the losses of all steps.
    resumed_losses = expected["losses"][len(first_losses) :]
    assert metrics["train_loss"] == pytest.approx(sum(resumed_losses) / len(resumed_losses), abs=1e-3)
    assert read_losses("run") == pytest.approx(expected["losses"], abs=1e-3)
    expected_weights = load_file("expected_adapter_model.safetensors")
    torch.testing.assert_close(load_file("run/adapter_model.safetensors"), expected_weights, atol=1e-3, rtol=0)
    assert dict(load_processor("run").image_processor.size) == PUBLISHED_QWEN_IMAGE_SIZE
